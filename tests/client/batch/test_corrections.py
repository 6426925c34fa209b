"""Corrections, stale outputs and `export`."""

import csv
import json
import os
import shutil
import tracemalloc
from pathlib import Path

import pytest

from rig import media, words
from speechfleet.client.batch.export import export
from speechfleet.contract import FleetError, Segment, Transcript


@pytest.fixture
def calls(sample):
    Path("in").mkdir()
    shutil.copy(sample, "in/=a.wav")
    media.save(Path("in/b.wav"), media.sentence(media.FIRST))
    Path("fix.csv").write_text("audio,words\nin/b.wav,true\n")


def has_words():
    return bool(json.loads(Path("out/b.json").read_text())["segments"][0]["words"])


@pytest.mark.parametrize("undoing", ["redo", "a new recording"])
def test_correction_outlasts_the_folders_next_run(served, calls, undoing):
    def run(source="in", **options):
        status = served.fleet.batch(source, "out", formats=["json"], **options)
        return status.succeeded, status.kept, has_words()

    assert [run(), run("fix.csv"), run(), run()] == [(2, 0, False), (1, 0, True), (0, 1, True), (0, 1, True)]
    if undoing == "redo":
        assert run(redo=True) == (2, 0, False)
    else:
        os.utime("in/b.wav", (1, 1))
        assert run() == (1, 0, False)
    assert run() == (0, 0, False)


def test_stale_outputs_are_named_with_their_reasons(served, calls, caplog):
    assert served.fleet.batch("in", "out", formats=["text", "srt"]).stale == 0
    Path("in/=a.wav").unlink()
    Path("in/b.wav").write_text("no longer a recording")
    assert served.fleet.batch("in", "out").stale == 4
    assert "=a.srt is stale: the batch no longer has its input" in caplog.text
    assert "b.txt is stale: it was made from an earlier request or input" in caplog.text


def test_function_unit_gets_each_files_content(served):
    Path("in").mkdir()
    Path("in/a.txt").write_text("Grüße", "utf-16")
    Path("in/b.json").write_text('{"n": 1}')
    assert served.fleet.batch("in", "out", unit="echo").succeeded == 2
    assert [json.loads(Path(f"out/{each}.json").read_text())["value"] for each in "ab"] == ["Grüße", {"n": 1}]
    Path("sound").mkdir()
    media.save(Path("sound/a.wav"), media.silence(1))
    with pytest.raises(FleetError, match="which a function unit takes"):
        served.fleet.batch("sound", "out", unit="echo")


@pytest.mark.parametrize("format", ["text", "json"])
def test_export_has_every_segment_whatever_the_batch_wrote(served, calls, tmp_path, format):
    served.fleet.batch("in", "out", formats=[format])
    for name in ("all.csv", "all.jsonl"):
        assert served.run("export", tmp_path / "out", "--out", tmp_path / name).returncode == 0
    with Path("all.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    lines = list(map(json.loads, Path("all.jsonl").read_text().splitlines()))
    assert list(rows[0]) == list(lines[0]) == ["file", "start", "end", "speaker", "text"]
    assert [{each["file"] for each in table} for table in (rows, lines)] == [
        {"'=a.wav", "b.wav"},
        {"=a.wav", "b.wav"},
    ]
    assert words(" ".join(each["text"] for each in rows)) == words(f"{media.TEXT} {media.FIRST}")


def saved(count, text="=1+1, said\n“Ann”"):
    Path("out").mkdir(exist_ok=True)
    result = Transcript(text=text, segments=[Segment(start=0, end=1, text=text, speaker="@Ann")] * 50)
    for at in range(count):
        Path(f"out/{at}.json").write_text(result.model_dump_json())


def test_export_keeps_text_as_text_in_flat_memory_and_names_a_broken_file(caplog):
    peaks = []
    for count in (10, 400):
        saved(count)
        Path("out/broken.json").write_text("{")
        tracemalloc.start()
        counts = export(Path("out"), Path("all.csv"))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert (counts, "broken is left out" in caplog.text) == ((20_000, 1), True)
    assert peaks[1] - peaks[0] < 2**19
    with Path("all.csv").open(encoding="utf-8-sig", newline="") as file:
        assert next(csv.DictReader(file)) == {
            "file": "0",
            "start": "0.000",
            "end": "1.000",
            "speaker": "'@Ann",
            "text": "'=1+1, said\n“Ann”",
        }


def test_render_takes_several_files_and_goes_on_after_a_bad_one(served, tmp_path):
    saved(2, "Hello")
    Path("out/bad.json").write_text("[]")
    run = served.run(
        "render", *sorted((tmp_path / "out").iterdir()), "--format", "vtt", "--out", tmp_path / "vtt"
    )
    assert (run.returncode > 0, "bad.json" in run.stderr) == (True, True)
    assert {path.name: path.read_text()[:6] for path in Path("vtt").iterdir()} == {
        "0.vtt": "WEBVTT",
        "1.vtt": "WEBVTT",
    }
