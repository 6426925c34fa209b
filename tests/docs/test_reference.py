"""The manual names all that the code offers, and nothing that it lacks."""

import ast
import importlib
import inspect
import re
import tomllib

import pytest
import typer
from pydantic import BaseModel
from pydantic_core import PydanticUndefined

from rig import ROOT
from rig.manual import PAGES, anchors, links, name_of, quoted, rows
from speechfleet.cli.main import app
from speechfleet.client import Fleet, Job, Voices
from speechfleet.contract import limits
from speechfleet.contract.kinds import BUILT_IN_UNITS, KINDS
from speechfleet.contract.requests import REQUESTS, Request
from speechfleet.contract.settings import Settings
from speechfleet.contract.sizes import parse_size

DOCS = ROOT / "docs"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
FOLDERS = PROJECT["tool"]["setuptools"]["package-dir"].values()
#: For each limit: how its row in limits.md starts, the text around its number, and the size of that number's unit.
LIMITS = {
    "MAX_AUDIO_BYTES": ("A recording", "{} GB", 10**9),
    "MAX_AUDIO_SECONDS": ("A recording", "{} hours", 3600),
    "MAX_TEXT_CHARACTERS": ("A text", "{} characters", 1),
    "MIN_SPEED": ("`speed`", "From {}", 1),
    "MAX_SPEED": ("`speed`", "to {}", 1),
    "MAX_MARKUP_DEPTH": ("SSML elements", "{} deep", 1),
    "MAX_PRECEDING_CHARACTERS": ("`preceding_text`", "{} characters", 1),
    "MAX_KEYWORD_CHARACTERS": ("`keywords`", "{} characters", 1),
    "MAX_BREAK_SECONDS": ("SSML's", "{} s in one", 1),
    "MAX_ALL_BREAKS_SECONDS": ("SSML's", "{} s in all", 1),
    "MAX_SCRIPT_VOICES": ("SSML's", "{} voices", 1),
    "MAX_PRONUNCIATIONS": ("`pronunciations`", "{} words", 1),
    "MAX_READING_CHARACTERS": ("`pronunciations`", "{} characters", 1),
    "MAX_VOICE_NAME_CHARACTERS": ("A voice's name", "{} characters", 1),
    "MAX_REFERENCE_BYTES": ("A voice's reference", "{} MB", 10**6),
    "MIN_REFERENCE_SECONDS": ("A voice's reference", "{} to", 1),
    "MAX_REFERENCE_SECONDS": ("A voice's reference", "to {} s", 1),
    "MIN_REFERENCE_SPEECH_SECONDS": ("A voice's reference", "{} s of speech", 1),
    "MAX_SPEAKERS": ("`num_speakers`", "{} speakers", 1),
    "MAX_NAMED_VOICES": ("`voices`", "{} voices", 1),
    "MAX_CHANNELS": ("`split_channels`", "{} channels", 1),
    "MAX_TRACKS": ("`track`", "to {}", 1),
    "MAX_STEPS": ("`then`", "{} steps", 1),
    "MAX_STEPS_BYTES": ("`then`", "{} MiB", 2**20),
    "MAX_PAYLOAD_BYTES": ("A function's payload", "{} MiB", 2**20),
    "MAX_JSON_DEPTH": ("A function's payload", "{} deep", 1),
    "MAX_METADATA_BYTES": ("`metadata`", "{} KiB", 2**10),
    "MAX_PROMPT_CHARACTERS": ("`transcribe`'s `prompt`", "{} characters", 1),
    "MAX_NEW_TOKENS": ("`max_new_tokens`", "{} tokens", 1),
    "MAX_MESSAGES": ("`messages`", "{} messages", 1),
    "MAX_STOPS": ("`stop`", "{} texts", 1),
    "MAX_STOP_CHARACTERS": ("`stop`", "{} characters", 1),
    "MAX_EDIT_ENTRIES": ("An edit", "{} entries", 1),
    "MAX_PHRASE_CHARACTERS": ("An edit", "{} characters in a phrase", 1),
    "MAX_SEGMENT_CHARACTERS": ("An edit", "{} in a segment", 1),
    "MAX_EDITED_CHARACTERS": ("An edit", "{} characters after", 1),
    "MAX_KEYWORDS": ("`keywords`", "{} keywords", 1),
    "MAX_KEY_CHARACTERS": ("`idempotency_key`", "{} characters", 1),
    "MAX_JOB_ID_CHARACTERS": ("A bare producer's task id", "{} characters", 1),
    "MAX_SETTINGS_BYTES": ("A settings file", "{} MiB", 2**20),
    "MAX_KEYWORDS_FILE_BYTES": ("`--keywords-file`", "{} MiB", 2**20),
    "MAX_PAYLOAD_FILE_BYTES": ("What `call -` reads", "{} MiB", 2**20),
    "MAX_SCHEMA_BYTES": ("`json_schema`", "{} KiB", 2**10),
    "MAX_SCHEMA_REFERENCE_LEVELS": ("`json_schema`", "add up to {}", 1),
    "MAX_TABLE_COLUMNS": ("The columns of `export", "{}", 1),
    "MAX_TRANSCRIPT_FILE_BYTES": ("Each file that `render`", "{} MiB", 2**20),
    "MAX_GATEWAY_PROCESSES": ("`gateway.processes`", "{} processes", 1),
    "MAX_POLLED_JOBS": ("`/v1/progress`", "{} jobs", 1),
    "MAX_WAIT_SECONDS": ("`wait`", "{} s", 1),
    "MAX_JOB_REFERENCES": ("`known_speaker_references[]`", "{} recordings", 1),
    "MAX_LISTED_JOBS": ("`jobs list`", "{} jobs", 1),
    "MAX_IN_FLIGHT": ("A batch", "{} jobs", 1),
    "MAX_HOLD_SECONDS": ("`evict --hold`", "{} days", 86_400),
}


def first_column(page, *headings):
    return {name for heading, cells in rows(page) if heading in headings for name in quoted(cells[0])}


def source_nodes(*folders):
    for folder in folders:
        for path in (ROOT / folder).rglob("*.py"):
            yield from ast.walk(ast.parse(path.read_bytes()))


def commands(group=None, above=""):
    for name, command in (group or typer.main.get_command(app)).commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{name} ")
        else:
            yield above + name, command


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_resolve(page):
    for link in links(page):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            assert (target := page.parent / path if path else page).exists(), link
            assert not anchor or anchor in anchors(target), link


@pytest.mark.parametrize("index", [ROOT / "README.md", DOCS / "README.md"], ids=name_of)
def test_index_leads_to_every_page(index):
    assert {index.parent / link for link in links(index)} >= set(DOCS.glob("*.md")) - {index}


def test_every_setting_is_listed_with_its_default():
    # Where kinds differ in a default, the manual lists the first kind's.
    own = [each for kind in reversed(KINDS.values()) for each in kind.settings.model_fields.items()]
    fields = {f"units.<name>.{key}": field for key, field in own}
    for name, field in Settings.model_fields.items():
        if isinstance(field.default, BaseModel):
            fields |= {f"{name}.{key}": each for key, each in type(field.default).model_fields.items()}
        elif name != "units":
            fields[name] = field
    listed, table = {}, ""
    for heading, cells in rows("settings.md"):
        table = f"{heading[2:-2]}." if heading.startswith("`[") else table
        if "variables" not in heading:
            listed |= {table + key: cells[1] for key in quoted(cells[0])}
    assert listed.keys() == fields.keys()
    for key, cell in listed.items():
        default = fields[key].get_default()
        if cell.startswith("`"):
            value = tomllib.loads(f"value = {cell.strip('`')}")["value"]
            assert default == (parse_size(value) if re.fullmatch(r'`"\d+\w*B"`', cell) else value), key
        else:
            assert default in (PydanticUndefined, None, "", [], {}), key


def test_every_built_in_unit_and_extra_is_listed():
    assert first_column("first-run.md", "Speak and transcribe") == BUILT_IN_UNITS.keys()
    extras = set(re.findall(r"\w+", " ".join(first_column("first-run.md", "Install"))))
    assert extras == PROJECT["project"]["optional-dependencies"].keys() - {"dev", "bench"}


def test_every_error_and_warning_code_is_listed_and_in_use():
    texts, codes = set(), set()
    for node in source_nodes(*FOLDERS):
        if isinstance(node, ast.Constant):
            texts.add(node.value)
        elif isinstance(node, ast.Call):
            # An error is made from a code and a message, and a warning has a `code`.
            given = [each.value for each in node.keywords if each.arg == "code"]
            if re.search(r"(Error|Failed|Refused|Busy|Unreachable|Fault)$", ast.unparse(node.func)):
                given += node.args[:1] if len(node.args) == 2 else []
            codes |= {each.value for each in given if isinstance(each, ast.Constant)}
    listed = first_column("errors.md", "A failed job's codes", "Other codes", "Warnings")
    for heading, cells in rows("errors.md"):
        listed |= set(quoted(cells[2]) if heading == "Exceptions" else ())
    assert {"bad_audio", "text_cut"} <= {code for code in codes if isinstance(code, str)} <= listed <= texts


def test_every_limit_is_listed_with_its_value():
    assert {name for name in vars(limits) if re.match("MAX_|MIN_", name)} == LIMITS.keys()
    for name, (row, wording, unit) in LIMITS.items():
        (cell,) = (cells[1] for _, cells in rows("limits.md") if cells[0].startswith(row))
        number = f"{getattr(limits, name) / unit:,.10g}"
        assert re.search(rf"(?<![\d,.]){re.escape(wording.format(number))}(?!,?\d)", cell), name


def test_every_command_is_listed_with_its_options():
    table = [cells for heading, cells in rows("commands.md") if heading == "Commands"]
    usages = {re.match(r"[a-z ]+", each)[0].strip(): cells for cells in table for each in quoted(cells[0])}
    assert usages.keys() == dict(commands()).keys()

    def listed(name):
        row = " ".join(usages[name])
        return set(re.findall(r"--[\w-]+", row)).union(*map(listed, re.findall(r"options of `(\w+)`", row)))

    shared = {"--config", "--priority", "--unit", "--detach", "--then"}
    options = {
        name: {
            option
            for each in command.params
            for option in each.secondary_opts or each.opts
            if option.startswith("--")
        }
        for name, command in commands()
    }
    for name in options:
        beside = set().union(*(options[other] for other in options if usages[other] is usages[name]))
        assert options[name] - shared <= listed(name) <= beside, name


def test_every_public_name_is_listed():
    listed = {}
    for _, (module, names) in rows("public-names.md"):
        listed.setdefault(module.strip("`"), set()).update(quoted(names))
    assert len(listed) == 3
    assert listed == {module: set(importlib.import_module(module).__all__) for module in listed}


@pytest.mark.parametrize(
    ("kind", "page"), [(Fleet, "producers.md"), (Job, "producers.md"), (Voices, "voices.md")]
)
def test_every_method_of_the_client_is_listed(kind, page):
    listed = {each.split("(")[0] for _, cells in rows(page) for each in quoted(" ".join(cells[:2]))}
    assert {name for name, _ in inspect.getmembers(kind) if not name.startswith("_")} <= listed


def test_every_task_is_listed_with_its_fields():
    table = [cells for _, cells in rows("producers.md") if cells[0].startswith("`speechfleet.")]
    assert {task.strip("`"): set(quoted(fields)) for task, fields in table} == {
        task: kind.model_fields.keys() - Request.model_fields.keys() for task, kind in REQUESTS.items()
    }


def test_every_route_is_listed():
    from speechfleet.contract.settings import GatewaySettings
    from speechfleet.gateway.app import make_app

    listed = {name.split()[-1] for _, cells in rows("gateway.md") for name in quoted(cells[0])}
    assert make_app(None, GatewaySettings(), None).openapi()["paths"].keys() <= listed


@pytest.mark.parametrize("page", ["architecture.md", "adding-a-kind.md"])
def test_files_that_the_manual_names_exist(page):
    named = re.findall(rf"\b(?:{'|'.join(FOLDERS)})/[\w/.]*[\w/]", (DOCS / page).read_text())
    assert {name for name in named if not (ROOT / name).exists()} <= {"worker/models/loudness.py"}
