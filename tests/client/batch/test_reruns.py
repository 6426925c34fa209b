"""Files that another manifest reran, and stale outputs."""

import json
import os
import shutil
from pathlib import Path

import pytest

from rig import media


@pytest.fixture
def calls(sample):
    Path("in").mkdir()
    shutil.copy(sample, "in/=a.wav")
    media.save(Path("in/b.wav"), media.sentence(media.FIRST))
    Path("fix.csv").write_text("audio,words\nin/b.wav,true\n")


def has_words():
    return bool(json.loads(Path("out/b.json").read_text())["segments"][0]["words"])


@pytest.mark.parametrize("undoing", ["redo", "a new recording"])
def test_rerun_outlasts_the_folders_next_run(served, calls, undoing):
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


@pytest.mark.parametrize("change", [{"max_line_chars": 20}, {"formats": ["srt", "json"], "language": "en"}])
def test_only_redo_replaces_an_edit(served, calls, caplog, change):
    options = {"formats": ["srt"]}
    served.fleet.batch("in", "out", **options)
    edited = Path("out/b.srt").read_text().swapcase()  # The size stays the same.
    Path("out/b.srt").write_text(edited)
    for _ in range(2):
        assert served.fleet.batch("in", "out", **options | change).failed == 0
        assert Path("out/b.srt").read_text() == edited
    assert "b.srt was edited" in caplog.text
    assert "=a.srt" not in caplog.text
    assert served.fleet.batch("in", "out", redo=True, **options | change).stale == 0
    assert Path("out/b.srt").read_text() != edited
