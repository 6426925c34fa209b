"""Admission, on a real Redis."""

import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from rig import until
from rig.site import UNITS, Site
from speechfleet.client import Fleet
from speechfleet.contract import FleetBusy, JobRefused
from speechfleet.store import keys


@pytest.fixture
def make(tmp_path):
    with ExitStack() as stack:
        yield lambda limits: stack.enter_context(Site(tmp_path, tables=f"[admission]\n{limits}\n{UNITS}"))


def admission(site):
    return site.fleet.status().admission


def uploads(site):
    return [path for path in site.data.glob("storage/**/*") if path.is_file()]


def test_refusal_names_each_limit_and_status_shows_which_block(make):
    site = make("max_active = 2\nmax_backlog = 2\nmax_ready = 5\ntimeout_seconds = 0")
    first, _ = site.fleet.call("echo"), site.fleet.call("echo")
    with pytest.raises(FleetBusy, match="busy: max_active 2/2, max_backlog 2/2. Send"):
        site.fleet.transcribe(b"audio")
    with pytest.raises(FleetBusy, match="after 0.1 s: max_active 2/2"):
        site.fleet.transcribe(b"audio", admission_timeout=0.1)
    run = site.run("call", "echo", "1", "--detach")
    assert (run.returncode, "max_active 2/2" in run.stderr, uploads(site)) == (1, True, [])
    shown = json.loads(site.run("status", "--json").stdout)["admission"]
    assert (shown["blocking"], shown["counts"]["active"], shown["waiting"]) == (
        ["max_active", "max_backlog"],
        2,
        0,
    )
    assert "max_active 2/2 (blocking)" in site.run("status").stdout
    first.cancel()
    assert site.fleet.call("echo").state == "queued"


@pytest.mark.parametrize("timeout", [-1, float("nan"), "5"])
def test_bad_timeout_is_refused(site, timeout):
    with pytest.raises(JobRefused, match="admission_timeout"):
        site.fleet.call("echo", admission_timeout=timeout)


def test_disabled_admission_holds_nothing_back(make):
    site = make("enabled = false\nmax_active = 1\ntimeout_seconds = 0")
    site.fleet.call("echo")
    site.fleet.call("echo")
    assert (admission(site).counts.active, admission(site).blocking) == (2, [])


def test_racing_producers_never_overshoot_and_leak_no_slot(make):
    site = make("max_active = 3\ntimeout_seconds = 0.02")

    def produce(seed):
        rng, max_open = random.Random(seed), 0
        for _ in range(25):
            with suppress(FleetBusy):
                job = site.fleet.call("echo", admission_timeout=rng.choice([0, None, 30]))
                max_open = max(max_open, site.redis.zcard(keys.index("open")))
                job.cancel()
        return max_open

    with ThreadPoolExecutor(12) as pool:
        assert 0 < max(pool.map(produce, range(12))) <= 3
    assert (admission(site).counts.active, admission(site).waiting) == (0, 0)


def test_producers_are_let_in_by_arrival_under_the_workers_limits(site):
    site.worker(env={"SPEECHFLEET_ADMISSION__MAX_ACTIVE": "1"})
    until(lambda: admission(site).limits)
    site.fleet.call("echo", {"until": "go"})
    with Fleet(site.url) as fleet, ThreadPoolExecutor(6) as pool:
        sent = []
        for number in range(6):
            sent.append(pool.submit(fleet.call, "echo", {"note": "ran", "line": number}))
            until(lambda: admission(site).waiting == len(sent))
        (site.folder / "go").touch()
        jobs = [each.result() for each in sent]
        jobs[-1].result(30)
        waits = [job.info().timings.admission for job in jobs]
    assert site.lines("ran") == list("012345")
    assert min(waits) > 0


@pytest.mark.slow
def test_producer_that_dies_in_line_leaves_no_place_and_no_upload(make):
    site = make("max_active = 1")
    site.worker()
    site.fleet.call("echo", {"until": "go"})
    script = "from speechfleet.client import Fleet; Fleet().transcribe(b'audio')"
    producer = site.spawn(sys.executable, "-c", script, log="producer")
    until(lambda: admission(site).waiting and uploads(site))
    (url,) = site.redis.zrange(keys.UPLOADS, 0, -1)
    due = site.redis.zscore(keys.UPLOADS, url)
    until(lambda: site.redis.zscore(keys.UPLOADS, url) > due)
    site.kill(producer)
    (site.folder / "go").touch()
    assert site.fleet.call("echo", 1).result(30).value == 1
    until(lambda: not uploads(site))


def test_stage_limit_holds_new_jobs_back_and_bare_jobs_count_but_never_wait(make):
    site = make("max_decoding = 1\nmax_active = 5")
    site.worker()
    app = site.producer()
    bare = [
        app.send_task("speechfleet.call", kwargs={"payload": {"until": "go"}}, queue="unit.echo")
        for _ in range(9)
    ]
    until(lambda: admission(site).blocking == ["max_decoding"])
    assert admission(site).counts.active == 1
    stages = site.status_of("w1").stages
    assert (stages.decoding, stages.reason) == (1, "its jobs run one at a time")
    with pytest.raises(FleetBusy, match="max_decoding 1/1"):
        site.fleet.call("echo", admission_timeout=0)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(site.fleet.call, "echo", 1)
        until(lambda: admission(site).waiting)
        (site.folder / "go").touch()
    assert waiting.result().result(30).value == 1
    assert {site.fleet.job(each.id).state for each in bare} == {"succeeded"}
    assert site.fleet.call("echo", 2, admission_timeout=0).result(30).value == 2


def test_command_with_many_files_waits_for_its_own_jobs(make, sample):
    site = make("max_active = 1\ntimeout_seconds = 0")
    site.worker()
    names = [f"{number}.wav" for number in range(3)]
    for name in names:
        (site.folder / name).symlink_to(sample)
    run = site.run("transcribe", *names)
    assert (run.returncode, len(run.stdout.splitlines())) == (0, 3)
