"""What an earlier release stored still opens, and what a later one stores does no harm."""

import json
import re
import sqlite3
import time
import zipfile
from contextlib import closing, contextmanager
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest

from rig import media, release_sample, until, words
from rig.site import Site
from speechfleet.client import Fleet
from speechfleet.contract import JobFailed
from speechfleet.store import keys
from speechfleet.store.jobs.leases import TOO_NEW

SAMPLES = Path(__file__).with_name("samples")


def restore(site, text):
    """Write a sample's keys to Redis. A sample holds what a release wrote, so never change one: add another."""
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
    # The half-done job's first part is finished. Its speech is left out of this file, so only the sample has its text.
    media.save(
        site.inputs / "long.wav", np.concatenate([media.silence(100), media.speech(), media.silence(40)])
    )
    site.worker()
    assert jobs["queued"].result(30).value == 7
    assert jobs["queued"].id == site.fleet.call("echo", 7, metadata={"is": "queued"}, idempotency_key="k").id
    until(lambda: site.redis.llen("celery") == 1)
    result = jobs["half done"].result(120)
    assert (words(result.text), list(jobs["half done"].stream())) == (words(media.TEXT) * 2, result.segments)


@contextmanager
def site_of(release, folder):
    """A site with all that the release had stored when its workers were killed, and its jobs by their names."""
    with (
        Site(folder, tables=release_sample.tables()) as site,
        zipfile.ZipFile(SAMPLES / f"{release}.zip") as archive,
    ):
        archive.extractall(folder)
        # Usage is read for the last 400 days, so the sample's day becomes yesterday.
        yesterday = f"speechfleet:usage:{int(time.time()) // 86_400 - 1}"
        restore(site, re.sub(r"speechfleet:usage:\d+", yesterday, archive.read("redis.json").decode()))
        with closing(sqlite3.connect(folder / "out" / ".speechfleet-batch.sqlite")) as database:
            database.executescript(archive.read("batch.sql").decode().replace("FOLDER", str(folder)))
        (folder / "go").touch()
        yield site, {job.metadata["is"]: site.fleet.job(job.id) for job in site.fleet.jobs() if job.metadata}


def assert_batch_resumes(site):
    assert site.run(*release_sample.BATCH).returncode == 0
    values = [json.loads((site.folder / "out" / f"row{at}.json").read_text())["value"] for at in range(3)]
    assert values == [1, {"until": "go"}, 3]


@pytest.mark.slow
def test_every_task_of_release_1_opens_and_runs_to_its_end(tmp_path):
    with site_of("release-1", tmp_path) as (site, jobs):
        for name, job in jobs.items():
            info, state = job.info(), name.partition(" ")[2]
            assert (info.state == "succeeded", info.progress > 0) == (state == "ended", state != "queued"), (
                name
            )
        assert (len(jobs), "Ann" in [voice.name for voice in site.fleet.voices.list()]) == (15, True)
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
        assert_batch_resumes(site)
        assert len(site.fleet.jobs(unit="echo")) == 3


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    """Release 2's site with a gateway and a worker, and what each job and the usage were before that worker."""
    with site_of("release-2", tmp_path_factory.mktemp("upgraded")) as (site, site.jobs):
        site.gateway(env=release_sample.KEYS)
        site.keys = {
            name: site.closing(Fleet(gateway_url=site.base, api_key=name))
            for name in release_sample.KEYS.values()
        }
        site.stored = {name: job.info() for name, job in site.jobs.items()}
        site.stored_usage = site.fleet.usage()
        site.worker()
        yield site


@pytest.mark.slow
class TestRelease2:
    def test_records_open_where_their_jobs_had_stopped(self, upgraded):
        found = {
            name: (info.owner, info.unit, info.state, info.step, info.progress > 0)
            for name, info in upgraded.stored.items()
        }
        assert found == {
            "parakeet ended": ("podcasts", "asr-parakeet", "succeeded", 0, True),
            "parakeet half done": ("podcasts", "asr-parakeet", "running", 0, True),
            "redacting half done": ("calls", "asr", "queued", 0, True),
            "speakers diarized": ("podcasts", "asr", "queued", 0, True),
            "steps after a transcript": ("calls", "echo", "queued", 1, True),
            "steps after speech": ("calls", "asr", "queued", 1, True),
            "steps queued": ("calls", "asr", "queued", 0, False),
            "call queued": ("calls", "echo", "queued", 0, False),
            "low call queued": ("podcasts", "echo", "queued", 0, False),
            "call cancelled": ("podcasts", "echo", "cancelled", 0, False),
        }

    def test_parakeet_goes_on_from_its_stored_parts(self, upgraded):
        assert words(upgraded.jobs["parakeet ended"].result().text) == words(media.TEXT)
        result = (job := upgraded.jobs["parakeet half done"]).result(250)
        timed = [word.word for each in result.segments for word in each.words]
        assert words(" ".join(timed)) == words(media.TEXT) * release_sample.FEW_COPIES
        assert list(job.stream()) == result.segments

    def test_redacting_job_reads_what_was_encrypted(self, upgraded):
        text = upgraded.jobs["redacting half done"].result(250).text
        assert text.count("[EMAIL]") == words(text).count("weather") == release_sample.FEW_COPIES
        assert "riverside" not in text.lower()

    def test_transcript_gets_the_stored_speakers(self, upgraded):
        segments = upgraded.jobs["speakers diarized"].result(250).segments
        speakers = [speaker for speaker, _ in groupby(each.speaker for each in segments)]
        assert speakers == ["Ann", speakers[1]] * 2
        assert "coffee" in words(" ".join(each.text for each in segments if each.speaker == "Ann"))

    @pytest.mark.parametrize("name", ["steps after a transcript", "steps queued"])
    def test_step_gets_the_transcript(self, upgraded, name):
        result = upgraded.jobs[name].result(250)
        assert words(result.then[0].value["text"]) == words(result.text) == words(media.TEXT)

    def test_step_transcribes_the_stored_speech(self, upgraded):
        assert words(upgraded.jobs["steps after speech"].result(250).then[0].text) == words(media.FIRST)

    def test_queued_messages_run_and_a_cancelled_job_can_be_retried(self, upgraded):
        upgraded.jobs["call cancelled"].retry()
        calls = [upgraded.jobs[name] for name in ("call queued", "low call queued", "call cancelled")]
        assert [job.result(250).value for job in calls] == [1, 2, 3]
        until((bare := upgraded.producer().AsyncResult(release_sample.BARE_ID)).ready, 250)
        assert bare.result["value"] == 4

    def test_each_key_keeps_its_jobs_voices_and_idempotency_keys(self, upgraded):
        for key, fleet in upgraded.keys.items():
            own = {info.id for info in upgraded.stored.values() if info.owner == key}
            assert {info.id for info in fleet.jobs()} == own
            assert ("Ann" in [voice.name for voice in fleet.voices.list()]) == (key == "podcasts")
        again = upgraded.keys["calls"].call("echo", 1, idempotency_key="once", metadata={"is": "call queued"})
        assert again.id == upgraded.jobs["call queued"].id

    def test_usage_is_kept_and_counts_a_half_done_job_once(self, upgraded):
        def parakeet_totals(usage):
            rows = [each for each in usage if (each.key, each.unit) == ("podcasts", "asr-parakeet")]
            return sum(each.jobs for each in rows), sum(each.audio_seconds for each in rows)

        short, long = (
            upgraded.jobs[f"parakeet {state}"].result(250).duration for state in ("ended", "half done")
        )
        assert parakeet_totals(upgraded.stored_usage) == pytest.approx((1, short), abs=0.01)
        assert parakeet_totals(upgraded.keys["podcasts"].usage()) == pytest.approx(
            (2, short + long), abs=0.01
        )

    def test_batch_resumes(self, upgraded):
        assert_batch_resumes(upgraded)

    def test_new_job_runs_on_a_unit_that_the_release_had_published(self, upgraded, sample):
        assert words(upgraded.fleet.transcribe(sample, unit="asr-parakeet").result(250).text) == words(
            media.TEXT
        )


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
