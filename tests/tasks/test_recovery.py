"""Workers that die, freeze or stop, messages that vanish, and a Redis that restarts."""

import http.server
import json
import os
import signal
import subprocess
import threading

import pytest

from rig import until
from rig.loaders import blocking_payload
from rig.site import SPEECHFLEET, UNITS, Site
from speechfleet.contract import JobFailed, WaitTimeout
from speechfleet.store import keys
from speechfleet.store.jobs import recovery


@pytest.mark.slow
def test_killed_workers_job_goes_to_another_and_its_presence_ends(site):
    first = site.worker("w1")
    job = site.fleet.call("echo", blocking_payload(site.folder))
    until(lambda: site.lines("ran"))
    site.worker("w2")
    site.kill(first)
    until(lambda: len(site.lines("ran")) == 2)
    (site.folder / "go").touch()
    job.result(30)
    assert (job.info().worker, job.info().tries) == ("w2", 2)
    until(lambda: not site.status_of("w1"))


def test_lease_is_renewed_through_a_warm_shutdown(site):
    worker = site.worker()
    job = site.fleet.call("echo", blocking_payload(site.folder))
    until(lambda: site.lines("ran"))
    os.killpg(worker.pid, signal.SIGTERM)
    first = site.redis.zscore("speechfleet:leases", f"{job.id}/0")
    until(lambda: site.redis.zscore("speechfleet:leases", f"{job.id}/0") > first + 3)
    (site.folder / "go").touch()
    assert worker.wait(30) == 0
    assert job.state == "succeeded"
    assert site.fleet.status().workers == []


def test_job_that_kills_its_worker_fails_after_three_tries(site):
    before = site.fleet.call("echo", 1)
    job = site.fleet.call("echo", {"note": str(site.folder / "ran"), "die": 1})
    after = site.fleet.call("echo", 2)
    site.worker()
    with pytest.raises(JobFailed, match="crashed"):
        job.result(90)
    assert len(site.lines("ran")) == 3
    assert [each.result(30).value for each in (before, after)] == [1, 2]


def test_function_that_hangs_ends_at_its_time_limit(tmp_path):
    with Site(tmp_path, tables=f"{UNITS}time_limit_seconds = 1") as site:
        site.worker()
        job = site.fleet.call("echo", blocking_payload(site.folder))
        with pytest.raises(JobFailed, match="timeout"):
            job.result(30)
        assert site.fleet.call("echo", 1).result(30).value == 1
        assert json.loads(until(lambda: site.redis.get(f"celery-task-meta-{job.id}")))["status"] == "FAILURE"
        assert len(site.lines("ran")) == 1


def test_cold_shutdown_hands_the_job_on(site):
    worker = site.worker()
    job = site.fleet.call("echo", blocking_payload(site.folder))
    until(lambda: site.lines("ran"))
    worker.send_signal(signal.SIGQUIT)
    worker.wait(30)
    assert site.fleet.status().queues["echo"] == 1
    assert site.redis.exists(keys.result(job.id)) == 0


def test_frozen_worker_that_wakes_overwrites_nothing(site):
    frozen = site.worker("w1")
    job = site.fleet.call("echo", blocking_payload(site.folder) | {"about": 1}, link={"task": "mine.done"})
    until(lambda: site.lines("ran"))
    os.killpg(frozen.pid, signal.SIGSTOP)
    (site.folder / "go").touch()
    site.worker("w2")
    second = job.result(30).value
    os.killpg(frozen.pid, signal.SIGCONT)
    until(
        lambda: (
            "this outcome is dropped" in site.log("w1") and f"{job.id} on echo succeeded" in site.log("w2")
        )
    )
    assert job.result().value == json.loads(site.redis.get(keys.result(job.id)))["result"]["value"] == second
    assert str(second["pid"]) == site.lines("ran")[1]
    assert site.redis.llen("celery") == 1


def test_loader_that_hangs_ends_at_its_limit_with_or_without_a_job(tmp_path):
    hanging = 'load_limit_seconds = 1\noptions = { until = "never", log = "loads" }'
    with Site(tmp_path, tables=UNITS + hanging) as site:
        site.worker()
        with site.fleet.hold("echo"):
            until(lambda: site.lines("loads"))
        with pytest.raises(JobFailed, match="timeout"):
            site.fleet.call("echo").result(30)
        assert len(site.lines("loads")) == 2


def test_lost_messages_are_sent_again_in_order(site):
    jobs = [site.fleet.call("echo", {"note": str(site.folder / "ran"), "line": line}) for line in range(5)]
    site.redis.delete("unit.echo")
    site.worker()
    jobs[-1].result(30)
    assert site.lines("ran") == list("01234")


def test_only_a_message_that_is_gone_is_taken_for_lost(site):
    app = site.producer()
    for _ in range(150):
        app.send_task("speechfleet.call", queue="unit.echo", ignore_result=True)
    lost, _ = site.fleet.call("echo"), site.fleet.call("echo")
    recovery.find_lost_messages(site.redis)
    assert site.redis.zrange(keys.LEASES, 0, -1) == []
    site.redis.lrem("unit.echo", 1, site.redis.lindex("unit.echo", 1))
    site.redis.delete(keys.LOSS_SEARCH)
    recovery.find_lost_messages(site.redis)
    assert site.redis.zrange(keys.LEASES, 0, -1) == [f"{lost.id}/0"]


def test_transient_faults_are_tried_again_and_bad_input_is_not(tmp_path):
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.partition("?")[0]
            asked.append(name)
            if name == "/gone":
                self.send_response(404)
            else:
                self.send_response(503 if asked.count(name) < 3 else 200)
            self.end_headers()
            self.wfile.write(b"not audio")

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        root = f"http://127.0.0.1:{server.server_port}"
        with Site(tmp_path) as site:
            site.worker(env={"SPEECHFLEET_INPUT_ROOTS": root})
            send = site.producer().send_task
            sent = [
                send(
                    "speechfleet.transcribe", kwargs={"audio": f"{root}/{name}?sig=secret"}, queue="unit.asr"
                ).id
                for name in ("gone", "flaky")
            ]
            flaky = site.fleet.call("echo", {"note": str(tmp_path / "ran"), "outage": 2})
            flaky.result(30)
            until(lambda: len(site.fleet.jobs(state="failed")) == 2)
            errors = [site.fleet.job(job_id).info().error for job_id in sent]
        server.shutdown()
    assert [error.code for error in errors] == ["input_missing", "bad_audio"]
    assert sorted(asked) == ["/flaky"] * 3 + ["/gone"]
    assert len(site.lines("ran")) == 3
    assert "secret" not in f"{errors}{site.log('w1')}"


@pytest.mark.slow
def test_fleet_and_waiting_clients_ride_out_a_restart_of_redis(tmp_path):
    with Site(tmp_path, tables=f"{UNITS}time_limit_seconds = 8", durable=True) as site:
        site.worker("w1")
        site.worker("w2")
        site.beat()
        job = site.fleet.call("echo", blocking_payload(site.folder))
        command = [SPEECHFLEET, "jobs", "wait", job.id, "--json", "--timeout", "60"]
        with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as waiting:
            until(
                lambda: site.lines("ran") and any(each["cmd"] == "xread" for each in site.redis.client_list())
            )
            site.kill(site.server)
            # Redis stays down for longer than a lease, and longer than the unit's time limit.
            with pytest.raises(WaitTimeout):
                job.result(9)
            site.start_redis()
            assert site.fleet.call("echo", 1).result(30).value == 1
            until(lambda: len(site.fleet.status().workers) == 2 and site.fleet.status().beat)
            (tmp_path / "go").touch()
            assert json.load(waiting.stdout)["state"] == "succeeded"
        assert len(site.lines("ran")) == 1
        assert job.info().tries == 1


@pytest.mark.parametrize("ending", ["delete", "cancel"])
@pytest.mark.slow
def test_hung_call_that_nobody_wants_still_ends_at_its_time_limit(tmp_path, ending):
    with Site(tmp_path, tables=f"{UNITS}time_limit_seconds = 4") as site:
        site.worker()
        job = site.fleet.call("echo", blocking_payload(site.folder))
        until(lambda: site.lines("ran"))
        getattr(job, ending)()
        assert site.fleet.call("echo", 1).result(30).value == 1


def test_retry_waits_for_the_cancelled_call_to_end(site):
    site.worker("w1")
    site.worker("w2")
    job = site.fleet.call("echo", blocking_payload(site.folder))
    until(lambda: site.lines("ran") and len(site.fleet.status().workers) == 2)
    job.cancel()
    job.retry()
    first = site.redis.zscore(keys.LEASES, f"{job.id}/0")
    until(lambda: site.redis.zscore(keys.LEASES, f"{job.id}/0") > first)
    assert job.state == "queued"
    assert "cancelled call" in job.info().activity
    assert len(site.lines("ran")) == 1
    (site.folder / "go").touch()
    job.result(30)
    assert len(site.lines("ran")) == 2


def test_job_whose_end_redis_has_lost_runs_again(site):
    site.worker()
    job = site.fleet.call("echo", blocking_payload(site.folder))
    until(lambda: site.lines("ran"))
    names = [keys.record(job.id), keys.LEASES, keys.index("open"), *site.redis.keys(keys.worker_leases("*"))]
    for name in names:
        site.redis.copy(name, f"before:{name}")
    (site.folder / "go").touch()
    until(lambda: site.redis.ttl(keys.record(job.id)) > 0)
    rollback = site.redis.pipeline()
    for name in names:
        rollback.rename(f"before:{name}", name)
    rollback.execute()
    job.result(30)
    assert len(site.lines("ran")) == 2
