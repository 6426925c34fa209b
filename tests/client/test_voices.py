import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

from rig import media
from rig.site import Site
from speechfleet.contract import FleetError, FleetUnreachable, JobRefused
from speechfleet.contract.kinds import KOKORO_VOICES

pytestmark = pytest.mark.both_transports

BUILT_IN = ["en_US-ljspeech-medium", "en_US-john-medium", "en_GB-cori-high"]


def enrolled(site):
    return [(voice.name, voice.generation) for voice in site.fleet.voices.list() if voice.generation]


def files(site):
    return sorted(path.name for path in (site.data / "storage").rglob("*") if path.is_file())


def test_names_ignore_case_and_outer_spaces_and_generations_only_go_up(site, sample):
    voices = site.fleet.voices
    assert [(each.name, each.generation, each.unit) for each in voices.list()] == [
        (name, 0, "tts") for name in BUILT_IN
    ] + [(name, 0, "tts-kokoro") for name in KOKORO_VOICES]
    assert voices.add("  Zoë Straße ", sample).seconds == pytest.approx(
        len(media.speech()) / media.RATE, abs=0.01
    )
    voices.add("ZOE\u0308 STRASSE", sample.read_bytes())
    assert (enrolled(site), files(site)) == ([("ZOE\u0308 STRASSE", 2)], ["reference"])
    voices.remove("zoë\u200b straße")
    assert (enrolled(site), files(site), site.leftovers("zo")) == ([], [], [])
    assert voices.add("Zoë Straße", sample).generation == 3


def test_name_never_becomes_a_path(site, sample):
    site.fleet.voices.add("../../x/*", sample)
    (path,) = [path for path in site.data.glob("storage/**/*") if path.is_file()]
    assert (path.parents[1].name, path.name, enrolled(site)) == (
        "voices",
        "reference.wav",
        [("../../x/*", 1)],
    )


def test_bad_names_are_refused(site, sample):
    for name in ("", " \t", "\u200b", "a\0b", "\udc80", "x" * 101, None, " EN_us-JOHN-medium"):
        with pytest.raises(FleetError, match="invalid_request"):
            site.fleet.voices.add(name, sample)
    for name, message in (("nobody", "unknown_voice"), (BUILT_IN[0], "is built in")):
        with pytest.raises(FleetError, match=message):
            site.fleet.voices.remove(name)


@pytest.mark.slow
def test_bad_reference_is_refused_and_the_old_generation_stays(site, sample, tmp_path):
    site.fleet.voices.add("Ann", sample)
    speech = media.speech()
    for samples, message in (
        (media.silence(5), "bad_audio: bad.wav has no speech"),
        (media.hiss(5), "has no speech"),
        (speech[:16_000], "is too short: 1.0 s"),
        (np.concatenate([speech[:12_000], media.silence(4)]), "has only 0.. s of speech"),
        (np.tile(speech, 9), "too_large: bad.wav is too long"),
    ):
        with pytest.raises(FleetError, match=message):
            site.fleet.voices.add("Ann", media.save(tmp_path / "bad.wav", samples))
    with Path("/dev/zero").open("rb") as endless:
        for audio, message in (
            (b"not audio" * 99, "bad_audio"),
            ("absent.wav", "input_missing"),
            (endless, "50 MB"),
        ):
            with pytest.raises(FleetError, match=message):
                site.fleet.voices.add("Ann", audio)
    assert (enrolled(site), files(site)) == ([("Ann", 1)], ["reference.wav"])


@pytest.mark.redis_only
def test_producer_without_the_libraries_has_a_busy_worker_check_its_reference(site, sample, monkeypatch):
    monkeypatch.setattr("speechfleet.scheduler.voice_check.importlib.util.find_spec", lambda _: None)
    with pytest.raises(FleetUnreachable, match="Start a worker"):
        site.fleet.voices.add("Ann", sample)
    site.worker("w1", "--units", "echo")
    busy = site.fleet.call("echo", {"sleep": 100})
    assert site.fleet.voices.add("Ann", sample).generation == 1
    with pytest.raises(FleetError, match="bad_audio"):
        site.fleet.voices.add("Bo", b"not audio" * 99)
    assert (busy.state, files(site)) == ("running", ["reference.wav"])


def test_enrolled_voice_goes_to_clone_unless_a_unit_is_named(site, sample):
    site.fleet.voices.add("Ann", sample)
    assert [
        site.fleet.speak("Hi", voice=name).info().unit for name in ("ann", None, BUILT_IN[1].upper())
    ] == ["clone", "tts", "tts"]
    for fields in (
        {"voice": "ann", "unit": "tts"},
        {"voice": BUILT_IN[0], "unit": "clone"},
        {"voice": "anne"},
    ):
        with pytest.raises(JobRefused, match="unknown_voice"):
            site.fleet.speak("Hi", **fields)


@pytest.mark.slow
def test_commands_move_a_voice_to_an_embedded_fleet(site, sample, tmp_path):
    assert site.run("voices", "add", "Ann Lee", sample).returncode == 0
    assert site.run("voices", "export", "ann lee", "ann.zip").returncode == 0
    (folder := tmp_path / "other").mkdir()
    with Site(folder, embedded=True) as other:
        for options in ([], ["--name", "Bo"]):
            assert other.run("voices", "import", site.folder / "ann.zip", *options).returncode == 0
        assert other.run("voices", "remove", "bo").returncode == 0
        assert [each["name"] for each in json.loads(other.run("voices", "list", "--json").stdout)] == [
            *BUILT_IN,
            *KOKORO_VOICES,
            "Ann Lee",
        ]
        assert other.run("voices", "list").stdout.splitlines()[-1].split()[:3] == ["Ann", "Lee", "1"]
        assert other.run("voices", "remove", "bo").returncode == 2
        (kept,) = other.data.glob("storage/voices/*/*")
        assert kept.read_bytes() == sample.read_bytes()


def archive(label, **members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as made:
        for name, data in {"voice.json": label, **members}.items():
            made.writestr(name, data)
    return file.getvalue()


def test_export_of_format_1_opens_and_a_bad_one_is_refused(site, sample):
    label = '{"format":1,"name":"Ann","reference":"reference.wav"}'
    good = archive(label, **{"reference.wav": sample.read_bytes()})
    for data, message in (
        (sample.read_bytes(), "no exported voice"),
        (good[:5000] + bytes(9) + good[5009:], "damaged"),
        (archive(label), "damaged"),
        (archive(label.replace("1", "2")), "newer release"),
        (archive(label, **{"reference.wav": bytes(51 * 10**6)}), "too_large"),
    ):
        with pytest.raises(FleetError, match=message):
            site.fleet.voices.import_(data)
    site.fleet.voices.import_(good)
    assert enrolled(site) == [("Ann", 1)]


def test_damaged_reference_is_not_exported(site, sample):
    site.fleet.voices.add("Ann", sample)
    (path,) = site.data.glob("storage/voices/*/*")
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(FleetError, match="input_missing: The reference of Ann is damaged"):
        site.fleet.voices.export("Ann", "ann.zip")
    assert not Path("ann.zip").exists()
