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
from speechfleet.worker.jobs.errors import PartError
from speechfleet.worker.jobs.retry_policy import postponement
from speechfleet.worker.jobs.runner import JobRunner
from speechfleet.worker.residency import LoadFailed, UnitSpec


class FakeDeviceProcess:
    """Drives a real runner with the messages that the device process would send."""

    def __init__(self, site):
        self.site, settings = site, load_settings(site.config)
        self.app = FleetApp(lambda: settings)
        self.leases = Leases(site.redis)
        self._inbox = queue.SimpleQueue()
        worker = Identity(
            id="w", name="w", hostname="w", device="cpu", units=[], policy=settings.residency, min_warm={}
        )
        self.runner = JobRunner(
            self.app, worker, os.getpid(), 2, lambda *sent: list(map(self._inbox.put, sent))
        )
        self.runner.handle(messages.UnitLoaded("echo", ShouterProcessor, "shouter", 0))

    def claim(self, job, unit="echo"):
        """Claim a job as if Celery had delivered its message."""
        self.site.redis.rpop(keys.queue_name(unit))
        return self.leases.claim(Lease.new("w", os.getpid(), None, job.id))

    def start(self, job):
        """Start a job's part. Returns the part's token, and the inputs of the pieces that it submits."""
        claim = self.claim(job)
        self.runner.handle(messages.StartPart("echo", claim))
        received = self.receive_until(messages.Prepared)
        return claim.lease.token, [
            each.piece.input for each in received if isinstance(each, messages.Submitted)
        ]

    def receive_until(self, last_type):
        received = [self._inbox.get(timeout=30)]
        while not isinstance(received[-1], last_type):
            received.append(self._inbox.get(timeout=30))
        return received

    def answer(self, token, answers, first=0):
        self.runner.handle(messages.Answered(token, list(enumerate(answers, first)), 0, 0, 0))

    def end(self, *last_messages):
        """Wait for the part's end, and put it back if it asks for that."""
        self.runner.handle(*last_messages)
        if put_back := self.receive_until(messages.Ended)[-1].put_back:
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
def device(site):
    return site.closing(FakeDeviceProcess(site))


def test_job_is_claimed_prepared_committed_published_and_released(site, device):
    token, pieces = device.start(job := site.fleet.call("echo", "ab"))
    assert (job.state, pieces, device.held(), device.claim(job)) == ("running", ["a", "b"], [job.id], None)
    device.answer(token, "AB")
    device.end()
    assert (job.result(0).value, device.published(job)["result"]["value"]) == ("AB", "AB")
    assert (device.held(), site.redis.ttl(keys.record(job.id)) > 0) == ([], True)


def test_bad_audio_fails_its_job_before_its_unit_is_asked_for(site, device):
    job = site.fleet.transcribe(b"no audio at all")
    device.runner.handle(messages.StartPart("asr", device.claim(job, "asr")))
    assert messages.NeedsUnit not in map(type, device.receive_until(messages.Ended))
    with pytest.raises(JobFailed, match="bad_audio"):
        job.result(0)
    assert (device.published(job)["status"], device.held()) == ("FAILURE", [])


def test_part_that_is_preempted_keeps_its_outputs_and_loses_no_try(site, device):
    token, _ = device.start(job := site.fleet.call("echo", "abc"))
    device.answer(token, "AB")
    device.end(messages.Preempt(token))
    assert (job.state, site.fleet.status().queues["echo"], device.held()) == ("queued", 1, [])
    token, pieces = device.start(job)
    device.answer(token, "C")
    assert (pieces, job.result(30).value, job.info().tries) == (["c"], "ABC", 1)


def test_checkpoint_learns_of_a_cancel_and_the_cancel_is_published(site, device):
    token, _ = device.start(job := site.fleet.call("echo", "ab"))
    job.cancel()
    device.answer(token, "A")
    device.end()
    assert (job.state, device.published(job)["status"], device.held()) == ("cancelled", "REVOKED", [])


def test_outcome_of_a_lease_that_another_worker_took_is_dropped(site, device):
    late, _ = device.start(job := site.fleet.call("echo", "a"))
    site.redis.zadd(keys.LEASES, {f"{job.id}/0": 1})
    recovery.reap(site.redis)
    in_time, _ = device.start(job)
    device.answer(late, ["late"])
    device.end()
    device.answer(in_time, ["in time"])
    assert (job.result(30).value, job.info().tries) == ("in time", 2)


def test_transient_fault_queues_the_job_again_after_a_wait(site, device):
    token, _ = device.start(job := site.fleet.call("echo", "a"))
    device.end(messages.Stop(token, PartError.of(ConnectionError())))
    assert (job.state, job.info().activity) == ("queued", "waiting to try again after ConnectionError")
    assert (site.redis.llen("unit.echo"), device.published(job)["status"]) == (0, "PENDING")


def test_riders_are_taken_many_to_a_call_and_in_order(site, device):
    jobs = [site.fleet.call("echo", "") for _ in range(4)]
    device.runner.handle(messages.ClaimParts("echo", 3, None, ["unit.echo.high", "unit.echo"]))
    assert [each.job_id for each in device.receive_until(messages.PartsClaimed)[-1].parts] == [
        job.id for job in jobs[:3]
    ]
    until(lambda: [job.state for job in jobs] == ["succeeded"] * 3 + ["queued"])


@pytest.mark.parametrize("apart", [False, True], ids=["one Redis", "result_url"])
@pytest.mark.parametrize("is_published", [False, True], ids=["late", "early"])
def test_outcome_from_before_a_retry_is_never_celerys_result_after_it(site, monkeypatch, apart, is_published):
    url = site.url[:-1] + str(int(apart))
    if apart:
        monkeypatch.setenv("SPEECHFLEET_RESULT_URL", url)
    monkeypatch.setattr("speechfleet.worker.jobs.outcomes._PUBLISH_SECONDS", 1e9)
    device, fleet = site.closing(FakeDeviceProcess(site)), site.closing(Fleet(config=site.config))
    results = site.closing(redis.Redis.from_url(url))
    device.start(fleet.call("echo", ""))  # The outcomes after this one wait until they are flushed.
    device.end()
    token, _ = device.start(job := fleet.call("echo", "a", link_error={"task": "mine.failed"}))
    device.end(messages.Stop(token, PartError.of(ValueError("no"))))
    until(lambda: job.state == "failed")  # A commit that closely follows another waits to be coalesced.
    if is_published:
        device.flush()
    job.retry()
    device.flush()
    assert (job.state, results.get(keys.result(job.id))) == ("queued", None)
    assert site.redis.llen("celery") == is_published
    device.answer(device.start(job)[0], "A")
    device.end()
    device.flush()
    assert json.loads(results.get(keys.result(job.id)))["result"]["value"] == "A"


def test_retry_that_is_published_with_the_failure_before_it_sends_its_callback(site, monkeypatch):
    monkeypatch.setattr("speechfleet.worker.jobs.outcomes._PUBLISH_SECONDS", 1e9)
    device = site.closing(FakeDeviceProcess(site))
    device.start(site.fleet.call("echo", ""))  # The outcomes after this one wait until they are flushed.
    device.end()
    job = site.fleet.call("echo", "a", link={"task": "mine.done"}, link_error={"task": "mine.failed"})
    token, _ = device.start(job)
    device.end(messages.Stop(token, PartError.of(ValueError("no"))))
    until(lambda: job.state == "failed")
    job.retry()
    token, _ = device.start(job)
    device.answer(token, "A")
    device.end()
    device.flush()
    sent = [json.loads(message)["headers"]["task"] for message in site.redis.lrange("celery", 0, -1)]
    assert sent == ["mine.done"]


@pytest.mark.parametrize(("is_full", "tries"), [(True, 245), (False, 5)])
def test_load_that_meets_a_full_disk_is_tried_for_an_hour(site, device, is_full, tries):
    def load():
        raise OSError(errno.ENOSPC if is_full else errno.EIO, "no")

    with pytest.raises(LoadFailed) as caught:
        Device().manager({"echo": UnitSpec(load)}).warm("echo")
    claim = device.claim(site.fleet.call("echo"))
    for backoffs, is_retried in ((tries - 1, True), (tries, False)):
        claim.record.fields["part:0:strikes"] = str(backoffs)
        assert bool(postponement(PartError.of(caught.value), claim)) == is_retried
