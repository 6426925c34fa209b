"""A run on a real worker, with its parts on the device process's threads and again in job processes."""

import os
import random
import signal
import sys
from collections import Counter
from contextlib import ExitStack

import psutil
import pytest

from rig import until
from rig.site import UNITS, Site
from speechfleet.contract import JobFailed
from speechfleet.store import keys

both_ways = pytest.mark.parametrize("processes", [0, 2], ids=["threads", "processes"])
FULL_BATCH = "+---"


class Shouting:
    """A site whose worker has the unit `shout`."""

    def __init__(self, site):
        self.site, self.fleet = site, site.fleet
        self.worker = site.spawn(sys.executable, "-m", "rig.shouter", "w1", log="w1")
        until(lambda: site.status_of("w1"), 60)

    def send(self, *payloads, **options):
        return [self.fleet.call("shout", payload, **options) for payload in payloads]

    def send_in_order(self, first, *others):
        """Send jobs so that the first has the run's first batch, and the others are queued when that batch ends.

        The first payload gets `FULL_BATCH` in front, which blocks that batch until all are sent.
        """
        jobs = self.send(FULL_BATCH + first)
        until(lambda: self.site.lines("batches"))
        jobs += self.send(*others)
        (self.site.folder / "sent").touch()
        return jobs

    def behind_a_batch(self, *payloads):
        """Send jobs while a batch is blocked, so that all are in the queue when the run next claims riders."""
        (first,) = self.send("=")
        until(lambda: self.site.lines("waiting"))
        jobs = self.send(*payloads)
        self.go()
        first.result(30)
        self.reset()
        return jobs

    def warm_up(self, processes):
        """Wait until every job process takes jobs, and return their pids."""
        seen = set()

        def has_seen_all():
            seen.update(int(job.result(30).value) for job in self.behind_a_batch(*"$" * 12))
            return len(seen - {self.device_process.pid}) >= processes

        until(has_seen_all, 60)
        self.send("a")[0].result(30)
        self.reset("batches")
        return seen - {self.device_process.pid}

    @property
    def device_process(self):
        return psutil.Process(self.worker.pid).children()[0]

    def go(self):
        (self.site.folder / "go").touch()

    def reset(self, *more):
        for name in ("go", "waiting", *more):
            (self.site.folder / name).unlink(missing_ok=True)

    def is_at_rest(self):
        stages = self.site.status_of("w1").stages.model_dump(exclude={"reason"})
        leases = self.site.redis.exists(keys.LEASES) or self.site.redis.keys(keys.worker_leases("*"))
        return not (leases or any(stages.values()))


@pytest.fixture
def make(tmp_path):
    def make(processes, tables="", **options):
        unit = '[units.shout]\nkind = "function"\nloader = "rig.shouter:Shouter"\n'
        unit += "".join(f"options.{name} = {value}\n" for name, value in options.items())
        site = stack.enter_context(Site(tmp_path, f"job_processes = {processes}", f"{UNITS}{unit}{tables}"))
        shouting = Shouting(site)
        shouting.pids = shouting.warm_up(processes)
        return shouting

    with ExitStack() as stack:
        yield make


def outcome(job):
    try:
        return job.result(60).value
    except JobFailed as error:
        return error.message.partition(":")[0] if error.code == "unit_failed" else error.code


@pytest.mark.parametrize(("processes", "overlaps"), [(0, "false"), (2, "false"), (2, "true")])
def test_every_job_ends_once_with_its_own_outcome(make, processes, overlaps):
    shouting = make(processes, "[arbiter]\ndecode_burst = 1", fits=3, pads="true", overlaps=overlaps)
    rng = random.Random(1)
    payloads = ["".join(rng.choices("aaaaaaaabbbbb223__/!?x", k=rng.randrange(9))) for _ in range(200)]
    jobs = [
        job
        for each in payloads
        for job in shouting.send(each, priority=rng.choice(["high", "normal", "low"]))
    ]
    marks = {"!": "KeyError", "?": "ValueError", "x": "IndexError"}
    for payload, job in zip(payloads, jobs, strict=True):
        assert outcome(job) in ([marks[mark] for mark in marks if mark in payload] or [payload.upper()])
    until(shouting.is_at_rest)
    assert {job.info().tries for job in jobs} == {1}
    assert all(shouting.site.redis.exists(keys.result(job.id)) for job in jobs)


@both_ways
def test_jobs_are_prepared_and_finalized_during_a_batch_but_only_one_batch_ahead(make, processes):
    shouting = make(processes, pause=0.15)
    jobs = shouting.send_in_order("abc/", "/===", *["d"] * 20)
    until(lambda: jobs[0].state == "succeeded" and shouting.site.lines("waiting"))
    until(lambda: shouting.site.status_of("w1").stages.decoding)
    assert Counter(job.state for job in jobs[2:])["queued"] >= 10
    shouting.go()
    assert list(map(outcome, jobs)) == [f"{FULL_BATCH}ABC/", "/===", *"D" * 20]


@both_ways
def test_job_that_is_stuck_in_the_processor_holds_up_no_other(make, processes):
    shouting = make(processes)
    stuck = shouting.send("a<", "b>")
    until(lambda: len(shouting.site.lines("waiting")) == 2)
    assert list(map(outcome, shouting.send("c", "d"))) == ["C", "D"]
    shouting.go()
    assert list(map(outcome, stuck)) == ["A<", "B>"]


@both_ways
def test_cancelled_job_gets_no_batch_after_its_present_one(make, processes):
    shouting = make(processes, pause=1.1)
    (job,) = shouting.send("abc=defghijk")
    until(lambda: shouting.site.lines("waiting"))
    job.cancel()
    shouting.go()
    until(shouting.is_at_rest)
    assert shouting.site.lines("batches") == ["abc="]


@both_ways
def test_preempted_jobs_keep_their_work_their_order_and_their_tries(make, processes):
    shouting = make(processes, pause=0.15)
    jobs = shouting.send_in_order("abc=de", "fg", "hi")
    until(lambda: shouting.site.lines("waiting") and jobs[1].state == "running")
    urgent = shouting.fleet.call(
        "echo", {"note": "batches", "line": "urgent", "until": "stay"}, priority="high"
    )
    shouting.go()
    until(lambda: urgent.state == "running")
    queued = shouting.site.redis.lrange("unit.shout", 0, -1)[::-1]
    assert all(job.id in message for job, message in zip(jobs, queued, strict=True))
    (shouting.site.folder / "stay").touch()
    assert list(map(outcome, jobs)) == [f"{FULL_BATCH}ABC=DE", "FG", "HI"]
    assert [job.info().tries for job in jobs] == [1, 1, 1]
    _, first, second, *rest = shouting.site.lines("batches")
    assert (first, second, sorted("".join(rest))) == ("abc=", "urgent", list("defghi"))


@both_ways
def test_closing_worker_finishes_what_it_began_and_puts_back_the_rest(make, processes):
    shouting = make(processes, pause=0.15)
    begun, fresh = shouting.send_in_order("abc=de", "y")
    until(lambda: shouting.site.lines("waiting") and fresh.state == "running")
    os.killpg(shouting.worker.pid, signal.SIGTERM)
    redis = shouting.site.redis
    until(lambda: any(redis.hget(key, "closing") for key in redis.keys("speechfleet:worker:*")))
    shouting.go()
    assert (shouting.worker.wait(30), outcome(begun), fresh.state) == (0, f"{FULL_BATCH}ABC=DE", "queued")
    assert (redis.exists(keys.result(begun.id)), redis.exists(keys.LEASES)) == (1, 0)
    until(lambda: not any(map(is_alive, shouting.pids)))


@both_ways
def test_piece_that_never_fits_fails_only_its_own_job(make, processes):
    shouting = make(processes, 'when_full = "fail"')
    jobs = shouting.behind_a_batch("a", "#", "b")
    assert list(map(outcome, jobs)) == ["A", "out_of_memory", "B"]


def test_full_batch_starts_before_the_last_one_is_finished_and_a_short_one_after(make):
    shouting = make(0, "[arbiter]\ndecode_burst = 0", overlaps="true")
    assert outcome(*shouting.send("aaaabbbbcc")) == "AAAABBBBCC"
    assert shouting.site.lines("batches") == ["start:aaaa", "start:bbbb", "aaaa", "bbbb", "start:cc", "cc"]


def test_failures_while_batches_overlap_cost_only_their_own_jobs(make):
    shouting = make(0, 'when_full = "fail"', overlaps="true")
    payloads = ["aaaaaaaa", "3b3", "#", "cccccccccccc", "?", "dddddddd"]
    expected = ["AAAAAAAA", "3B3", "out_of_memory", "CCCCCCCCCCCC", "ValueError", "DDDDDDDD"]
    assert list(map(outcome, shouting.behind_a_batch(*payloads))) == expected
    until(shouting.is_at_rest)


def is_alive(pid):
    return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


def test_job_process_that_dies_costs_only_its_own_parts_a_try(make):
    shouting = make(2, batch_size=16)
    device_process, jobs = shouting.device_process.pid, []
    for _ in range(4):
        jobs.extend(shouting.send("$<"))
        until(lambda: len(shouting.site.lines("waiting")) == len(jobs))
    victim, survivor = shouting.pids
    os.kill(victim, signal.SIGKILL)
    until(lambda: not psutil.pid_exists(victim))
    shouting.go()
    ends = [(int(outcome(job)[:-1]), job.info().tries) for job in jobs]
    assert sorted(tries for _, tries in ends) == [1, 1, 2, 2]
    assert ({pid for pid, tries in ends if tries == 1}, shouting.device_process.pid) == (
        {survivor},
        device_process,
    )
    shouting.reset()
    assert victim not in shouting.warm_up(2)


def test_job_that_kills_each_process_that_runs_it_fails_as_crashed(make):
    shouting = make(2)
    assert list(map(outcome, shouting.behind_a_batch("a", "*", "b"))) == ["A", "crashed", "B"]


def test_job_processes_have_no_torch_and_end_with_the_last_unit(make):
    shouting = make(2)
    assert not [
        each.path
        for pid in shouting.pids
        for each in psutil.Process(pid).memory_maps()
        if "torch" in each.path
    ]
    shouting.fleet.evict()
    until(lambda: not any(map(is_alive, shouting.pids)))


def test_nothing_outlives_a_killed_device_process(make):
    shouting = make(2)
    shared = {
        each.path for each in shouting.device_process.memory_maps() if "speechfleet-pieces" in each.path
    }
    shouting.device_process.kill()
    until(lambda: not any(map(is_alive, shouting.pids)))
    assert shared == {"/memfd:speechfleet-pieces"}
    assert outcome(*shouting.send("a")) == "A"
