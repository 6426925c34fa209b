"""A part's life in a runner, on a real Redis. The test plays the device process."""

import errno
import json
import os
import queue

import pytest
import redis

from rig import until
from rig.fake_device import Device
from rig.shouter import ShouterProcessor
from speechfleet.client import Fleet
from speechfleet.contract import JobFailed
from speechfleet.host.settings_loader import load_settings
from speechfleet.scheduler.app import FleetApp
from speechfleet.store import keys
from speechfleet.store.fleet.presence import Identity
from speechfleet.store.jobs import recovery
from speechfleet.store.jobs.leases import Lease, Leases
from speechfleet.worker.jobs import messages
from speechfleet.worker.jobs.errors import Fault
from speechfleet.worker.jobs.retry_policy import postponement
from speechfleet.worker.jobs.runner import JobRunner
from speechfleet.worker.residency import LoadFailed, UnitSpec


class Child:
    def __init__(self, site):
        self.site, settings = site, load_settings(site.config)
        self.app, self.leases, self._told = (
            FleetApp(lambda: settings),
            Leases(site.redis),
            queue.SimpleQueue(),
        )
        worker = Identity(
            id="w", name="w", hostname="w", device="cpu", units=[], policy=settings.residency, min_warm={}
        )
        self.runner = JobRunner(
            self.app, worker, os.getpid(), 2, lambda *told: list(map(self._told.put, told))
        )
        self.runner.send(messages.Loaded("echo", ShouterProcessor, "shouter", 0))

    def claim(self, job, unit="echo"):
        """As if Celery had brought the job's message."""
        self.site.redis.rpop(keys.queue_name(unit))
        return self.leases.claim(Lease.new("w", os.getpid(), None, job.id))

    def start(self, job):
        """Returns the part's token, and the inputs of the pieces that it submits."""
        self.runner.send(messages.Start("echo", claim := self.claim(job)))
        told = self.hear(messages.Prepared)
        return claim.lease.token, [each.piece.input for each in told if isinstance(each, messages.Submitted)]

    def hear(self, last):
        told = [self._told.get(timeout=30)]
        while not isinstance(told[-1], last):
            told.append(self._told.get(timeout=30))
        return told

    def answer(self, token, answers, first=0):
        self.runner.send(messages.Answered(token, list(enumerate(answers, first)), 0, 0, 0))

    def end(self, *last_messages):
        """Wait for the part's end, and put it back if it asks for that."""
        self.runner.send(*last_messages)
        if put_back := self.hear(messages.Ended)[-1].put_back:
            self.leases.put_back(put_back)

    def flush(self):
        self.runner._outcomes.flush()

    def published(self, job):
        self.flush()
        return self.site.producer().backend.get_task_meta(job.id)

    def held(self):
        return [each.job_id for each in self.leases.of_worker("w")]

    def close(self):
        self.flush()
        self.app.close()
        self.runner._services.redis.close()


@pytest.fixture
def child(site):
    return site.closing(Child(site))


def test_job_is_claimed_prepared_committed_published_and_released(site, child):
    token, pieces = child.start(job := site.fleet.call("echo", "ab"))
    assert (job.state, pieces, child.held(), child.claim(job)) == ("running", ["a", "b"], [job.id], None)
    child.answer(token, "AB")
    child.end()
    assert (job.result(0).value, child.published(job)["result"]["value"]) == ("AB", "AB")
    assert (child.held(), site.redis.ttl(keys.record(job.id)) > 0) == ([], True)


def test_bad_audio_fails_its_job_before_its_unit_is_asked_for(site, child):
    job = site.fleet.transcribe(b"no sound at all")
    child.runner.send(messages.Start("asr", child.claim(job, "asr")))
    assert messages.Opened not in map(type, child.hear(messages.Ended))
    with pytest.raises(JobFailed, match="bad_audio"):
        job.result(0)
    assert (child.published(job)["status"], child.held()) == ("FAILURE", [])


def test_part_that_is_preempted_keeps_its_outputs_and_loses_no_try(site, child):
    token, _ = child.start(job := site.fleet.call("echo", "abc"))
    child.answer(token, "AB")
    child.end(messages.Preempt(token))
    assert (job.state, site.fleet.status().queues["echo"], child.held()) == ("queued", 1, [])
    token, pieces = child.start(job)
    child.answer(token, "C")
    assert (pieces, job.result(30).value, job.info().tries) == (["c"], "ABC", 1)


def test_checkpoint_learns_of_a_cancel_and_the_cancel_is_published(site, child):
    token, _ = child.start(job := site.fleet.call("echo", "ab"))
    job.cancel()
    child.answer(token, "A")
    child.end()
    assert (job.state, child.published(job)["status"], child.held()) == ("cancelled", "REVOKED", [])


def test_outcome_of_a_lease_that_another_worker_took_is_dropped(site, child):
    late, _ = child.start(job := site.fleet.call("echo", "a"))
    site.redis.zadd(keys.LEASES, {f"{job.id}/0": 1})
    recovery.reap(site.redis)
    in_time, _ = child.start(job)
    child.answer(late, ["late"])
    child.end()
    child.answer(in_time, ["in time"])
    assert (job.result(30).value, job.info().tries) == ("in time", 2)


def test_transient_fault_queues_the_job_again_after_a_wait(site, child):
    token, _ = child.start(job := site.fleet.call("echo", "a"))
    child.end(messages.Stop(token, Fault.of(ConnectionError())))
    assert (job.state, job.info().activity) == ("queued", "waiting to try again after ConnectionError")
    assert (site.redis.llen("unit.echo"), child.published(job)["status"]) == (0, "PENDING")


def test_riders_are_taken_many_to_a_call_and_in_order(site, child):
    jobs = [site.fleet.call("echo", "") for _ in range(4)]
    child.runner.send(messages.Take("echo", 3, None, ["unit.echo.high", "unit.echo"]))
    assert [each.job_id for each in child.hear(messages.Took)[-1].parts] == [job.id for job in jobs[:3]]
    until(lambda: [job.state for job in jobs] == ["succeeded"] * 3 + ["queued"])


@pytest.mark.parametrize("apart", [False, True], ids=["one Redis", "result_url"])
@pytest.mark.parametrize("is_published", [False, True], ids=["late", "early"])
def test_outcome_from_before_a_retry_is_never_celerys_result_after_it(site, monkeypatch, apart, is_published):
    url = site.url[:-1] + str(int(apart))
    if apart:
        monkeypatch.setenv("SPEECHFLEET_RESULT_URL", url)
    monkeypatch.setattr("speechfleet.worker.jobs.outcomes._PUBLISH_SECONDS", 1e9)
    child, fleet = site.closing(Child(site)), site.closing(Fleet(config=site.config))
    results = site.closing(redis.Redis.from_url(url))
    child.start(fleet.call("echo", ""))  # The outcomes after this one wait until they are flushed.
    child.end()
    token, _ = child.start(job := fleet.call("echo", "a", link_error={"task": "mine.failed"}))
    child.end(messages.Stop(token, Fault.of(ValueError("no"))))
    if is_published:
        child.flush()
    job.retry()
    child.flush()
    assert (job.state, results.get(keys.result(job.id))) == ("queued", None)
    assert site.redis.llen("celery") == is_published
    child.answer(child.start(job)[0], "A")
    child.end()
    child.flush()
    assert json.loads(results.get(keys.result(job.id)))["result"]["value"] == "A"


@pytest.mark.parametrize(("is_full", "tries"), [(True, 245), (False, 5)])
def test_load_that_meets_a_full_disk_is_tried_for_an_hour(site, child, is_full, tries):
    def load():
        raise OSError(errno.ENOSPC if is_full else errno.EIO, "no")

    with pytest.raises(LoadFailed) as caught:
        Device().manager({"echo": UnitSpec(load)}).warm("echo")
    claim = child.claim(site.fleet.call("echo"))
    for backoffs, is_retried in ((tries - 1, True), (tries, False)):
        claim.record.fields["part:0:strikes"] = str(backoffs)
        assert bool(postponement(Fault.of(caught.value), claim)) == is_retried
