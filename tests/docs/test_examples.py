"""The manual's examples. Each page's code blocks run in order, on one real fleet with small models."""

import glob
import json
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from rig import ROOT, media
from rig.chat import SMOL
from rig.kokoro import kokoro_voices
from rig.manual import PAGES, blocks, name_of
from rig.site import Site
from speechfleet.cli.main import app
from speechfleet.host.settings_loader import load_settings

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
#: Commands that start a service or act on a whole machine are only parsed here. Their own tests run them.
NOT_RUN = {"up", "worker", "beat", "gateway", "wyoming", "flower", "pull", "doctor", "evict"}
OTHER_PROGRAMS = {".", "/tmp/gpu-kit/run.sh", "docker", "ffplay", "for", "printf", "python"}


def block_of(page, language, holding):
    (text,) = (
        each.text for each in blocks(ROOT / page) if each.language == language and holding in each.text
    )
    return text


@pytest.fixture(scope="module")
def site(tmp_path_factory, pocket):
    from rig.units import steady_voices

    with socket.create_server(("127.0.0.1", 0)) as listener:
        hooks = f"http://127.0.0.1:{listener.getsockname()[1]}/hooks"
        tables = f"""
            [residency]
            max_units = 0
            [gateway]
            webhook_prefixes = ["{hooks}"]
            webhook_secret = "secret"
            [units]
            asr.model = "openai/whisper-base"
            tts.model = "{steady_voices()}"
            tts-kokoro.voices_dir = "{kokoro_voices()}"
            clone.model = "{pocket}"
            llm = {{ model = "{SMOL}", max_new_tokens = 4 }}
            {block_of("docs/units.md", "toml", "shout")}
        """
        with Site(tmp_path_factory.mktemp("manual"), tables=tables) as site:
            (site.folder / "shout.py").write_text(block_of("docs/units.md", "python", "shout"))
            site.start("worker", "--name", "w1", log="w1")
            site.gateway()
            site.stand_ins = {
                "redis://host:6379/0": site.url,
                "http://127.0.0.1:8470": site.base,
                "https://app.example/hooks": hooks,
                "/shared/": f"{site.inputs}/",
            }
            add_files(site.inputs)
            for voice in ("Ann", "Bo"):
                site.fleet.voices.add(voice, site.inputs / "ann.wav")
            yield site


def add_files(folder):
    """Create the input files that the examples assume."""
    samples = media.sentence(media.FIRST)
    for name in ("call.mp3", "chapter.mp3", "calls/a.mp3", "may/0001.mp3", "may/0002.mp3"):
        (folder / name).parent.mkdir(exist_ok=True)
        media.save(folder / name, samples, codec="mp3")
    media.save(folder / "call.wav", samples, np.zeros_like(samples))
    (folder / "call.pcm").write_bytes(
        (media.resample(samples, media.RATE, 24_000) * 32_767).astype("<i2").tobytes()
    )
    media.save(folder / "ann.wav", media.speech())
    for name, text in (("chapter", media.FIRST), ("book", "The end."), ("names", "Ann\nBo")):
        (folder / f"{name}.txt").write_text(text)
    (folder / "article.md").write_text("# News")
    (folder / "calls.csv").write_text(block_of("docs/batches.md", "csv", "audio"))
    (folder / "references.csv").write_text(block_of("docs/evaluating.md", "csv", "audio"))


def pipelines(script):
    """Split each line of a shell script into commands, as lists of words without leading `NAME=value`."""
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    for line in script.splitlines():
        commands = [[]]
        for word in shlex.split(line, comments=True):
            if word in ("|", "&&"):
                commands.append([])
            elif commands[-1] or not re.match(r"[A-Z_]+=", word):
                commands[-1].append(word)
        yield commands


def parse(words):
    command, context = typer.main.get_command(app), None
    while hasattr(command, "commands"):
        name, *words = words
        command = command.commands[name]
        context = command.make_context(name, [*words], parent=context)


def run(words, stdin=b""):
    """Return the command's stdout, or None if the tests don't run that command."""
    program, *rest = words
    if program == "speechfleet" and rest[0] not in NOT_RUN and "s3://" not in " ".join(rest):
        # Commands run in this process, since starting a process for each would take longer than the jobs.
        expanded = [each for word in rest for each in glob.glob(word) or [word]]  # noqa: PTH207
        done = CliRunner().invoke(app, expanded, input=stdin, catch_exceptions=False)
        assert done.exit_code == 0, (words, done.stderr)
        return done.stdout_bytes
    if program == "curl" and shutil.which("curl"):
        return subprocess.check_output([*words, "--fail", "--no-progress-meter", "--noproxy", "*"])
    return None


def run_python(code):
    if "fleet." in code and "Fleet(" not in code:
        code = f"from speechfleet.client import Fleet\nfleet = Fleet()\n{code}\nfleet.close()"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=200)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=name_of)
def test_examples_are_well_formed(page, monkeypatch):
    for block in blocks(page):
        assert block.language in ("sh", "console", "python", "toml", "csv", "json", "mermaid")
        if block.language == "json":
            json.loads(block.text)
        if block.language == "toml":
            Path("page.toml").write_text(block.text.replace("whsec_...", "secret"))
            load_settings("page.toml")
        if block.language != "sh":
            continue
        for name, value in re.findall(r"\b(SPEECHFLEET_\w+)=(\S+)", block.text):
            monkeypatch.setenv(name, value)
            load_settings()
        for program, *rest in (command for line in pipelines(block.text) for command in line):
            if program == "speechfleet":
                parse(rest)
            elif program == "make":
                assert f"\n{rest[0]}:" in (ROOT / "Makefile").read_text()
            elif program == "pip":
                assert set(re.findall(r"[\[,](\w+)", " ".join(rest))) <= EXTRAS.keys()
            else:
                assert program in OTHER_PROGRAMS | {"curl"}


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=name_of)
def test_examples_run(page, site, monkeypatch):
    shutil.copytree(site.inputs, ".", dirs_exist_ok=True)
    monkeypatch.setenv("SPEECHFLEET_CONFIG", str(site.config))
    for block in blocks(page):
        text = block.text
        for written, real in site.stand_ins.items():
            text = text.replace(written, real)
        # test_adding_a_kind.py runs that page's code.
        if block.language == "python" and page.name != "adding-a-kind.md":
            run_python(text)
        elif block.language == "console":
            command, shown = text.removeprefix("$ ").split("\n", 1)
            assert json.loads(run(shlex.split(command))) == json.loads(shown)
        elif block.language == "sh":
            for commands in pipelines(text):
                printed = b""
                for words in commands:
                    printed = run(words, printed)
