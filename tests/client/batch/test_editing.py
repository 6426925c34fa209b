"""`edit`, and what a batch does with the transcripts that a person has corrected."""

import json
import os
import random
import shutil
import sqlite3
import zlib
from contextlib import closing
from pathlib import Path

import pytest

from rig import media, words
from speechfleet.client import render
from speechfleet.client.batch import editing
from speechfleet.client.batch.database import DATABASE_NAME, open_database
from speechfleet.client.batch.editing import edit_saved
from speechfleet.client.batch.export import export
from speechfleet.client.batch.layouts import TRANSCRIPT_FORMATS, Layout, LayoutFinder
from speechfleet.client.batch.writing import write_text
from speechfleet.contract import Segment, Transcript
from speechfleet.contract.edits import Edit

OLD = max(words(media.FIRST), key=len)
NEW = "Zebra"
SENTENCES = "a we the call Jon said thanks, tomorrow. refund R&D internationalisation okay?"


def edit(*paths, replace=None, speakers=None):
    changes = {"speakers": speakers} if speakers else {"replace": replace or {OLD: NEW}}
    return edit_saved(list(map(Path, paths)), Edit.parse(changes))


def read(path):
    return Transcript.model_validate_json(Path(path).read_text())


def contents(folder="out"):
    return {path.name: path.read_text() for path in Path(folder).glob("[!.]*")}


def corrected(folder="out"):
    return sorted(name for name, text in contents(folder).items() if NEW in text)


def exported():
    assert export(Path("out"), Path("all.csv"))[1] == 0
    return Path("all.csv").read_text()


def conversation(seed=0, count=6):
    generator = random.Random(seed)
    vocabulary = SENTENCES.split()
    texts = [
        " ".join(["Jon", *generator.choices(vocabulary, k=generator.randint(1, 25))]) for _ in range(count)
    ]
    segments = [
        Segment(start=8 * at, end=8 * at + 7, text=text, speaker=generator.choice("AB") if at else "A")
        for at, text in enumerate(texts)
    ]
    return Transcript(text=" ".join(texts), duration=8 * count, segments=segments)


def save(stem, formats=(), **layout):
    Path(stem).parent.mkdir(exist_ok=True, parents=True)
    for format in ("json", *formats):
        Path(f"{stem}.{'txt' if format == 'text' else format}").write_text(
            render(conversation(), format, **layout)
        )


@pytest.fixture
def run(served):
    """Runs a batch of one recording, and returns its status with the number of jobs that it sent."""
    Path("in").mkdir()
    media.save(Path("in/a.wav"), media.sentence(media.FIRST))

    def run(*formats, source="in", **options):
        before = len(served.fleet.jobs(limit=1000))
        status = served.fleet.batch(source, "out", formats=formats, **options)
        return status, len(served.fleet.jobs(limit=1000)) - before

    return run


def expire(served):
    for job in served.fleet.jobs(limit=1000):
        served.fleet.job(job.id).delete()


def test_command_corrects_every_format_and_says_what_it_changed(served, tmp_path):
    save("out/a", TRANSCRIPT_FORMATS.values())
    changes = ["--replace", "Jon=John", "--replace", "zzz=y", "--speaker", "A=Ann", "--speaker", "Q=R"]
    done = served.run("edit", tmp_path / "out/a.json", *changes)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (
        0,
        "Corrected 1 of 1 transcript, and wrote 6 files.",
    )
    assert f"'John' {conversation().text.count('Jon')} times" in done.stdout
    assert done.stderr.splitlines() == [
        "Warning: 'zzz' was not found.",
        "Warning: the speaker 'Q' was not found.",
    ]
    assert read("out/a.json").text == conversation().text.replace("Jon", "John")
    for extension, format in TRANSCRIPT_FORMATS.items():
        assert Path(f"out/a{extension}").read_text() == render(read("out/a.json"), format)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["out"], "nothing to change"),
        (["out", "--replace", "Jon"], "takes OLD=NEW"),
        (["out", "--replace", "Jon=a", "--replace", "Jon=b"], "twice"),
        (["out/a.srt", "--replace", "Jon=a"], "Give its JSON file"),
        (["out/b.json", "--replace", "Jon=a"], "no such file"),
        (["empty", "--replace", "Jon=a"], "has no transcript"),
    ],
)
def test_wrong_command_changes_nothing(served, tmp_path, arguments, reason):
    save("out/a", ["srt"])
    Path("empty").mkdir()
    before = contents()
    done = served.run("edit", tmp_path / arguments[0], *arguments[1:])
    assert (done.returncode, reason in done.stderr, contents()) == (2, True, before)


def test_json_keeps_what_the_models_do_not_know():
    spoken = [
        {"word": word, "start": at, "end": at + 1, "mine": at} for at, word in enumerate(["hi", "a", "b"])
    ]
    segment = {"start": 0, "end": 3, "text": "hi a b", "words": spoken, "note": "x"}
    fields = {"id": 7, "text": "hi a b", "segments": [segment], "metadata": {"k": "a b"}}
    Path("a.json").write_text(json.dumps(fields, indent=1), "utf-16")
    edit("a.json", replace={"a b": "AB"})
    joined = {"word": "AB", "start": 1, "end": 3, "mine": 1}
    segment |= {"text": "hi AB", "words": [spoken[0], joined]}
    assert Path("a.json").read_text() == json.dumps(json.loads(Path("a.json").read_text()), indent=2) + "\n"
    assert json.loads(Path("a.json").read_text()) == fields | {"text": "hi AB"}


def test_file_with_no_record_keeps_its_layout():
    generator = random.Random(1)
    for seed in range(60):
        transcript = conversation(seed, generator.choice([1, 3, 40]))
        layout = Layout(generator.choice([0, *range(10, 80)]), generator.randint(0, 4), seed % 3 > 0)
        format = generator.choice(["srt", "vtt"])
        assert LayoutFinder().find(layout.render(transcript, format), format, transcript, transcript), (
            seed,
            layout,
        )
    save("out/a", ["srt"], max_line_chars=24, max_lines=1, speaker_labels=False)
    edit("out", replace={"Jon": "Jonathan"})
    cues = [cue.splitlines()[2:] for cue in Path("out/a.srt").read_text().strip().split("\n\n")]
    assert all(len(cue) == 1 and len(cue[0]) <= 24 and ":" not in cue[0] for cue in cues)
    assert "Jonathan" in cues[0][0]


def test_folder_goes_on_after_a_broken_file_and_keeps_what_was_edited_by_hand(caplog):
    save("out/b", ["srt", "vtt"])
    Path("out/a.json").write_text("{")
    Path("out/other.json").write_text("{}")
    retimed = Path("out/b.srt").read_text().replace("00:00:00,000", "00:00:00,100")
    Path("out/b.srt").write_text(retimed)
    assert edit("out", replace={"Jon": NEW}).failed == 1
    assert (corrected(), Path("out/b.srt").read_text()) == (["b.json", "b.vtt"], retimed)
    assert "b.srt seems to be edited by hand" in caplog.text


def test_transcript_that_is_named_twice_is_corrected_once():
    save("out/x/a")
    Path("out/link.json").symlink_to("x/a.json")
    edit("out", "out/x", "out/x/a.json", speakers={"A": "B", "B": "A"})
    assert read("out/x/a.json").segments[0].speaker == "B"


@pytest.mark.parametrize("formats", [("text", "srt"), ("text", "srt", "json")])
def test_batch_renders_from_its_corrections_with_no_job(served, run, formats):
    layout = {"max_line_chars": 17, "max_lines": 1, "words": True}
    run(*formats, **layout)
    edit("out")
    first = contents()
    assert corrected() == sorted(first)
    assert NEW in exported()
    expire(served)
    status, jobs = run(*formats, **layout)
    assert (status.skipped, status.stale, jobs, contents()) == (1, 0, 0, first)
    for name in first:
        Path("out", name).unlink()
    assert (run(*formats, **layout)[1], contents()) == (0, first)
    assert run("json", "srt", "md", words=True, metadata={"n": 1})[1] == 0
    assert corrected() == ["a.json", "a.md", "a.srt", "a.txt"]
    assert Path("out/a.srt").read_text() == render(read("out/a.json"), "srt")
    assert first["a.srt"] == render(read("out/a.json"), "srt", max_line_chars=17, max_lines=1)
    assert read("out/a.json").metadata == {"n": 1}
    assert run("json", "srt", "md", words=True, metadata={"n": 1})[0].skipped == 1
    assert (run("json", "srt", "md", "text", redo=True)[1], corrected()) == (1, [])
    assert NEW not in exported()


def test_batch_renders_from_json_that_was_corrected_by_hand(served, run):
    run("json", "text")
    expire(served)
    by_hand = Path("out/a.json").read_text().replace(OLD, NEW)
    Path("out/a.json").write_text(by_hand)
    assert (run("json", "text")[1], corrected()) == (0, ["a.json", "a.txt"])
    assert run("json", "text")[0].skipped == 1
    assert (run("vtt")[1], corrected()) == (0, ["a.json", "a.txt", "a.vtt"])
    assert Path("out/a.json").read_text() == by_hand


@pytest.mark.parametrize("target", [".", "out", "out/x", "out/x/a.json"])
def test_batch_is_found_from_above_and_from_inside(run, target):
    Path("in/x").mkdir()
    Path("in/a.wav").rename("in/x/a.wav")
    run("json", "srt", "vtt")
    Path("out/x/a.srt").write_text("mine")
    Path("out/x/a.md").write_text(render(read("out/x/a.json"), "md"))
    assert edit(target).transcripts == 1
    run("json", "srt", "vtt", max_lines=1)
    assert (corrected("out/x"), Path("out/x/a.srt").read_text()) == (["a.json", "a.md", "a.vtt"], "mine")
    assert Path("out/x/a.vtt").read_text() == render(read("out/x/a.json"), "vtt", max_lines=1)


def test_changed_request_keeps_the_corrections_and_fails_if_it_redacts(run, caplog):
    run()
    edit("out")
    status, jobs = run(words=True)
    assert (status.kept, status.stale, status.failed, jobs, corrected()) == (1, 1, 0, 0, ["a.txt"])
    assert "only --redo replaces a transcript that was corrected" in caplog.text
    assert run(redact=["card"])[0].failed == 1
    assert (run()[0].skipped, NEW in exported()) == (1, True)


def test_corrections_outlast_a_touched_input_and_are_set_aside_for_a_new_one(run, sample):
    run("json", "text")
    edit("out")
    os.utime("in/a.wav", (1, 1))
    assert (run("json", "text")[1], corrected()) == (1, ["a.json", "a.txt"])
    assert run("json", "text", words=True)[0].kept == 1
    shutil.copy(sample, "in/a.wav")
    assert (run("json", "text")[1], corrected()) == (1, ["a.json.bak"])
    assert words(read("out/a.json").text) == words(media.TEXT)
    assert NEW in read("out/a.json.bak").text


def test_run_that_redacts_a_new_input_leaves_no_backup_of_the_unredacted_text(run, sample):
    run("json", "text")
    edit("out")
    shutil.copy(sample, "in/a.wav")
    for _ in range(2):
        assert (run("json", "text", redact=["card"])[0].failed, corrected()) == (1, ["a.json", "a.txt"])
    assert (run("json", "text", redact=["card"], redo=True)[0].succeeded, corrected()) == (1, [])


@pytest.mark.parametrize("formats", [("text", "srt"), ("text", "srt", "json")])
def test_edit_that_was_stopped_can_be_repeated(run, monkeypatch, formats):
    run(*formats, max_lines=1)

    def stop_at_subtitles(path, text, **options):
        if path.endswith(".srt"):
            raise KeyboardInterrupt
        return write_text(path, text, **options)

    with monkeypatch.context() as patch:
        patch.setattr(editing, "write_text", stop_at_subtitles)
        with pytest.raises(KeyboardInterrupt):
            edit("out")
    edit("out")
    assert corrected() == sorted(contents())


def test_batch_that_is_running_is_left_alone(run, caplog):
    run("json")
    with open_database(Path("out")):
        assert edit(".").failed == 1
    assert (corrected(), "Another batch" in caplog.text) == ([], True)


def test_segments_that_an_earlier_release_kept_are_exported_and_corrected(run):
    run("text")
    with closing(sqlite3.connect(Path("out", DATABASE_NAME))) as state, state:
        rows = zlib.compress(json.dumps([[0, 2, None, media.FIRST]]).encode())
        state.execute("UPDATE segments SET rows = ?", [rows])
        state.executescript("DROP TABLE corrections; DROP TABLE metadata; PRAGMA user_version = 2")
    assert OLD in exported()
    edit("out")
    assert (run("text", "json")[1], corrected()) == (0, ["a.json", "a.txt"])
    assert read("out/a.json").language == "en"


def test_speaker_labels_are_left_out_and_stay_out(run):
    options = {"channel_names": ["Ann"]}
    run("text", "md", **options)
    assert all("Ann" in text for text in contents().values())
    assert run("text", "md", speaker_labels=False, **options)[1] == 0
    edit("out")
    assert (corrected(), any("Ann" in text for text in contents().values())) == (["a.md", "a.txt"], False)
