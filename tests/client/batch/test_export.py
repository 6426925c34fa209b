"""`export` and `render`, which read a batch's saved outputs."""

import csv
import json
import shutil
import sys
import tracemalloc
from pathlib import Path

import pyarrow.parquet
import pytest

from rig import media, words
from speechfleet.client.batch import table_files
from speechfleet.client.batch.export import export
from speechfleet.contract import FleetError, Segment, Transcript
from speechfleet.contract.limits import MAX_TABLE_COLUMNS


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


def table(by, name="all.jsonl"):
    assert export(Path("out"), Path(name), by)[1] == 0
    if name.endswith(".parquet"):
        return pyarrow.parquet.read_table(name).to_pylist()
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file) if name.endswith(".csv") else map(json.loads, file))


def save(name, segments=(), **fields):
    Path("out").mkdir(exist_ok=True)
    listed = [dict(zip(("start", "end", "speaker", "text"), each, strict=True)) for each in segments]
    Path(f"out/{name}.json").write_text(json.dumps({"text": "", "segments": listed, **fields}))


def answer(text="", data=None):
    counts = dict.fromkeys(["input_tokens", "new_tokens", "latency"], 1)
    flags = {"use_cache": True, "fallback_used": False, "finish_reason": "stop", "attempts": []}
    memory = {"allocated": 0, "reserved": 0, "peak": 0}
    return {"text": text or json.dumps(data), "raw_text": "", "data": data, "memory": memory} | counts | flags


@pytest.mark.parametrize("name", ["all.jsonl", "all.parquet"])
def test_speakers_table_counts_talk_time_turns_and_interruptions(name):
    call = [
        (0, 4, "Ann", "Good morning."),
        (4, 10, "Ann", "How can I help?"),
        (9, 12, "Bo", "My card"),  # Bo starts while Ann is talking.
        (10, 11, "Ann", "Yes."),  # Ann has not paused, so she interrupts nobody.
        (12, 13, "Bo", "is lost."),
        (13, 14, "Ann", "Sorry."),
    ]
    save("call", reversed(call))
    save("memo", [(1, 3, None, "你好吗")])
    save("silence")
    assert [list(row.values()) for row in table("speaker", name)] == [
        ["call", "Ann", 12, 0.75, 3, 8, 0],
        ["call", "Bo", 4, 0.25, 2, 4, 1],
        ["memo", None, 2, 1, 1, 3, 0],
    ]


@pytest.fixture
def recordings():
    first = {"reason": "=1+1", "File": "x", "refund": -5, "who": {"name": "Ann"}, "tags": ["é"], "id": 2**70}
    save(
        "a",
        duration=1.5,
        language="en",
        warnings=[{"code": "clipped", "message": ""}],
        metadata={"reason": "own", "=team": "007", "mixed": 1},
        then=[answer("A refund."), answer(data=first)],
    )
    second = {"summary": "Late.", "refund": 2.5, "who": None, "solved": True}
    save("b", metadata={"mixed": True}, then=[answer(data=second)])
    Path("out/schema.json").write_text('{"type": "object"}')


def test_recordings_table_has_a_column_for_each_field(recordings):
    first, second = table("recording")
    assert first == {
        "file": "a",
        "duration": 1.5,
        "language": "en",
        "warnings": "clipped",
        "metadata": {"reason": "own", "=team": "007", "mixed": 1},
        "summary": "A refund.",
        "metadata.reason": "own",
        "=team": "007",
        "mixed": 1,
        "data.reason": "=1+1",
        "data.File": "x",
        "refund": -5,
        "who.name": "Ann",
        "tags": ["é"],
        "id": 2**70,
        "solved": None,
    }
    filled = {"file": "b", "metadata": {"mixed": True}, "summary": "Late.", "mixed": True, "refund": 2.5}
    assert second == dict.fromkeys(first) | filled | {"solved": True}


def test_recordings_table_keeps_text_as_text_and_numbers_as_numbers_in_csv(recordings):
    first = table("recording", "all.csv")[0]
    cells = [first[name] for name in ("'=team", "data.reason", "refund", "id", "tags", "solved")]
    assert cells == ["'007", "'=1+1", "-5", f"'{2**70}", '["é"]', ""]


def test_parquet_column_has_the_type_that_fits_all_its_rows(recordings):
    rows = table("recording", "all.parquet")
    assert {name: [row[name] for row in rows] for name in ("mixed", "refund", "solved", "id")} == {
        "mixed": ["1", "true"],
        "refund": [-5.0, 2.5],
        "solved": [None, True],
        "id": [str(2**70), None],
    }


def test_parquet_is_written_in_groups_and_may_be_empty(monkeypatch):
    save("silence")
    assert table("segment", "all.parquet") == []
    saved(3)
    monkeypatch.setattr(table_files, "_ROW_GROUP_BYTES", 5000)
    assert table("segment", "all.parquet") == table("segment")
    assert pyarrow.parquet.read_metadata("all.parquet").num_row_groups > 5


def test_parquet_without_its_extra_says_what_to_install(monkeypatch):
    saved(1)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(FleetError, match=r"speechfleet\[parquet\]"):
        export(Path("out"), Path("all.parquet"))


def test_too_many_columns_are_refused():
    save("a", metadata={f"k{each}": 1 for each in range(MAX_TABLE_COLUMNS)})
    with pytest.raises(FleetError, match="over the limit of 2,000 columns"):
        export(Path("out"), Path("all.csv"), "recording")
    assert not Path("all.csv").exists()


@pytest.mark.parametrize("format", ["text", "json"])
def test_recordings_table_follows_the_manifests_metadata(served, calls, format):
    for cell, customer in [("Ann", "Ann"), ("Bo", "Bo"), ("", None)]:
        Path("list.csv").write_text(f"audio,customer\nin/b.wav,{cell}\n")
        served.fleet.batch("list.csv", "out", formats=[format])
        [row] = table("recording")
        assert (row["file"], row["language"], row.get("customer")) == ("in/b.wav", "en", customer)
        assert row["duration"] > 1


def test_export_reports_a_json_file_that_is_gone(served, calls, caplog):
    served.fleet.batch("in", "out", formats=["text", "json"])
    Path("out/b.json").unlink()
    assert export(Path("out"), Path("all.csv"), "recording") == (1, 1)
    assert "b.wav is left out: its JSON file is gone" in caplog.text
