"""Recordings of several parts, on real workers."""

import os
import signal

import numpy as np
import pytest

from rig import media, until, words
from speechfleet.contract import JobCancelled
from speechfleet.store import keys
from speechfleet.store.fleet.presence import Presence

COPIES = 24
PERIOD_SECONDS = 23


@pytest.fixture(scope="module")
def lecture(tmp_path_factory):
    """Two sentences over and over. The period doesn't divide a part's length, so seams fall all over them."""
    speech = media.speech()
    once = np.concatenate([speech, media.silence(PERIOD_SECONDS - len(speech) / media.RATE)])
    return media.save(tmp_path_factory.mktemp("lecture") / "a.mp3", np.tile(once, COPIES), codec="mp3")


def check(result):
    assert words(result.text) == words(media.TEXT) * COPIES
    starts = [each.start for each in result.segments if words(each.text)[:2] == words(media.FIRST)[:2]]
    assert starts == pytest.approx([PERIOD_SECONDS * copy for copy in range(COPIES)], abs=0.6)
    assert (result.duration, result.warnings) == (pytest.approx(PERIOD_SECONDS * COPIES, abs=0.1), [])


def with_small_batches(site, name, env=None):
    """Start a worker with small batches. A fast machine would otherwise finish before a test can interrupt it."""
    process = site.worker(name, env=env)
    presence = Presence(site.redis)
    for worker in presence.workers():
        presence.save_batch_ceiling(worker.identity.id, "asr", 10)
    return process


@pytest.mark.slow
def test_parts_spread_over_workers_and_survive_the_death_of_one(site, lecture):
    workers = [with_small_batches(site, name, env={"SPEECHFLEET_THREADS": "1"}) for name in ("w1", "w2")]
    job = site.fleet.transcribe(lecture)
    streamed = job.stream(200)
    progress, seen = [], set()
    first = next(streamed)
    assert job.state == "running"

    def both_work():
        seen.update(worker.name for worker in site.fleet.status().workers if worker.stages.decoding)
        progress.append(job.info().progress)
        return len(seen) == 2

    def has_succeeded():
        progress.append(job.info().progress)
        return job.state == "succeeded"

    until(both_work, 120)
    site.kill(workers[0])
    until(has_succeeded, 200)
    check(job.result())
    assert [first, *streamed] == job.result().segments
    assert progress == sorted(progress)
    assert len(set(progress)) > 4
    assert job.info().tries == 2
    until(lambda: not list((site.data / "storage" / "inputs").iterdir()))


@pytest.mark.slow
def test_job_keeps_its_work_through_an_urgent_job_sigterm_a_cancel_and_a_retry(site, lecture):
    worker = with_small_batches(site, "w1", env={"SPEECHFLEET_RESIDENCY__COLOAD": "false"})
    job = site.fleet.transcribe(lecture, language="en")
    until(lambda: job.info().progress, 120)
    site.fleet.call("echo", priority="high").result(60)
    until(lambda: job.state == "running")
    # systemd sends SIGTERM to every process of a service.
    os.killpg(worker.pid, signal.SIGTERM)
    assert worker.wait(60) == 0
    stopped = job.info()
    assert stopped.state == "queued"
    assert stopped.tries == 1
    assert site.redis.zcard("speechfleet:leases") == 0
    with_small_batches(site, "w2")
    until(lambda: job.info().progress > stopped.progress, 120)
    assert job.cancel()
    until(lambda: not site.redis.zcard("speechfleet:leases") and not site.fleet.status().queues["asr"])
    before = []
    with pytest.raises(JobCancelled):
        before.extend(job.stream())
    kept = job.info().progress
    job.retry()
    assert 0 < kept <= job.info().progress < 1
    result = job.result(200)
    check(result)
    assert result.segments[: len(before)] == before
    assert list(job.stream()) == result.segments


@pytest.mark.slow
def test_pieces_that_redis_has_lost_are_decoded_again(site, lecture):
    with_small_batches(site, "w1")
    job = site.fleet.transcribe(lecture, language="en")
    forget = """
        for part = 0, 20 do
          if redis.call('HEXISTS', KEYS[2], 'finished:' .. part) == 0
            and redis.call('HDEL', KEYS[1], 'part:' .. part .. ':pieces') == 1 then
            return redis.call('HDEL', KEYS[2], part)
          end
        end"""
    until(lambda: site.redis.eval(forget, 2, keys.record(job.id), keys.parts(job.id)), 120)
    check(job.result(200))
