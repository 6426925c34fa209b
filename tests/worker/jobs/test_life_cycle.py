"""A job's life cycle in a child, step by step: on a real Redis, with no worker process and no stage runner."""

import time

import pytest

from rig import until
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
from speechfleet.worker.jobs.riders import rank_of
from speechfleet.worker.jobs.services import ChildServices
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
