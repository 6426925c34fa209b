"""What an earlier release stored still opens, and what a later one stores does no harm."""

import json
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from rig import media, release_sample, until, words
from rig.site import Site
from speechfleet.contract import JobFailed
from speechfleet.store import keys
from speechfleet.store.jobs.leases import TOO_NEW

SAMPLES = Path(__file__).with_name("samples")


def restore(site, text):
    """A sample holds keys as a release wrote them. Never change one: add another."""
    for key, (kind, value) in json.loads(text.replace("FOLDER", str(site.folder))).items():
        if kind == "string":
            site.redis.set(key, value)
        elif kind == "set":
            site.redis.sadd(key, *value)
        elif kind == "hash":
            site.redis.hset(key, mapping=value)
        elif kind == "list":
            site.redis.rpush(key, *value)
        elif kind == "zset":
            site.redis.zadd(key, dict(value))
        else:
            for place, entry in value:
                site.redis.xadd(key, entry, place)


def test_there_is_a_sample_of_every_format():
    assert {path.name for path in SAMPLES.glob("format-*")} == {
        f"format-{each + 1}.json" for each in range(keys.FORMAT)
    }


def test_records_messages_and_parts_of_format_1_open_whole(site):
    restore(site, (SAMPLES / "format-1.json").read_text())
    jobs = {job.metadata["is"]: site.fleet.job(job.id) for job in site.fleet.jobs()}
    assert jobs["done"].result().value == {"é": [1]}
    with pytest.raises(JobFailed, match="unit_failed: ValueError: no"):
        jobs["bare and failed"].result()
    # Its first part is finished. The speech in it is gone from this file, so only the sample can supply its text.
    media.save(
        site.inputs / "long.wav", np.concatenate([media.silence(100), media.speech(), media.silence(40)])
    )
    site.worker()
    assert jobs["queued"].result(30).value == 7
    assert jobs["queued"].id == site.fleet.call("echo", 7, metadata={"is": "queued"}, idempotency_key="k").id
    until(lambda: site.redis.llen("celery") == 1)
    result = jobs["half done"].result(120)
    assert (words(result.text), list(jobs["half done"].stream())) == (words(media.TEXT) * 2, result.segments)


@pytest.mark.slow
def test_all_that_the_first_release_stored_opens_and_runs_to_its_end(tmp_path):
    with (
        Site(tmp_path, tables=release_sample.tables()) as site,
        zipfile.ZipFile(SAMPLES / "release-1.zip") as archive,
    ):
        archive.extractall(tmp_path)
        restore(site, archive.read("redis.json").decode())
        with closing(sqlite3.connect(tmp_path / "out" / ".speechfleet-batch.sqlite")) as database:
            database.executescript(archive.read("batch.sql").decode().replace("FOLDER", str(tmp_path)))
        jobs = {job.metadata["is"]: site.fleet.job(job.id) for job in site.fleet.jobs() if job.metadata}
        for name, job in jobs.items():
            info, state = job.info(), name.partition(" ")[2]
            assert (info.state == "succeeded", info.progress > 0) == (state == "ended", state != "queued"), (
                name
            )
        assert (len(jobs), "Ann" in [voice.name for voice in site.fleet.voices.list()]) == (15, True)
        (tmp_path / "go").touch()
        site.worker()
        results = {name: job.result(250) for name, job in jobs.items()}
        for state, copies in (("ended", 1), ("queued", 1), ("half done", release_sample.COPIES)):
            for unit in ("asr", "align"):
                timed = [word.word for each in results[f"{unit} {state}"].segments for word in each.words]
                assert words(" ".join(timed)) == words(media.TEXT) * copies
            assert {turn.speaker for turn in results[f"diarize {state}"].turns} == {"Ann"}
            assert results[f"llm {state}"].text.startswith(results["llm ended"].text)
            jobs[f"tts {state}"].save(path := tmp_path / "spoken.opus")
            samples, rate = media.decode(str(path))
            assert len(samples) / rate == pytest.approx(results[f"tts {state}"].duration, rel=0.02)
        assert results["tts half done"].duration > 30 * results["tts ended"].duration
        assert site.run(*release_sample.BATCH).returncode == 0
        values = [json.loads((tmp_path / "out" / f"row{at}.json").read_text())["value"] for at in range(3)]
        assert (values, len(site.fleet.jobs(unit="echo"))) == ([1, {"until": "go"}, 3], 3)


def test_message_holds_no_request_and_a_record_only_the_options_that_were_set(site):
    job = site.fleet.transcribe(b"sound", language="German")
    message = json.loads(site.redis.lindex("unit.asr", 0))
    assert (message["body"], message["headers"][keys.FORMAT_HEADER]) == ("[[], {}, {}]", keys.FORMAT)
    assert set(json.loads(site.redis.hget(keys.record(job.id), "order"))["fields"]) == {"audio", "language"}


def test_job_that_is_too_new_waits_for_a_worker_that_knows_it(site):
    newer, richer = site.fleet.call("echo", 1), site.fleet.call("echo", 2)
    order = site.redis.hget(keys.record(richer.id), "order")
    site.redis.hset(keys.record(newer.id), "format", keys.FORMAT + 1)
    site.redis.hset(keys.record(richer.id), "order", order.replace('"payload"', '"novelty": 1, "payload"'))
    site.worker()
    site.fleet.call("echo").result(30)
    until(lambda: {(job.state, job.info().activity) for job in (newer, richer)} == {("queued", TOO_NEW)})
    site.redis.hset(keys.record(newer.id), "format", keys.FORMAT)
    site.redis.hset(keys.record(richer.id), "order", order)
    assert [(job.result(30).value, job.info().tries) for job in (newer, richer)] == [(1, 1), (2, 1)]


def test_job_of_a_task_that_is_too_new_waits_and_is_no_failure(site):
    job = site.fleet.call("echo", 1)
    site.redis.hset(keys.record(job.id), "task", "speechfleet.novelty")
    site.redis.lset("unit.echo", 0, site.redis.lindex("unit.echo", 0).replace(".call", ".novelty"))
    site.worker()
    until(lambda: job.info().activity == TOO_NEW)
    assert (site.fleet.call("echo", 2).result(30).value, site.redis.exists(keys.result(job.id))) == (2, 0)
    site.redis.hset(keys.record(job.id), "task", "speechfleet.call")
    assert job.result(30).value == 1


def test_client_ignores_what_a_newer_worker_adds(site):
    restore(site, (SAMPLES / "format-1.json").read_text())
    (done,) = site.fleet.jobs(state="succeeded")
    result = {"value": 1, "novelty": 2, "warnings": [{"code": "new", "message": "", "novelty": 3}]}
    site.redis.hset(keys.record(done.id), mapping={"result": json.dumps(result), "novelty": 4})
    assert site.fleet.job(done.id).result().value == 1
    worker = {
        "id": "n",
        "name": "n",
        "hostname": "n",
        "device": "cpu",
        "units": [],
        "min_warm": {},
        "novelty": 5,
    }
    site.redis.hset(keys.presence("n"), "worker", json.dumps(worker | {"policy": {"novelty": 6}}))
    site.redis.zadd(keys.WORKERS, {"n": 2**40})
    assert [each.name for each in site.fleet.status().workers] == ["n"]
