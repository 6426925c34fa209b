"""Residency across a fleet, with real Redis, beat and workers."""

import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from rig import until
from rig.site import Site
from speechfleet.contract import JobFailed, WaitTimeout
from speechfleet.scheduler.dispatch import send_command
from speechfleet.store.fleet.commands import Action, Commands, WorkerCommand
from speechfleet.store.fleet.presence import Presence

STICKY_CUDA_ERROR = "CUDA error: an illegal memory access was encountered"


@pytest.fixture
def make(tmp_path):
    """Makes a site whose function units log each load and close to `events`. A unit is (settings, options)."""

    def make(residency="", embedded=False, **units):
        tables = f"[residency]\nsweep_seconds = 0.5\n{residency}\n"
        for name, (keys, options) in units.items():
            tables += f'[units.{name}]\nkind = "function"\nloader = "rig.loaders:load"\n{keys}\n'
            tables += f'[units.{name}.options]\nlog = "events"\nname = "{name}"\n{options}\n'
        return stack.enter_context(Site(tmp_path, tables=tables, embedded=embedded))

    with ExitStack() as stack:
        yield make


def about(site, unit):
    """Run a job on the unit, and return the device, options and pid that it ran with."""
    return site.fleet.call(unit, {"about": 1}).result(60).value


def start_blocked_job(site, unit):
    job = site.fleet.call(unit, {"note": "ran", "until": "go"})
    until(lambda: site.lines("ran"))
    return job


def set_gpu(site, state):
    (site.folder / "draft").write_text(str(state))
    (site.folder / "draft").replace(site.folder / "gpu")


def gpu_worker(site, name="w1"):
    if not (site.folder / "gpu").exists():
        set_gpu(site, 15)
    process = site.spawn(sys.executable, "-m", "rig.fake_gpu", name, log=name)
    until(lambda: f"{name} ready" in site.log(name) and site.status_of(name))
    return process


def send_worker_command(site, name, token="token", lease=True, **fields):
    """Send a command as a sweep would. Returns a condition that is true once the worker has consumed it."""
    (worker,) = [each for each in Presence(site.redis).workers() if each.identity.name == name]
    command = WorkerCommand(worker_id=worker.identity.id, token=token, **fields)
    if lease:
        Commands(site.redis).lease(command, 60)
    send_command(site.fleet._transport.app, site.redis, command)
    return lambda: not site.redis.exists(command.lease)


def test_idle_unit_goes_only_with_a_beat_and_takes_its_child_along(make):
    site = make("idle_seconds = 1", a=("", "mib = 50"), b=("idle_seconds = 0", ""))
    site.worker()
    pid = about(site, "a")["pid"]
    (resident,) = until(lambda: [each for each in site.status_of("w1").resident if each.idle_for > 1.5])
    assert resident.bytes == pytest.approx(50 * 2**20, rel=0.1)
    assert "No beat is running" in site.run("status").stdout
    site.beat()
    until(lambda: not psutil.pid_exists(pid))
    assert site.lines("events") == ["load a", "close a"]
    assert "Evicted a on cpu (idle): 5" in site.log("w1")
    pid = about(site, "b")["pid"]
    about(site, "a")
    until(lambda: site.resident() == ["b"])
    assert about(site, "b")["pid"] == pid
    assert (site.status_of("w1").loads, site.status_of("w1").evictions) == (3, 2)
    assert "ERROR" not in site.log("w1")


def test_swap_keeps_the_child_and_a_new_worker_knows_the_size(make):
    site = make('max_bytes = "100MiB"', a=("", "mib = 60"), b=("", "mib = 60"))
    first = site.worker()
    assert about(site, "a")["pid"] == about(site, "b")["pid"]
    first.terminate()
    first.wait(30)
    assert site.lines("events") == ["load a", "load b", "close a", "close b"]
    site.worker("w2")
    about(site, "a")
    about(site, "b")
    assert site.lines("events")[4:] == ["load a", "close a", "load b"]


def test_min_warm_loads_ahead_and_survives_racing_commands(make):
    site = make("idle_seconds = 0.1", a=("min_warm = 1", ""))
    site.worker("w1")
    site.worker("w2")
    for name in ("w1", "w2"):
        send_worker_command(site, name, action=Action.LOAD_AHEAD, unit="a")
    until(lambda: site.resident("w1") and site.resident("w2"))
    until(
        lambda: all(each.idle_for > 0.2 for worker in site.fleet.status().workers for each in worker.resident)
    )
    for done in [
        send_worker_command(site, name, action=Action.EVICT_IF_IDLE, unit="a", keep=1)
        for name in ("w1", "w2")
    ]:
        until(done)
    until(lambda: site.lines("events") == ["load a", "load a", "close a"])
    assert site.fleet.evict("a") == ["a"]
    site.beat()
    until(lambda: site.lines("events")[3:] == ["close a", "load a"])
    until(
        lambda: any(each.idle_for > 2 for worker in site.fleet.status().workers for each in worker.resident)
    )
    assert len(site.lines("events")) == 5


def test_late_command_and_command_for_a_unit_used_since_do_nothing(make):
    site = make(a=("idle_seconds = 0.01", ""), b=("", ""))
    site.worker()
    about(site, "a")
    about(site, "b")
    send_worker_command(site, "w1", lease=False, action=Action.EVICT_IF_IDLE, unit="a")
    until(send_worker_command(site, "w1", action=Action.EVICT_IF_IDLE, unit="b"))
    assert site.resident() == ["a", "b"]


@pytest.mark.slow
def test_second_beat_takes_over(make):
    site = make("idle_seconds = 0.5", a=("", ""))
    site.worker()
    first = site.beat()
    site.start("beat", log="beat2")
    site.kill(first)
    about(site, "a")
    until(lambda: site.lines("events") == ["load a", "close a"])
    assert site.fleet.status().beat


def test_beat_outlives_a_redis_that_forgot_its_lock_and_schedule(make):
    site = make("idle_seconds = 0.5", a=("", ""))
    site.worker()
    beat = site.beat()
    site.redis.delete(*site.redis.keys("speechfleet:beat*"))
    about(site, "a")
    until(lambda: site.lines("events") == ["load a", "close a"])
    assert beat.poll() is None


@pytest.mark.parametrize("failure", ["death", "CUDA out of memory", STICKY_CUDA_ERROR])
@pytest.mark.slow
def test_loading_ahead_backs_off_however_it_fails(make, failure):
    site = make(bad=("min_warm = 1", f'fails = "{failure}"'), good=("", ""))
    site.worker()
    site.beat()
    until(lambda: "load bad" in site.lines("events"))
    about(site, "good")
    until(lambda: [each for each in site.status_of("w1").resident if each.idle_for > 2])
    assert site.lines("events")[-1] == "load good"


def test_child_that_only_failed_to_load_is_replaced_once_idle(make):
    site = make("idle_seconds = 0.5", a=("", 'fails = "bad weights"'))
    (child,) = psutil.Process(site.worker().pid).children()
    with pytest.raises(JobFailed, match="bad weights"):
        about(site, "a")
    site.beat()
    until(lambda: not child.is_running())


def test_hold_of_an_eviction_counts_from_when_every_worker_has_obeyed(make):
    site = make(a=("", ""))
    site.worker("w1")
    start_blocked_job(site, "a")
    site.worker("w2")
    with ThreadPoolExecutor() as pool:
        eviction = pool.submit(site.fleet.evict, hold=3)
        until(lambda: site.status_of("w2").paused_for > 3)
        (site.folder / "go").touch()
    assert eviction.result() == ["a"]
    assert all(0 < worker.paused_for <= 3 for worker in site.fleet.status().workers)


def test_sweep_ticks_do_not_pile_up(make):
    site = make()
    site.beat()
    ticks = set()

    def has_seen_several():
        ticks.update(site.redis.lrange("speechfleet:sweeps", 0, -1))
        return len(ticks) > 3

    until(has_seen_several)
    until(lambda: site.redis.llen("speechfleet:sweeps") == 1 and site.redis.ttl("speechfleet:sweeps") > 0)


@pytest.mark.slow
def test_hold_keeps_a_unit_warm_until_released_or_its_holder_dies(make):
    site = make("idle_seconds = 0.2", a=("", ""))
    site.worker()
    site.beat()
    with site.fleet.hold("a"):
        until(lambda: [each for each in site.status_of("w1").resident if each.idle_for > 2])
        assert site.lines("events") == ["load a"]
        assert site.fleet.status().holds == ["a"]
    until(lambda: site.lines("events") == ["load a", "close a"])
    script = "import time; from speechfleet.client import Fleet; Fleet().hold('a'); time.sleep(99)"
    holder = site.spawn(sys.executable, "-c", script, log="holder")
    until(lambda: len(site.lines("events")) == 3)
    site.kill(holder)
    until(lambda: len(site.lines("events")) == 4)


def test_evict_waits_for_the_running_job_and_returns_with_the_child_gone(make):
    site = make(a=("pin = true", ""))
    site.worker()
    job = start_blocked_job(site, "a")
    with pytest.raises(WaitTimeout):
        site.fleet.evict("a", hold=99, timeout=0.1)
    with ThreadPoolExecutor() as pool:
        eviction = pool.submit(site.run, "evict", "--all")
        until(lambda: site.redis.keys("speechfleet:order:*"))
        assert site.lines("events") == ["load a"]
        (site.folder / "go").touch()
    assert eviction.result().stdout == "w1: evicted a\n"
    assert job.state == "succeeded"
    assert not psutil.pid_exists(int(site.lines("ran")[0]))
    assert site.resident() == []
    assert site.status_of("w1").paused_for == 0
    assert site.fleet.evict() == []


@pytest.mark.slow
def test_worker_that_handed_over_loads_nothing_and_jobs_wait_or_go_elsewhere(make):
    site = make(a=("min_warm = 1", ""), b=("", ""))
    site.worker()
    site.beat()
    until(site.resident)
    assert site.fleet.evict(worker="w1", hold=600) == ["a"]
    job = site.fleet.call("b", 1)
    with pytest.raises(WaitTimeout):
        job.result(2)
    assert site.lines("events") == ["load a", "close a"]
    assert job.state == "queued"
    second = site.worker("w2")
    job.result(30)
    assert job.info().worker == "w2"
    assert job.info().tries == 1
    assert site.resident("w1") == []
    second.terminate()
    second.wait(30)
    site.fleet.evict(hold=1)
    assert site.fleet.call("b", 2).result(30).value == 2


@pytest.mark.slow
def test_workers_on_one_gpu_load_one_at_a_time_even_if_one_dies(make):
    site = make(a=("", 'until = "go"'), b=("", ""))
    first = gpu_worker(site, "w1")
    site.fleet.call("a", 1)
    until(lambda: site.status_of("w1").loading == "a")
    gpu_worker(site, "w2")
    job = site.fleet.call("b", 1)
    until(lambda: job.info().activity == "waiting for another worker's load")
    until(lambda: job.state == "queued")
    assert site.lines("events") == ["load a"]
    site.kill(first)
    (site.folder / "go").touch()
    assert job.result(60).value == 1


@pytest.mark.slow
def test_full_gpu_follows_when_full(make):
    site = make(waits=("", ""), moves=('when_full = "cpu"', ""), fails=('when_full = "fail"', ""))
    set_gpu(site, 1)
    gpu_worker(site)
    waiting = site.fleet.call("waits", {"about": 1})
    assert about(site, "moves")["device"] == "cpu"
    with pytest.raises(JobFailed, match="out_of_memory.*min_free_bytes"):
        about(site, "fails")
    until(lambda: (waiting.state, waiting.info().activity) == ("queued", "waiting for memory for waits"))
    set_gpu(site, 15)
    assert waiting.result(30).value["device"] == "cuda:0"
    assert waiting.info().tries == 1
    site.beat()
    set_gpu(site, 1)
    until(lambda: site.resident() == ["moves"])


def test_unit_that_can_never_fit_fails_and_is_measured_only_once_more(make):
    site = make('max_bytes = "20MiB"', a=("", "mib = 60"))
    site.worker()
    for _ in range(3):
        with pytest.raises(JobFailed, match="out_of_memory.*never fit"):
            about(site, "a")
    assert site.lines("events") == ["load a", "close a"] * 2


def test_out_of_memory_in_a_job_evicts_idle_units_then_waits(make):
    site = make(a=("", ""), b=("", ""))
    site.worker()
    about(site, "a")
    site.fleet.call("b", {"note": "ran", "runtime_error": "CUDA out of memory", "times": 2}).result(30)
    assert site.lines("events") == ["load a", "load b", "close a"]
    assert len(site.lines("ran")) == 3
    assert "put back" in site.log("w1")


def test_sticky_error_replaces_the_child_and_a_job_that_always_causes_one_fails(make):
    site = make(a=("", ""))
    site.worker()
    with pytest.raises(JobFailed, match="device_failed.*illegal memory access"):
        site.fleet.call("a", {"note": "ran", "runtime_error": STICKY_CUDA_ERROR}).result(60)
    assert len({*site.lines("ran"), str(about(site, "a")["pid"])}) == 4


@pytest.mark.slow
def test_worker_whose_device_is_gone_hands_back_shows_unhealthy_and_recovers(make):
    site = make(a=("", ""))
    gpu_worker(site)
    job = site.fleet.call("a", {"note": "ran", "until": "go", "runtime_error": STICKY_CUDA_ERROR, "times": 1})
    until(lambda: site.lines("ran"))
    set_gpu(site, "gone")
    (site.folder / "go").touch()
    # The queue may hold two messages for the job, since one that waits long for a new child is sent again.
    until(lambda: not site.status_of("w1").healthy and site.fleet.status().queues["a"] >= 1)
    assert job.state == "queued"
    assert len(site.lines("ran")) == 1
    assert "GPU is lost" in site.run("status").stdout
    set_gpu(site, 15)
    job.result(60)
    assert site.status_of("w1").healthy


def test_embedded_fleet_says_when_its_device_is_missing(make):
    run = make(embedded=True, a=("", "")).run("call", "a", "1", env={"SPEECHFLEET_DEVICE": "cuda:63"})
    assert run.returncode == 3
    assert "cuda:63 can't be used" in run.stderr


def test_up_evicts_idle_units(make):
    site = make("idle_seconds = 0.5", embedded=True, a=("", ""))
    site.start("up", log="up")
    until(lambda: "ready" in site.log("up"))
    site.run("call", "a", "1")
    until(lambda: site.lines("events") == ["load a", "close a"])


@pytest.mark.parametrize("command", [["worker"], ["up"]])
def test_pins_that_leave_no_room_are_refused_at_start(make, command):
    site = make("max_units = 2", a=("pin = true", ""), b=("min_warm = 1", ""))
    run = site.run(*command)
    assert run.returncode == 2
    assert "Traceback" not in run.stderr
    assert "keep a, b loaded, so max_units = 2 leaves no room for asr" in run.stderr
    site.worker("w1", "--units", "a,b")


def test_pin_whose_known_size_leaves_no_room_is_refused_at_start(make):
    site = make('max_bytes = "100MiB"', a=("", "mib = 60"), b=("", "mib = 60"))
    site.worker()
    about(site, "a")
    about(site, "b")
    run = site.run("worker", env={"SPEECHFLEET_UNITS__A__PIN": "true"})
    assert run.returncode == 2
    assert "leaves no room for b." in run.stderr


def test_status_shows_memory_and_policy_and_can_be_watched(make):
    site = make('max_bytes = "1GiB"', a=("", ""))
    site.worker()
    watcher = site.start("status", "--watch", "--json", log="watch")
    until(lambda: site.log("watch"))
    about(site, "a")
    until(lambda: '"resident":[{"unit":"a"' in site.log("watch"))
    watcher.send_signal(signal.SIGINT)
    assert watcher.wait(30) == 130
    memory = json.loads(site.lines("watch.log")[0])["workers"][0]["memory"]
    assert 0 < memory["used"] == memory["total"] - memory["free"]
    assert "max_units 3, idle 180 s, max_bytes 1.0 GiB" in site.run("status").stdout
    assert [
        site.run("evict", *args).returncode for args in ([], ["a", "--all"], ["b"], ["a", "--worker", "w"])
    ] == [2] * 4
