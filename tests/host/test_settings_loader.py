import codecs
import hashlib
from pathlib import Path

import pytest

from speechfleet.contract import SettingsError
from speechfleet.contract.sizes import parse_size
from speechfleet.host.settings_loader import load_settings

FILE = """
device = "cpu"
input_roots = ["calls", "s3://bucket/in"]
[residency]
max_bytes = "28GiB"
[units.asr]
model = "openai/whisper-tiny"
[units.my_ocr]
kind = "function"
loader = "ocr:load"
options = { Greeting = "grüß" }
"""


def refusal():
    with pytest.raises(SettingsError) as caught:
        load_settings()
    return caught.value.message


def test_defaults_need_no_file():
    settings = load_settings()
    assert (settings.redis_url, settings.device, settings.residency.idle_seconds) == (None, "auto", 180)
    assert settings.units["asr"].model == "openai/whisper-small"
    assert settings.storage == str(settings.data_dir / "storage")


@pytest.mark.parametrize(
    "saved",
    [
        FILE.encode(),
        codecs.BOM_UTF8 + FILE.encode(),
        FILE.replace("\n", "\r\n").encode("utf-8-sig"),
        FILE.replace("\n", "\r").encode(),
        FILE.encode("utf-16"),
        FILE.encode("utf-16-be"),
    ],
    ids=["plain", "bom", "bom-crlf", "cr", "utf-16", "utf-16-unmarked"],
)
def test_file_reads_the_same_however_it_was_saved(tmp_path, saved):
    Path("speechfleet.toml").write_bytes(saved)
    settings = load_settings()
    assert settings.device == "cpu"
    assert settings.residency.max_bytes == 28 * 2**30
    assert settings.input_roots == [str(tmp_path / "calls"), "s3://bucket/in"]
    assert (settings.units["asr"].kind, settings.units["asr"].model) == ("whisper", "openai/whisper-tiny")
    assert settings.units["my_ocr"].options == {"Greeting": "grüß"}


def test_environment_outranks_dotenv_which_outranks_the_file(monkeypatch):
    Path("speechfleet.toml").write_text("[residency]\nidle_seconds = 1\nmax_units = 1\nsweep_seconds = 1")
    dotenv = "SPEECHFLEET_RESIDENCY__IDLE_SECONDS=2\r\nSPEECHFLEET_RESIDENCY__MAX_UNITS=2\r\nOTHER_APP=x\r\n"
    Path(".env").write_bytes(dotenv.encode("utf-8-sig"))
    monkeypatch.setenv("SPEECHFLEET_RESIDENCY__MAX_UNITS", "5")
    residency = load_settings().residency
    assert (residency.sweep_seconds, residency.idle_seconds, residency.max_units) == (1, 2, 5)


def test_argument_outranks_variable_for_choosing_the_file(tmp_path, monkeypatch):
    (tmp_path / "etc").mkdir()
    for name in ("etc/named.toml", "variable.toml", "speechfleet.toml"):
        Path(name).write_text(f'data_dir = "{Path(name).stem}"')
    assert load_settings().data_dir == tmp_path / "speechfleet"
    monkeypatch.setenv("SPEECHFLEET_CONFIG", "variable.toml")
    assert load_settings().data_dir == tmp_path / "variable"
    assert load_settings("etc/named.toml").data_dir == tmp_path / "etc" / "named"
    monkeypatch.setenv("SPEECHFLEET_CONFIG", "gone.toml")
    assert "gone.toml" in refusal()


def test_dash_and_underscore_name_the_same_unit(monkeypatch):
    Path("speechfleet.toml").write_text(
        '[units.my-ocr]\nkind = "function"\nloader = "a:b"\noptions = { x = 1 }'
    )
    monkeypatch.setenv("SPEECHFLEET_UNITS__ASR_FAST__MODEL", "org/other")
    monkeypatch.setenv("SPEECHFLEET_UNITS__MY_OCR__OPTIONS__LANGUAGE", "de")
    units = load_settings().units
    assert list(units) == [
        "asr",
        "asr-fast",
        "asr-large",
        "asr-parakeet",
        "align",
        "diarize",
        "pii",
        "tts",
        "tts-kokoro",
        "clone",
        "llm",
        "my-ocr",
    ]
    assert units["asr-fast"].model == "org/other"
    assert units["my-ocr"].options == {"x": 1, "language": "de"}


@pytest.mark.parametrize("value", ['["/a", "/b"]', "/a, /b"])
def test_list_variable_is_json_or_commas(monkeypatch, value):
    monkeypatch.setenv("SPEECHFLEET_INPUT_ROOTS", value)
    assert load_settings().input_roots == ["/a", "/b"]


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ('redis_ulr = "x"', "'redis_url'"),
        ("[residancy]\ncoload = true", "'residency'"),
        ("[residency]\nidle_secs = 1", "'residency.idle_seconds'"),
        ("idle_seconds = 1", "'residency.idle_seconds'"),
        ('[units.asr]\nmodle = "x"', "'units.asr.model'"),
        ('[units.asr]\nredis_url = "x"', "'redis_url'"),
        ('[unit.asr]\nmodel = "x"', "'units'"),
        ('[units.asr-fst]\nmodel = "x"', "'asr-fast'"),
        ('[units.x]\nkind = "wisper"\nmodel = "x"', "'whisper'"),
    ],
)
def test_misspelt_key_is_refused_with_the_nearest(text, meant):
    Path("speechfleet.toml").write_text(text)
    assert f"did you mean {meant}?" in refusal()


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("REDIS_ULR", "REDIS_URL"),
        ("CONFG", "CONFIG"),
        ("RESIDENCY_IDLE_SECONDS", "RESIDENCY__IDLE_SECONDS"),
        ("RESIDENCY__IDLE_SECOND", "RESIDENCY__IDLE_SECONDS"),
        ("UNITS__ASR__MODLE", "UNITS__ASR__MODEL"),
        ("UNITS_ASR_MODEL", "UNITS__ASR__MODEL"),
    ],
)
def test_misspelt_variable_is_refused_with_the_nearest(monkeypatch, name, meant):
    monkeypatch.setenv(f"SPEECHFLEET_{name}", "1")
    assert refusal() == f"SPEECHFLEET_{name} is not a setting; did you mean SPEECHFLEET_{meant}?"


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("device = ", "not valid TOML"),
        ('device = "gpu"', "not a device"),
        ("residency = 3", "residency"),
        ("units = 3", "units"),
        ("[residency]\nidle_seconds = -1", "residency.idle_seconds"),
        ('[residency]\nmax_bytes = "1,5 GB"', "not a size"),
        ('[units."a.b"]\nkind = "function"', "no unit name"),
        ('[units.x]\nkind = "function"', "needs a 'loader'"),
        ('[units.asr]\nloader = "a:b"', "has no 'loader'"),
        ('[units.asr]\nengine = "ctranslate2"', 'no CTranslate2 engine. Write engine = "auto"'),
        ("[units.asr-fast]\n[units.asr_fast]", "two tables for one unit"),
    ],
)
def test_bad_value_is_refused_with_its_place(text, fault):
    Path("speechfleet.toml").write_text(text)
    assert fault in refusal()


def test_refusal_never_quotes_a_password(monkeypatch):
    monkeypatch.setenv("SPEECHFLEET_REDIS_URL", "redis://:hunter/2@host:6379")
    assert "redis_url" in refusal()
    assert "hunter" not in refusal()


@pytest.mark.parametrize(
    ("size", "count"),
    [(0, 0), ("512MiB", 2**29), ("1.5 GB", 1_500_000_000), ("2g", 2 * 10**9), ("1Gi", 2**30)],
)
def test_sizes(size, count):
    assert parse_size(size) == count


def test_variable_like_no_setting_gets_no_guess(monkeypatch):
    monkeypatch.setenv("SPEECHFLEET_COLOUR_SCHEME", "dark")
    assert refusal() == "SPEECHFLEET_COLOUR_SCHEME is not a setting."


def test_bad_argument_is_not_blamed_on_variables():
    with pytest.raises(SettingsError, match=r"redis_url.*\(in the argument\)$"):
        load_settings(redis_url="localhost:6379")


def test_named_keys_come_from_the_file_and_from_variables(tmp_path, monkeypatch):
    (tmp_path / "speechfleet.toml").write_text("[gateway.keys.Call-Centre]\nmax_active = 3")
    monkeypatch.setenv("SPEECHFLEET_GATEWAY__KEYS__CALL_CENTRE__KEY", " 1234 ")
    monkeypatch.setenv("SPEECHFLEET_GATEWAY__KEYS__OPS", '{"key": "other", "admin": true}')
    settings = load_settings()
    callers = settings.gateway.callers
    assert [(each.name, each.is_admin, each.quotas.max_active) for each in callers.values()] == [
        ("Call-Centre", False, 3),
        ("ops", True, 0),
    ]
    assert (hashlib.sha256(b"1234").digest() in callers, "1234" in repr(settings)) == (True, False)


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ('keys.a = { key = "secret", max_activ = 1 }', "did you mean 'gateway.keys.a.max_active'"),
        ("keys.a = { admin = true }", "either key or key_sha256"),
        ('keys.a = { key_sha256 = "secret" }', "key_sha256"),
        ('keys."a b" = { key = "secret" }', "no key's name"),
        ('keys.a.key = "secret"\napi_keys = ["secret"]', "keys.a has the same value as api_keys"),
    ],
)
def test_wrong_named_key_is_refused_and_not_quoted(tmp_path, text, told):
    (tmp_path / "speechfleet.toml").write_text(f"[gateway]\n{text}")
    with pytest.raises(SettingsError, match=told) as caught:
        load_settings()
    assert "secret" not in caught.value.message
