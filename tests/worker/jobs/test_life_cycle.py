"""A job's life cycle in a child, step by step: on a real Redis, with no worker process and no stage runner."""

import errno
import json
import math
import threading
import time

import pytest
import redis

from rig import until
from rig.fake_device import Device
from speechfleet.client import Fleet
from speechfleet.contract import JobCancelled, JobFailed
from speechfleet.contract.config import load_settings
from speechfleet.contract.requests import TranscribeRequest
from speechfleet.contract.results import CallResult, Segment
from speechfleet.scheduler.app import FleetApp
from speechfleet.scheduler.batching import BatchSize
from speechfleet.store import keys
from speechfleet.store.fleet.presence import Identity, Presence
from speechfleet.store.jobs import recovery
from speechfleet.worker.jobs.active import ActiveJobs
from speechfleet.worker.jobs.retry_policy import retry_for
from speechfleet.worker.jobs.riders import rank_of
from speechfleet.worker.jobs.services import ChildServices
from speechfleet.worker.residency import LoadFailed, UnitSpec
from speechfleet.worker.units.base import Output, Unit


class Words(Unit):
    """The steps here are driven by hand."""

    prepare = decode = finalize = None


class Child:
    def __init__(self, site):
        self.site, settings = site, load_settings(site.config)
        self.app = FleetApp(lambda: settings)
        worker = Identity(
            id="w",
            name="w",
            hostname="w",
            device="cpu",
            units=["asr", "echo"],
            policy=settings.residency,
            min_warm={},
        )
        Presence(site.redis).publish(worker)
        self.services = ChildServices(self.app, worker)

    def claim(self, job, unit="echo"):
        """As if Celery had brought the job's message."""
        self.site.redis.rpop(keys.queue_name(unit))
        return self.services.leases.claim(self.services.new_lease(job.id))

    def start(self, job, unit="echo"):
        """Gives the run, and the job's work in it."""
        active = ActiveJobs(self.services, unit, BatchSize())
        if work := active.add(claim := self.claim(job, unit)):
            self.services.selector.begin(unit, rank_of(claim), [unit], 0)
            active.begin(Words(), 0)
        return active, work

    def published(self, job):
        self.services.outcomes.flush()
        return self.site.producer().backend.get_task_meta(job.id)

    def leases(self):
        return [each.job_id for each in self.services.leases.of_worker("w")]

    def close(self):
        self.services.outcomes.flush()
        self.app.close()
        self.services.redis.close()


@pytest.fixture
def child(site):
    return site.closing(Child(site))


def said(*texts):
    return [Output(text, 0.25, [Segment(start=0, end=1, text=text)]) for text in texts]


def test_job_is_claimed_opened_committed_published_and_released(site, child):
    job = site.fleet.call("echo", {"a": 1})
    active, work = child.start(job)
    assert (job.state, work.request.payload, child.leases(), child.claim(job)) == (
        "running",
        {"a": 1},
        [job.id],
        None,
    )
    active.end(work, CallResult(value=7))
    assert (job.result(0).value, child.published(job)["result"]["value"]) == (7, 7)
    assert (child.leases(), active.tokens(), site.redis.ttl(keys.record(job.id)) > 0) == ([], set(), True)


def test_bad_audio_fails_its_job_as_it_is_opened(site, child):
    job = site.fleet.transcribe(b"no sound at all")
    assert child.start(job, "asr")[1] is None
    with pytest.raises(JobFailed, match="bad_audio"):
        job.result(0)
    assert (child.published(job)["status"], child.leases()) == ("FAILURE", [])


def test_part_that_is_put_back_keeps_its_outputs_and_loses_no_try(site, child, sample):
    job = site.fleet.transcribe(sample)
    active, work = child.start(job, "asr")
    assert (type(work.request), active.report(work, said("one", "two"), last=False)) == (
        TranscribeRequest,
        {},
    )
    active.put_back_all()
    assert (job.state, job.info().progress, site.fleet.status().queues["asr"], child.leases()) == (
        "queued",
        0.25,
        1,
        [],
    )
    active, work = child.start(job, "asr")
    assert (work.values, job.info().tries) == (["one", "two"], 1)
    active.end(work, ValueError("no"))


def test_report_learns_of_a_cancel_and_the_cancel_is_published(site, child, sample):
    job = site.fleet.transcribe(sample)
    active, work = child.start(job, "asr")
    job.cancel()
    (error,) = active.report(work, said("one"), last=False).values()
    active.end(work, error)
    assert (type(error), job.state, child.published(job)["status"]) == (JobCancelled, "cancelled", "REVOKED")


def test_outcome_of_a_lease_that_another_worker_took_is_dropped(site, child):
    job = site.fleet.call("echo")
    (first, late) = child.start(job)
    site.redis.zadd(keys.LEASES, {f"{job.id}/0": 1})
    recovery.reap(site.redis)
    second, work = child.start(job)
    first.end(late, CallResult(value="late"))
    second.end(work, CallResult(value="in time"))
    assert (job.result(0).value, job.info().tries) == ("in time", 2)


def test_transient_fault_queues_the_job_again_after_a_wait(site, child):
    job = site.fleet.call("echo")
    active, work = child.start(job)
    active.end(work, ConnectionError())
    assert (job.state, job.info().activity) == ("queued", "waiting to try again after ConnectionError")
    assert site.redis.zscore(keys.LEASES, f"{job.id}/0") == pytest.approx(time.time() + 1, abs=30)
    assert child.published(job)["status"] == "PENDING"


def test_riders_are_taken_in_order_and_go_back_in_order(site, child):
    first, *waiting = [site.fleet.call("echo", number) for number in range(3)]
    active, _ = child.start(first)
    assert [until(lambda: active.take(ahead=True))().request.payload for _ in waiting] == [1, 2]
    assert sorted(child.leases()) == sorted(job.id for job in (first, *waiting))
    active.put_back_all()
    queued = site.redis.lrange("unit.echo", 0, -1)[::-1]
    assert all(job.id in message for job, message in zip((first, *waiting), queued, strict=True))


@pytest.mark.parametrize("apart", [False, True], ids=["one Redis", "result_url"])
@pytest.mark.parametrize("is_published", [False, True], ids=["late", "early"])
def test_outcome_from_before_a_retry_is_never_celerys_result_after_it(site, monkeypatch, apart, is_published):
    url = site.url[:-1] + str(int(apart))
    if apart:
        monkeypatch.setenv("SPEECHFLEET_RESULT_URL", url)
    child, fleet = site.closing(Child(site)), site.closing(Fleet(config=site.config))
    results = site.closing(redis.Redis.from_url(url))
    job = fleet.call("echo", link_error={"task": "mine.failed"})
    active, work = child.start(job)
    child.services.outcomes._flushed_at = math.inf  # As just after another outcome, so that this one waits.
    active.end(work, ValueError("no"))
    if is_published:
        child.services.outcomes.flush()
    job.retry()
    child.services.outcomes.flush()
    assert (job.state, results.get(keys.result(job.id))) == ("queued", None)
    assert site.redis.llen("celery") == is_published
    active, work = child.start(job)
    active.end(work, CallResult(value=7))
    child.services.outcomes.flush()
    assert json.loads(results.get(keys.result(job.id)))["result"]["value"] == 7


def test_result_that_is_built_in_the_background_keeps_its_lease_and_lets_the_next_job_run(site, child):
    book, other, go = site.fleet.call("echo"), site.fleet.call("echo"), threading.Event()
    active, work = child.start(book)
    active.end(work, lambda: go.wait(30) and CallResult(value="joined"))
    active, work = child.start(other)
    active.end(work, CallResult(value=1))
    assert (child.published(other)["status"], book.state, child.leases()) == ("SUCCESS", "running", [book.id])
    go.set()
    child.services.background.wait()
    assert (book.result(0).value, child.leases()) == ("joined", [])


@pytest.mark.parametrize(("error", "state"), [(ConnectionError, "queued"), (ValueError, "failed")])
def test_fault_in_the_background_is_retried_or_fails_as_any_other(site, child, error, state):
    def build():
        raise error

    active, work = child.start(job := site.fleet.call("echo"))
    active.end(work, build)
    child.services.background.wait()
    assert (job.state, child.leases()) == (state, [])


@pytest.mark.parametrize(("is_full", "tries"), [(True, 245), (False, 5)])
def test_load_that_meets_a_full_disk_is_tried_for_an_hour(site, child, is_full, tries):
    def load():
        raise OSError(errno.ENOSPC if is_full else errno.EIO, "no")

    with pytest.raises(LoadFailed) as caught:
        Device().manager({"echo": UnitSpec(load)}).warm("echo")
    claim = child.claim(site.fleet.call("echo"))
    for backoffs, is_retried in ((tries - 1, True), (tries, False)):
        claim.record.fields["part:0:strikes"] = str(backoffs)
        assert bool(retry_for(caught.value, claim)) == is_retried
