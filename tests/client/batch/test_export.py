"""`export` and `render`, which read a batch's saved outputs."""

import csv
import json
import shutil
import tracemalloc
from pathlib import Path

import pytest

from rig import media, words
from speechfleet.client.batch.export import export
from speechfleet.contract import Segment, Transcript


@pytest.fixture
def calls(sample):
    Path("in").mkdir()
    shutil.copy(sample, "in/=a.wav")
    media.save(Path("in/b.wav"), media.sentence(media.FIRST))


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


def test_export_leaves_out_a_recording_until_its_input_is_back(served, calls):
    served.fleet.batch("in", "out")
    for old, new, left_out in [("in/b.wav", "b.wav", 1), ("b.wav", "in/b.wav", 0)]:
        Path(old).rename(new)
        served.fleet.batch("in", "out")
        assert export(Path("out"), Path("all.csv"))[1] == left_out
        assert ("b.wav" in Path("all.csv").read_text()) != left_out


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


def test_render_writes_every_format(served, tmp_path):
    saved(1, "Hello")
    formats = ["--format", "srt", "--format", "vtt"]
    assert served.run("render", tmp_path / "out/0.json", *formats, "--out", tmp_path / "new").returncode == 0
    assert sorted(path.name for path in Path("new").iterdir()) == ["0.srt", "0.vtt"]
