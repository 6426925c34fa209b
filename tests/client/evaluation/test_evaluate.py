"""The `evaluate` command on a real fleet."""

import csv
import json
import shutil
import time

import pytest

from rig import media
from rig.site import UNITS, Site


@pytest.fixture(scope="module")
def site(tmp_path_factory, sample):
    tables = f'{UNITS}\n[units.tiny]\nkind = "whisper"\nmodel = "openai/whisper-tiny"'
    with Site(tmp_path_factory.mktemp("evaluate"), tables=tables) as site:
        site.worker()
        for name in "abc":
            shutil.copy(sample, site.folder / f"{name}.wav")
        yield site


def evaluate(site, name, rows, *options):
    with (site.folder / name).open("w", encoding="utf-8-sig") as file:
        csv.writer(file).writerows(rows)
    return site.run("evaluate", name, *options)


def test_units_are_compared_and_a_second_run_sends_no_job(site):
    wrong = media.TEXT.replace(media.TEXT.split()[2], "xylophone", 1)
    rows = [("Audio", "Text"), ("a.wav", media.TEXT), ("b.wav", wrong)]
    options = ("--unit", "asr", "--unit", "tiny", "--hours-per-day", "24000", "--language", "en")
    began = time.monotonic()
    asr, tiny = json.loads(evaluate(site, "two.csv", rows, *options, "--json").stdout)
    seconds = time.monotonic() - began
    assert (asr["unit"], tiny["unit"], tiny["model"]) == ("asr", "tiny", "openai/whisper-tiny")
    assert asr["wer"] == round(100 / asr["words"], 2)
    assert [(each["file"], each["differences"][0]["reference"]) for each in asr["worst"]] == [
        ("b.wav", "xylophone")
    ]
    assert 0 <= asr["workers"] - 1000 / asr["audio_seconds_per_second"] < 1.1

    # No second counts twice, although the jobs shared batches, and none is from loading.
    jobs = site.fleet.jobs()
    busy = sum(each["audio_seconds"] / each["audio_seconds_per_second"] for each in (asr, tiny))
    assert sum(each.device_seconds for each in site.fleet.usage()) - 0.01 < busy
    assert busy < seconds - max(job.timings.load for job in jobs)

    for job in jobs:
        site.fleet.job(job.id).delete()
    rows[2] = ("b.wav", media.TEXT)
    again, _ = json.loads(evaluate(site, "two.csv", rows, *options, "--json").stdout)
    assert (again["wer"], again["done_before"]) == (0, 2)
    assert again["audio_seconds_per_second"] == asr["audio_seconds_per_second"]
    assert site.fleet.jobs() == []


def test_failed_files_and_blank_references_count_against_a_unit(site):
    (site.folder / "long.txt").write_text("word " * 5000)
    rows = [
        ("audio", "text", "text_file", "language"),
        ("a.wav", media.TEXT, "", "en"),
        ("b.wav", "", "", "en"),
        ("c.wav", "", "long.txt", "en"),
        ("gone.wav", "two words", "", ""),
    ]
    done = evaluate(site, "flawed.csv", rows, "--unit", "asr", "--out", "flawed")
    good, blank, long, gone = map(json.loads, site.lines("flawed/asr.scores.jsonl"))
    assert done.returncode == 1
    assert blank["insertions"] == good["words"]
    assert (long["words"], long["error"]) == (5000, None)
    assert (gone["deletions"], gone["error"]["code"]) == (2, "input_missing")
    assert "100.00%" in done.stdout
    assert "[(nothing) -> " in done.stdout
    assert "Row 3 has no text" in done.stderr


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([("audio",), ("a.wav",)], ["--unit=asr"], "needs the columns audio and text"),
        ([("file", "text"), ("a.wav", "Hi")], ["--unit=asr"], "needs the columns audio and text"),
        ([("audio", "text"), ("a.wav", "Hi")], ["--unit=asr,tts"], "tts is a"),
        ([("audio", "text"), ("a.wav", "Hi")], ["--unit=asr", "--hours-per-day=nan"], "above 0"),
    ],
)
def test_mistake_is_refused_before_any_job(site, rows, options, message):
    before = len(site.fleet.jobs())
    done = evaluate(site, "bad.csv", rows, *options)
    assert (done.returncode, len(site.fleet.jobs())) == (2, before)
    assert message in done.stderr
