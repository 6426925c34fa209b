"""With no redis_url, a command brings its own fleet and leaves nothing behind."""

import json
import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx2
import pytest
import redis

from rig import media, until, words
from rig.site import Site, redis_server


@pytest.fixture
def home(tmp_path):
    with Site(tmp_path, embedded=True) as site:
        yield site


def answers(url):
    with suppress(httpx2.ConnectError):
        return httpx2.get(url, timeout=30).is_success


def start_stuck_job(home):
    payload = json.dumps({"note": str(home.folder / "ran"), "until": str(home.folder / "never")})
    command = home.start("call", "echo", payload, log="command")
    until(lambda: home.lines("ran"))
    return command


def test_two_commands_at_once_both_succeed(home, sample):
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(lambda _: home.run("transcribe", sample), range(2)))
    assert [(run.returncode, words(run.stdout)) for run in runs] == [(0, words(media.TEXT))] * 2
    until(lambda: not home.processes(), 1)


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)]
)
@pytest.mark.slow
def test_ended_command_leaves_no_process_and_no_job_for_the_next(home, number, status):
    command = start_stuck_job(home)
    assert len(home.processes()) >= 5
    os.killpg(command.pid, number)
    assert command.wait(30) == status
    until(lambda: not home.processes())
    assert "Traceback" not in home.log("command")
    assert json.loads(home.run("call", "echo", "7").stdout)["value"] == 7
    assert len(home.lines("ran")) == 1


def test_redis_is_private_and_persistent_and_dies_with_the_supervisor(home):
    command = start_stuck_job(home)
    (server,) = [each for each in home.processes() if "redis" in each.name()]
    assert server.net_connections("inet") == []
    path = server.net_connections("unix")[0].laddr
    assert stat.S_IMODE(os.stat(os.path.dirname(path)).st_mode) == 0o700  # noqa: PTH116, PTH120
    assert (home.data / "redis" / "appendonlydir").is_dir()
    with redis.Redis(unix_socket_path=path, decode_responses=True) as client:
        assert client.config_get("appendfsync") == {"appendfsync": "always"}
    server.parent().kill()
    assert command.wait(30) == 3
    until(lambda: not home.processes())


@pytest.mark.slow
def test_up_runs_detached_jobs_and_their_records_outlive_it(home):
    assert home.run("call", "echo", "1", "--detach").returncode == 3
    assert home.run("status").returncode == 3
    up = home.start("up", log="up")
    until(lambda: "ready" in home.log("up"))
    job_id = home.run("call", "echo", '"kept"', "--detach").stdout.strip()
    assert json.loads(home.run("jobs", "wait", job_id).stdout)["value"] == "kept"
    assert len(json.loads(home.run("status", "--json").stdout)["workers"]) == 1
    gateway = f"http://127.0.0.1:{home.env['SPEECHFLEET_GATEWAY__PORT']}"
    for url in (f"{gateway}/v1/jobs/{job_id}", f"http://127.0.0.1:{home.env['FLOWER_PORT']}"):
        until(lambda url=url: answers(url))
    up.send_signal(signal.SIGINT)
    assert up.wait(30) == 0
    until(lambda: not home.processes(), 1)
    assert json.loads(home.run("jobs", "show", job_id, "--json").stdout)["result"]["value"] == "kept"


def test_worker_command_with_no_redis_url_serves_other_commands(home):
    home.start("worker", "--name", "solo", log="solo")
    until(lambda: "ready" in home.log("solo"))
    assert home.run("call", "echo", "1").returncode == 0
    assert [worker["name"] for worker in json.loads(home.run("status", "--json").stdout)["workers"]] == [
        "solo"
    ]


def test_program_that_never_closes_its_fleet_leaves_nothing(home):
    deep = home.folder / "Application Support" / ("long" * 30)
    script = "from speechfleet.client import Fleet; print(Fleet().call('echo', 5).result(60).value)"
    env = home.env | {"SPEECHFLEET_DATA_DIR": str(deep)}
    assert subprocess.check_output([sys.executable, "-c", script], cwd=home.folder, env=env) == b"5\n"
    until(lambda: not home.processes(), 1)


def test_redis_that_cannot_start_is_reported(home):
    (home.folder / "redis-server").write_text("#!/bin/sh\nexit 1\n")
    (home.folder / "redis-server").chmod(0o755)
    run = home.run("call", "echo", "1", env={"PATH": f"{home.folder}{os.pathsep}{home.env['PATH']}"})
    assert run.returncode == 3
    assert "Redis keeps ending" in run.stderr


def test_supervisor_imports_no_library_before_it_starts_its_workers():
    script = "import sys, speechfleet.client.embedded.supervisor; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-P", "-c", script], text=True).split()
    assert {"celery", "pydantic", "redis"}.isdisjoint(imported)


def test_worker_that_was_started_ahead_waits_for_a_slow_redis(home):
    slow = home.folder / "redis-server"
    slow.write_text(f'#!/bin/sh\nsleep 4\nexec {redis_server()} "$@"\n')
    slow.chmod(0o755)
    run = home.run("call", "echo", "1", env={"PATH": f"{home.folder}{os.pathsep}{home.env['PATH']}"})
    assert (run.returncode, json.loads(run.stdout)["value"]) == (0, 1)
    assert "ERROR" not in (home.data / "fleet.log").read_text()
