"""The queue arbiter and riders, with real Redis and workers."""

import json
import signal
from collections import Counter
from contextlib import ExitStack

import psutil
import pytest

from rig import media, until, words
from rig.site import Site, captured_events
from speechfleet.contract import JobFailed


@pytest.fixture
def make(tmp_path):
    def make(max_wait=30, coload="false"):
        tables = f"[residency]\ncoload = {coload}\n[arbiter]\nmax_wait_seconds = {max_wait}\n"
        for name in "abc":
            tables += f'[units.{name}]\nkind = "function"\nloader = "rig.loaders:load"\n'
            tables += f'options = {{ log = "events", name = "{name}" }}\n'
        return stack.enter_context(Site(tmp_path, tables=tables))

    with ExitStack() as stack:
        yield make


def loads(site):
    return [line.split()[1] for line in site.lines("events") if line.startswith("load")]


def noting(site, unit, line, priority="normal", **more):
    """Send a job that appends `line` to the file `ran`."""
    return site.fleet.call(unit, {"note": "ran", "line": line, **more}, priority=priority)


def block(site, unit="a"):
    """Occupy the worker until the file `go` exists. A last sleep lets its next poll of demand see every job."""
    job = site.fleet.call(unit, {"note": "blocked", "until": "go", "sleep": 0.05})
    until(lambda: site.lines("blocked"))
    return job


def finish(site, jobs):
    (site.folder / "go").touch()
    for job in jobs:
        job.result(60)


def bare(app, payload, queue="unit.a", **options):
    return app.send_task("speechfleet.call", kwargs={"payload": payload}, queue=queue, **options)


def test_interleaved_jobs_load_each_unit_once_and_keep_their_order(make):
    site = make()
    jobs = [noting(site, "abc"[number % 3], number) for number in range(60)]
    site.worker()
    finish(site, jobs)
    assert loads(site) == ["a", "b", "c"]
    assert site.lines("ran") == [str(number) for first in range(3) for number in range(first, 60, 3)]


def test_two_workers_settle_on_a_unit_each(make):
    site = make()
    site.worker("w1")
    site.worker("w2")
    for unit in "abbaaabbabababbbaaab":
        site.fleet.call(unit).result(30)
    assert loads(site) == ["a", "b"]


@pytest.mark.parametrize("options", [None, {}, {"priority": 7}])
def test_cold_job_passes_a_warm_backlog_once_it_is_overdue(make, options):
    site = make(max_wait=0.5)
    site.worker()
    backlog = [site.fleet.call("a", {"sleep": 0.1}) for _ in range(200)]
    backlog[0].result(30)
    cold = site.fleet.call("b") if options is None else bare(site.producer(), 1, "unit.b", **options)
    until(lambda: site.redis.exists(f"celery-task-meta-{cold.id}"))
    assert backlog[-1].state == "queued"
    if options is None:
        assert cold.info().timings.queue >= 0.5


def test_priorities_share_the_worker_and_high_forces_a_swap(make):
    site = make()
    site.worker()
    block(site)
    jobs = [noting(site, "a", name, name) for name in ("low", "normal", "high") for _ in range(40)]
    finish(site, jobs)
    assert Counter(site.lines("ran")[:50]) == {"high": 35, "normal": 10, "low": 5}
    for name in ("go", "blocked", "ran"):
        (site.folder / name).unlink()
    block(site)
    finish(
        site,
        [
            noting(site, "b", "cold low", "low"),
            noting(site, "a", "warm"),
            noting(site, "c", "urgent", "high"),
        ],
    )
    assert site.lines("ran") == ["urgent", "warm", "cold low"]


@pytest.mark.parametrize("trouble", ["busy", "frozen", "dead"])
@pytest.mark.slow
def test_warm_peer_that_does_not_come_strands_nothing(make, trouble):
    site = make()
    first = site.worker("w1")
    site.fleet.call("a").result(30)
    block(site)
    site.worker("w2")
    if trouble == "frozen":
        first.send_signal(signal.SIGSTOP)
    elif trouble == "dead":
        site.kill(first)
    job = site.fleet.call("a")
    job.result(30)
    assert job.info().worker == "w2"


def test_backlog_recruits_a_worker_and_nobody_hoards(make):
    site = make()
    site.worker("w1")
    fast = [site.fleet.call("a") for _ in range(50)]
    slow = [noting(site, "a", number, until="go") for number in range(3)]
    until(lambda: site.lines("ran"))
    assert [job.state for job in slow] == ["running", "queued", "queued"]
    assert fast[-1].state == "succeeded"
    until(lambda: site.redis.exists(f"celery-task-meta-{fast[-1].id}"))
    site.worker("w2")
    until(lambda: site.lines("ran") == ["0", "1"])
    finish(site, slow)


def test_riders_have_their_own_results_failures_callbacks_and_events(make):
    site = make()
    site.worker()
    app = site.producer()
    with captured_events(app) as events:
        block(site)
        links = {"link": app.signature("mine.done"), "link_error": app.signature("mine.failed")}
        sent = [bare(app, payload, **links) for payload in (1, {"raise": "x"}, "é")]
        cancelled = noting(site, "a", "cancelled")
        cancelled.cancel()
        (site.folder / "go").touch()
        until(
            lambda: any((each.get("uuid"), each["type"]) == (cancelled.id, "task-revoked") for each in events)
        )
    metas = [app.backend.get_task_meta(each.id) for each in sent]
    assert [meta["status"] for meta in metas] == ["SUCCESS", "FAILURE", "SUCCESS"]
    assert [metas[0]["result"]["value"], metas[1]["result"].args[0], metas[2]["result"]["value"]] == [
        1,
        "unit_failed",
        "é",
    ]
    names = [json.loads(message)["headers"]["task"] for message in site.redis.lrange("celery", 0, -1)]
    assert names == ["mine.done", "mine.failed", "mine.done"]
    assert site.lines("ran") == []
    (child,) = {each["pid"] for each in events if each.get("uuid") == sent[0].id}
    assert "worker" in psutil.Process(child).parent().cmdline()
    for job, ending in zip(sent, ("succeeded", "failed", "succeeded"), strict=True):
        own = [(each["type"], each["pid"]) for each in events if each.get("uuid") == job.id]
        assert own == [(f"task-{kind}", child) for kind in ("received", "started", ending)]


def test_odd_messages_among_riders_get_what_celery_would_give_them(make):
    site = make(coload="true")
    site.worker()
    app = site.producer()
    block(site)
    expired, delayed = bare(app, {"note": "ran"}, expires=0.001), bare(app, 1, countdown=0.1)
    fine = [
        bare(app, 2, compression="zlib"),
        bare(app, "x" * 300_000),
        app.send_task("speechfleet.call", kwargs={"unit": "b"}, queue="unit.a"),
    ]
    garbled = json.loads(site.redis.lindex("unit.a", 0)) | {"body": "e30="}  # "{}" in base64
    site.redis.lpush("unit.a", json.dumps(garbled).replace(fine[-1].id, "garbled"))
    site.redis.lmove("unit.a", "unit.a.high", "LEFT", "LEFT")
    finish(site, [site.fleet.call("a")])
    for job, state in [(expired, "REVOKED"), *((each, "SUCCESS") for each in (delayed, *fine))]:
        until(lambda job=job, state=state: app.backend.get_task_meta(job.id)["status"] == state)
    assert site.fleet.job("garbled").info().error.code == "invalid_request"
    assert site.lines("ran") == []
    assert loads(site) == ["a", "b"]


def test_rider_that_kills_the_child_costs_its_neighbours_nothing(make):
    site = make()
    jobs = [noting(site, "a", number, **({"die": 1} if number == 2 else {})) for number in range(5)]
    site.worker()
    with pytest.raises(JobFailed, match="crashed"):
        jobs.pop(2).result(60)
    finish(site, jobs)
    assert Counter(site.lines("ran")) == {"0": 1, "1": 1, "2": 3, "3": 1, "4": 1}
    until(lambda: all(site.redis.exists(f"celery-task-meta-{job.id}") for job in jobs))


def test_slow_call_in_a_flood_holds_up_no_job_that_was_claimed_with_it(make):
    site = make()
    before = [noting(site, "a", number) for number in range(300)]
    slow = noting(site, "a", "slow", until="go")
    after = [noting(site, "a", number) for number in range(300, 340)]
    site.worker()
    until(lambda: "slow" in site.lines("ran"))
    until(
        lambda: {job.state for job in before} == {"succeeded"} and {job.state for job in after} == {"queued"}
    )
    finish(site, [slow, *after])
    assert site.lines("ran") == [*map(str, range(300)), "slow", *map(str, range(300, 340))]


def test_call_that_kills_the_child_in_a_flood_fails_alone(make):
    site = make()
    jobs = [noting(site, "a", number, **({"die": 1} if number == 300 else {})) for number in range(340)]
    site.worker()
    with pytest.raises(JobFailed, match="crashed"):
        jobs.pop(300).result(60)
    finish(site, jobs)
    calls = Counter(site.lines("ran"))
    assert calls.pop("300") == 3
    assert len(calls) == 339
    assert max(calls.values()) <= 2


def test_terminating_ends_the_rider_that_is_named_and_no_other(make):
    site = make()
    fetched = site.fleet.call("a")
    rider = noting(site, "a", "rider", until="go")
    site.worker()
    until(lambda: site.lines("ran"))
    for job, state in ((fetched, "running"), (rider, "cancelled")):
        assert site.fleet._transport.app.control.revoke(
            job.id, terminate=True, reply=True, limit=1, timeout=10
        )
        assert rider.state == state
    assert site.fleet.call("a", 1).result(30).value == 1
    assert fetched.state == "succeeded"
    assert site.lines("ran") == ["rider"]


def test_job_that_is_cancelled_during_its_load_never_runs(make):
    site = make()
    site.worker(env={"SPEECHFLEET_UNITS__A__OPTIONS__UNTIL": "go"})
    job = noting(site, "a", "ran")
    until(lambda: loads(site))
    job.cancel()
    finish(site, [site.fleet.call("a")])
    assert site.lines("ran") == []


def test_unit_that_cannot_load_fails_all_its_jobs_after_one_attempt(make):
    site = make(max_wait=1)
    site.worker(env={"SPEECHFLEET_UNITS__B__OPTIONS__FAILS": "bad weights"})
    backlog = [site.fleet.call("a", {"sleep": 0.05}) for _ in range(400)]
    backlog[0].result(30)
    doomed = [site.fleet.call("b") for _ in range(5)]
    until(lambda: doomed[-1].state == "failed")
    assert loads(site).count("b") == 1


def test_payload_with_the_keys_of_celerys_json_stays_as_it_is(make):
    site = make()
    payloads = [{"__type__": kind, "__value__": "1"} for kind in ("decimal", "nothing")]
    jobs = [site.fleet.call("a", each, link={"task": "mine", "args": [each]}) for each in payloads]
    site.worker()
    assert [job.result(30).value for job in jobs] == payloads


def test_worker_that_shuts_down_takes_no_more_riders(make):
    site = make()
    worker = site.worker()
    blocker = block(site)
    waiting = site.fleet.call("a")
    worker.terminate()
    until(lambda: any(site.redis.hget(key, "closing") for key in site.redis.keys("speechfleet:worker:*")))
    finish(site, [blocker])
    assert worker.wait(30) == 0
    assert waiting.state == "queued"


def test_timings_say_where_the_time_went(make):
    site = make()
    site.worker()
    jobs = [site.fleet.call("a", {"sleep": 0.3}), site.fleet.call("a")]
    finish(site, jobs)
    first, second = (job.info() for job in jobs)
    assert first.timings.load > 0
    assert first.timings.decode >= 0.3
    assert second.timings.load == 0
    # A timing is rounded to microseconds, and the rider is taken at the very moment that the first job ends.
    assert second.timings.queue + 1e-5 >= first.ended - second.created > 0
    assert sum(seconds for _, seconds in first.timings) <= first.ended - first.created + 0.001
    shown = site.run("jobs", "show", first.id).stdout
    assert all(f"{stage} {seconds:.3f} s" in shown for stage, seconds in first.timings)


def test_clips_share_batches(site, sample):
    clips = [site.fleet.transcribe(sample, language="en") for _ in range(3)]
    broken = site.fleet.transcribe(b"not audio")
    site.worker()
    assert [words(job.result(120).text) for job in clips] == [words(media.TEXT)] * 3
    assert len({job.info().timings.decode for job in clips}) < 3
    assert broken.info().error.code == "bad_audio"


@pytest.mark.slow
def test_run_goes_on_through_sweeps_and_ends_for_a_job_whose_eta_has_come(make):
    site = make()
    backlog = [site.fleet.call("a", {"sleep": 0.1}) for _ in range(1000)]
    site.worker()
    backlog[0].result(30)

    def brought_by_celery():
        (active,) = site.fleet._transport.app.control.inspect(timeout=30, limit=1).active().values()
        return [each["id"] for each in active]

    site.start("beat", log="beat", env={"SPEECHFLEET_RESIDENCY__SWEEP_SECONDS": "0.5"})
    until(lambda: site.fleet.status().beat)
    backlog[max(120, len(site.fleet.jobs(state="succeeded", limit=1000)) + 30)].result(120)
    assert brought_by_celery() == [backlog[0].id]
    delayed = bare(site.producer(), 1, "unit.a.high", countdown=1)
    until(lambda: site.redis.exists(f"celery-task-meta-{delayed.id}"))
    assert backlog[-1].state == "queued"
