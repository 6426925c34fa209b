import csv
import json
import os
import random
import shutil
import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from rig import media, until, words
from speechfleet.client.batch.database import DATABASE_NAME, FORMAT_VERSION
from speechfleet.client.batch.export import export
from speechfleet.client.batch.limiter import MIN_IN_FLIGHT
from speechfleet.contract import FleetError
from speechfleet.store import keys
from speechfleet.store.jobs.records import Records

pytestmark = pytest.mark.both_transports

SAMPLES = Path(__file__).with_name("samples")


def files(folder):
    return sorted(
        str(path.relative_to(folder))
        for path in Path(folder).rglob("*")
        if path.is_file() and path.name != DATABASE_NAME
    )


def calls(path, payloads, **columns):
    Path(path).write_text(
        "".join(json.dumps({"unit": "echo", "payload": each, **columns}) + "\n" for each in payloads)
    )
    return Path(path).absolute()


def counts(status):
    return status.succeeded, status.skipped, status.failed


def report(folder):
    with Path(folder, "failures.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def silence(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(media.save(Path("silence.wav"), media.silence(0.2)), path)


def test_folder_is_mirrored_and_a_bad_file_is_reported_and_fixed(served, sample, tmp_path):
    silence("in/x/b.WAV", "in/x/.hidden.wav")
    shutil.copy(sample, "in/a.wav")
    Path("in/x/=bad.mp3").write_text("not audio")
    Path("in/notes.pdf").touch()
    Path("in/x/circle").symlink_to("..")
    command = ["batch", tmp_path / "in", "--out", tmp_path / "out", "--format", "json", "--format", "srt"]
    first = served.run(*command)
    assert (first.returncode, files("out")) == (1, ["a.json", "a.srt", "failures.csv", "x/b.json", "x/b.srt"])
    assert words(json.loads(Path("out/a.json").read_text())["text"]) == words(media.TEXT)
    assert "2 done, 0 done before, 1 failed, of 3" in first.stdout
    assert all(each in first.stderr for each in ("=bad.mp3: bad_audio", "1 with .pdf", " of 3"))
    assert "hours of audio at" in first.stdout
    assert [(row["audio"], row["error_code"]) for row in report("out")] == [
        (str(tmp_path / "in/x/=bad.mp3"), "bad_audio")
    ]
    assert {job.priority for job in served.fleet.jobs(unit="asr")} == {"low"}
    silence("in/x/=bad.mp3")
    fixed = served.run("batch", tmp_path / "out/failures.csv", *command[2:])
    assert (fixed.returncode, report("out"), Path("out/x/=bad.json").exists()) == (0, [], True)
    assert counts(served.fleet.batch("in", "out", formats=["srt", "json"])) == (0, 3, 0)
    assert "failures.csv" not in files("out")


def test_function_unit_gets_each_files_content(served):
    Path("in").mkdir()
    Path("in/a.txt").write_text("Grüße", "utf-16")
    Path("in/b.json").write_text('{"n": 1}')
    assert served.fleet.batch("in", "out", unit="echo").succeeded == 2
    assert [json.loads(Path(f"out/{each}.json").read_text())["value"] for each in "ab"] == ["Grüße", {"n": 1}]
    Path("audio").mkdir()
    media.save(Path("audio/a.wav"), media.silence(1))
    with pytest.raises(FleetError, match="which a function unit takes"):
        served.fleet.batch("audio", "out", unit="echo")


def test_outputs_never_collide_and_keep_their_names(served):
    silence("in/a.wav", "in/b.wav", "in/b.mp3", "in/B.wav", "in/c.wav", "in/c.txt/d.wav", "other/a.wav")
    assert counts(served.fleet.batch("in", "out")) == (6, 0, 0)
    first = ["B.wav.txt", "a.txt", "b.mp3.txt", "b.wav.4.txt", "c.txt/d.txt", "c.wav.txt"]
    assert files("out") == first
    silence("in/a.mp3")
    assert counts(served.fleet.batch("in", "out")) == (1, 6, 0)
    assert counts(served.fleet.batch("other", "out")) == (1, 0, 0)
    assert files("out") == sorted([*first, "a.mp3.txt", "a.wav.txt"])


def test_no_output_leaves_the_folder_or_replaces_the_manifest(served):
    silence("m/list.wav", "far/x/a.wav", "far/y/a.wav")
    lines = ["audio\toutput", "list.wav", "../far/x/a.wav", "../far/y/a.wav", "../far/y/a.wav"]
    lines += [f"list.wav\t{output}" for output in ("../up", "/abs", "list", "own", "OWN")]
    Path("m/list.tsv").write_text(text := "\n".join(lines))
    served.fleet.batch("m/list.tsv", "m", formats=["tsv"])
    assert [(row["error_row"], row["error_message"][:12]) for row in report("m")] == [
        ("6", "output must "),
        ("7", "output must "),
        ("8", "list.tsv is "),
        ("10", "Row 9 has th"),
    ]
    made = set(files("m")) - {"failures.csv", "list.tsv", "list.wav"}
    assert (made, Path("m/list.tsv").read_text()) == (
        {"list.wav.tsv", "own.tsv", "x/a.tsv", "y/a.tsv", "y/a.wav.tsv"},
        text,
    )


def test_only_what_has_changed_is_redone(served):
    silence("a.wav", "b.wav")

    def jobs_sent(language="en", note="x", **options):
        Path("list.csv").write_text(f"audio,language,note\na.wav,{language},{note}\nb.wav\n")
        before = len(served.fleet.jobs(limit=1000))
        assert not served.fleet.batch("list.csv", "out", **{"formats": ["json"]} | options).failed
        return len(served.fleet.jobs(limit=1000)) - before

    assert [jobs_sent(), jobs_sent("English"), jobs_sent("de"), jobs_sent()] == [2, 0, 1, 1]
    os.utime("b.wav", (1, 1))
    assert [jobs_sent(), jobs_sent(words=True), jobs_sent(), jobs_sent(redo=True)] == [1, 2, 2, 2]
    Path("out/b.json").write_text("corrected")
    assert jobs_sent(note="y", formats=["json", "vtt"]) == 0
    assert (json.loads(Path("out/a.json").read_text())["metadata"], Path("out/b.json").read_text()) == (
        {"note": "y"},
        "corrected",
    )
    for job in served.fleet.jobs(unit="asr"):
        served.fleet.job(job.id).delete()
    Path("out/b.json").write_text("")
    assert (jobs_sent(note="y"), json.loads(Path("out/b.json").read_text())["text"]) == (1, "")


def test_row_with_no_file_keeps_its_output_when_others_are_added_or_edited(served):
    served.fleet.batch(calls("list.jsonl", "abc"), "out")
    assert counts(served.fleet.batch(calls("list.jsonl", "aBc"), "out")) == (1, 2, 0)
    assert counts(served.fleet.batch(calls("list.jsonl", "zaBc"), "out")) == (1, 3, 0)
    found = {name: json.loads(Path("out", name).read_text())["value"] for name in files("out")}
    assert found == {"00001.json": "a", "00001.2.json": "z", "00002.json": "B", "00003.json": "c"}


def test_report_keeps_cells_as_text_and_runs_as_the_same_rows(served):
    needed = Path("needed").absolute()
    good = {
        "payload": {"needs": str(needed)},
        "unit": "echo",
        "=note": "=1+1",
        "n": 7,
        "phone": "'+1",
        "id": "007",
    }
    Path("list.jsonl").write_text(f'{json.dumps(good)}\n@bad\n{{"audio": "-gone.wav"}}\n{{"payload": 1}}\n')
    assert counts(served.fleet.batch("list.jsonl", "out")) == (0, 0, 4)
    with Path("out/failures.csv").open(encoding="utf-8-sig", newline="") as file:
        assert not [cell for row in csv.reader(file) for cell in row if cell.startswith(tuple("=+-@"))]
    assert [row["error_code"] for row in report("out")] == [
        "unit_failed",
        "invalid_request",
        "input_missing",
        "invalid_request",
    ]
    needed.write_text("here")
    silence("-gone.wav")
    assert counts(served.fleet.batch("out/failures.csv", "out")) == (2, 0, 2)
    assert json.loads(Path("out/00001.json").read_text())["metadata"] == {
        "=note": "=1+1",
        "n": 7,
        "phone": "'+1",
        "id": "007",
    }
    assert counts(served.fleet.batch("list.jsonl", "out")) == (0, 2, 2)


def test_report_of_rows_that_have_no_input_is_still_a_manifest(served):
    Path("list.jsonl").write_text('{"file": "a.wav"}\n')
    assert counts(served.fleet.batch("list.jsonl", "out")) == (0, 0, 1)
    assert counts(served.fleet.batch("out/failures.csv", "out")) == (0, 0, 1)
    assert (report("out")[0]["file"], report("out")[0]["audio"]) == ("a.wav", "")


@pytest.mark.parametrize(
    ("source", "options", "reason"),
    [
        ("nowhere", {}, "Can't read"),
        ("empty", {}, "has no audio files"),
        ("in", {"language": "Klingon"}, "language"),
        ("in", {"langauge": "en"}, "did you mean 'language'"),
        ("in", {"unit": "asx"}, "no unit 'asx'"),
        ("in", {"voices": ["Nobody"]}, "Nobody"),
        ("in", {"formats": ["doc"]}, "'doc' is not one of"),
        ("in", {"in_flight": 0}, "in_flight"),
        ("in", {"priority": "soon"}, "priority"),
    ],
)
def test_wrong_option_is_refused_before_any_job(served, source, options, reason):
    silence("in/a.wav")
    Path("empty").mkdir()
    before = served.fleet.jobs(limit=1)
    with pytest.raises(FleetError, match=reason):
        served.fleet.batch(source, "out", **options)
    assert served.fleet.jobs(limit=1) == before


@pytest.mark.redis_only
def test_link_under_input_roots_to_a_file_elsewhere_is_copied(served):
    silence("far.wav", (folder := served.inputs / "links") / "plain.wav")
    (folder / "link.wav").symlink_to(Path("far.wav").absolute())
    before = {job.id for job in served.fleet.jobs(limit=1000)}
    assert counts(served.fleet.batch(folder, "out")) == (2, 0, 0)
    new = [Records(served.redis).get(job.id) for job in served.fleet.jobs() if job.id not in before]
    assert [bool(each.spec.upload) for each in new] == [False, True]


@pytest.mark.redis_only
def test_audio_that_workers_read_is_not_copied_unless_they_turn_out_not_to(served):
    silence(served.inputs / "near/a.wav", "far/a.wav")

    def sent(folder):
        before = {job.id for job in served.fleet.jobs(limit=1000)}
        assert counts(served.fleet.batch(folder, "out", redo=True)) == (1, 0, 0)
        new = [job for job in served.fleet.jobs() if job.id not in before]
        return [
            ("upload" in json.loads(served.redis.hget(keys.record(job.id), "order")), job.state)
            for job in new
        ]

    assert (sent(served.inputs / "near"), sent("far")) == ([(False, "succeeded")], [(True, "succeeded")])
    served.redis.set(keys.INPUT_ROOTS, json.dumps([str(Path.cwd())]))
    assert sent("far") == [(True, "succeeded"), (False, "failed")]


def test_jobs_in_flight_are_bounded_and_outlive_the_command(site):
    command = ["batch", calls("list.jsonl", range(20)), "--out", "out", "--in-flight", "5"]
    process = site.start(*command, log="batch")
    until(lambda: len(site.fleet.jobs()) == 5)
    second = site.run(*command)
    assert (second.returncode, "Another batch" in second.stderr) == (2, True)
    process.send_signal(signal.SIGINT)
    assert (process.wait(), [job.state for job in site.fleet.jobs()]) == (130, ["queued"] * 5)
    site.fleet.job(site.fleet.jobs()[0].id).cancel()
    site.worker(env={"SPEECHFLEET_ADMISSION__MAX_ACTIVE": "2"})
    seen = []
    assert counts(site.fleet.batch("list.jsonl", "out", progress=seen.append)) == (20, 0, 0)
    assert (len(site.fleet.jobs()), seen[-1].seconds_left, seen[-1].total) == (21, 0, 20)


def test_slow_fleet_gets_a_small_backlog_by_default(site):
    seen = []

    def stop_once_it_waits(status):
        seen.append(len(site.fleet.jobs(limit=1000)))
        if seen[-3:] == [MIN_IN_FLIGHT] * 3 or seen[-1] > MIN_IN_FLIGHT:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        site.fleet.batch(calls("list.jsonl", range(400)), "out", progress=stop_once_it_waits)
    assert seen[-1] == MIN_IN_FLIGHT


def test_more_jobs_are_sent_as_more_run(site):
    site.start("batch", calls("list.jsonl", range(700)), "--out", "out", log="batch", env=site.client_env)
    for running in (MIN_IN_FLIGHT, 2 * MIN_IN_FLIGHT):
        until(lambda running=running: len(site.fleet.jobs(limit=1000)) == running)
        with site.redis.pipeline() as claims:
            for job in site.fleet.jobs(limit=1000):
                claims.hset(keys.record(job.id), "state", "running")
            claims.execute()
    until(lambda: len(site.fleet.jobs(limit=1000)) == 4 * MIN_IN_FLIGHT)


def test_old_jobs_that_never_end_hide_no_newer_result(site):
    site.worker("w1", "--units", "echo")
    silence("a.wav")
    rows = [{"audio": "a.wav"}] * 140 + [
        {"unit": "echo", "payload": each, "output": f"n{each}"} for each in range(30)
    ]
    Path("list.jsonl").write_text("\n".join(map(json.dumps, rows)))
    site.start("batch", "list.jsonl", "--out", "out", "--in-flight", "150", log="batch", env=site.client_env)
    until(lambda: len(list(Path("out").glob("n*.json"))) == 30)


@pytest.mark.redis_only
def test_file_that_goes_missing_fails_only_its_own_row(served):
    silence("in/a.wav", "in/b.wav", "in/c.wav")

    def remove_once_it_is_planned(status):
        if not status.activity:
            Path("in/b.wav").unlink(missing_ok=True)

    assert counts(served.fleet.batch("in", "out", progress=remove_once_it_is_planned)) == (2, 0, 1)
    assert files("out") == ["a.txt", "c.txt", "failures.csv"]
    assert report("out")[0]["error_code"] == "input_missing"


@pytest.mark.slow
def test_batch_that_is_killed_again_and_again_runs_each_row_once(tmp_path):
    from rig.site import Site

    with Site(tmp_path, durable=True) as site:
        site.worker()
        payloads = [{"note": "ran", "line": number, "sleep": 0.005} for number in range(400)]
        command = ["batch", calls("list.jsonl", payloads), "--out", "out", "--in-flight", "8"]
        generator = random.Random(1)
        for number in range(5):
            process = site.start(*command, log="batch")
            goal = len(site.lines("ran")) + generator.randint(9, 40)
            until(lambda number=number: site.log("batch").count(" of 400\n") > number)
            until(lambda goal=goal: len(site.lines("ran")) > goal)
            if number < 4:
                site.kill(process)
        site.server.terminate()
        site.server.wait()
        until(lambda: "waiting for Redis" in site.log("batch"))
        site.start_redis()
        assert (process.wait(100), sorted(map(int, site.lines("ran")))) == (0, list(range(400)))
        assert [json.loads(Path("out", name).read_text())["value"] for name in files("out")] == payloads


def test_state_of_every_format_is_read_whole(served):
    """Each sample is a database that a release wrote, so a new format gets a new sample and no old one changes."""
    for number in range(1, FORMAT_VERSION + 1):
        shutil.copytree(SAMPLES / f"format-{number}", folder := Path(str(number)))
        os.utime(folder / "a.wav", (1, 1))
        with closing(sqlite3.connect(folder / "out" / DATABASE_NAME)) as state:
            state.executescript((folder / "state.sql").read_text())
        assert counts(served.fleet.batch(folder / "list.jsonl", folder / "out", formats=["json"])) == (
            0,
            2,
            0,
        )
        assert export(folder / "out", Path("all.csv"), "recording") == (2, 0)
    Path("3/out/a.json").unlink()
    served.fleet.batch("3/list.jsonl", "3/out", formats=["json"])
    assert json.loads(Path("3/out/a.json").read_text())["text"] == "John"


def test_state_that_is_damaged_or_too_new_is_left_alone(served):
    served.fleet.batch(calls("list.jsonl", [1]), "out")
    with closing(sqlite3.connect(Path("out", DATABASE_NAME))) as state:
        state.execute(f"PRAGMA user_version = {FORMAT_VERSION + 1}")
    with pytest.raises(FleetError, match="newer release"):
        served.fleet.batch("list.jsonl", "out")
    Path("out", DATABASE_NAME).write_text("damaged" * 100)
    with pytest.raises(FleetError, match="output_failed.*Delete it"):
        served.fleet.batch("list.jsonl", "out")


def test_report_never_takes_another_rows_output(served):
    lines = ["payload,priority,who,output", "same,,ann,", "same,urgent,bob,", "first,,,x", "second,,,x"]
    Path("list.csv").write_text("\n".join(lines))
    assert counts(served.fleet.batch("list.csv", "out", unit="echo")) == (2, 0, 2)
    assert counts(served.fleet.batch(calls("other.jsonl", ["same"]), "out")) == (1, 0, 0)
    fixed = Path("out/failures.csv")
    fixed.write_bytes(fixed.read_bytes().replace(b",urgent,", b",low,"))
    assert counts(served.fleet.batch(fixed, "out", unit="echo")) == (1, 0, 1)
    found = {path.stem: json.loads(path.read_text()) for path in Path("out").glob("*.json")}
    assert {name: each.get("metadata", each["value"]) for name, each in found.items()} == {
        "00001": {"who": "ann"},
        "00002": {"who": "bob"},
        "00001.2": "same",
        "x": "first",
    }


def test_file_that_no_batch_wrote_is_never_replaced(served):
    silence("in/a.wav", "in/b.wav")
    for name in ("a.txt", "b.srt"):
        Path("in", name).write_text("mine")
    assert counts(served.fleet.batch("in", "in")) == (2, 0, 0)
    assert counts(served.fleet.batch("in", "in", formats=["text", "srt"], redo=True)) == (1, 0, 1)
    assert (Path("in/a.txt").read_text(), Path("in/b.srt").read_text(), Path("in/a.wav.txt").exists()) == (
        "mine",
        "mine",
        True,
    )


def test_blank_audio_is_a_failure_and_an_unused_option_a_warning(served, caplog):
    silence("a.wav")
    Path("list.csv").write_text("audio,text,prompt\na.wav,said,\n,said,\n,,names\n")
    assert counts(served.fleet.batch("list.csv", "out", system="Summarise.", formats=["rttm"])) == (1, 0, 2)
    assert counts(served.fleet.batch("out/failures.csv", "out")) == (0, 0, 2)
    served.fleet.batch(calls("list.jsonl", [1]), "other", system="Summarise.", formats=["rttm"])
    assert "call, so these have no effect: system, rttm." in caplog.text


def test_redacted_audio_is_an_output_like_any_other_and_never_an_input(served):
    Path("in").mkdir()
    media.save(Path("in/a.flac"), media.sentence(media.FIRST), codec="flac")
    options = {"redact": ["card"], "redact_audio": "beep"}
    assert counts(served.fleet.batch("in", "in", **options)) == (1, 0, 0)
    assert files("in") == ["a.flac", "a.redacted.wav", "a.txt"]
    copy = Path("in/a.redacted.wav").read_bytes()
    assert copy.startswith(b"RIFF")
    assert counts(served.fleet.batch("in", "in", **options)) == (0, 1, 0)
    word = max(words(media.FIRST), key=len)
    assert served.run("edit", Path("in").absolute(), "--replace", f"{word}=Zebra").returncode == 0
    for name in ("a.redacted.wav", "a.txt"):
        Path("in", name).unlink()
    assert counts(served.fleet.batch("in", "in", **options)) == (1, 0, 0)
    assert (Path("in/a.redacted.wav").read_bytes(), "Zebra" in Path("in/a.txt").read_text()) == (copy, True)
    assert served.fleet.batch("in", "in", redo=True).stale == 1
