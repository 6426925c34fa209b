"""Workers as processes: how they start, share out units, and show in Flower."""

import json
import os
import signal
import sys
import urllib.request
from contextlib import suppress

import psutil
import pytest
from celery import chord

from rig import until
from rig.loaders import blocking_payload
from rig.site import free_port


def test_plain_celery_commands_work_whatever_celery_variables_say(site):
    env = {"CELERY_BROKER_URL": "memory://", "CELERY_RESULT_BACKEND": "cache+memory://"}
    env |= {"CELERY_CONFIG_MODULE": "theirs.celeryconfig"}
    celery = [sys.executable, "-m", "celery", "-A", "speechfleet.tasks"]
    site.spawn(*celery, "worker", "-Q", "unit.echo", log="worker", env=env)
    job = site.fleet.call("echo", 1, priority="high")
    assert job.result(60).value == 1
    until(lambda: site.redis.exists(f"celery-task-meta-{job.id}"))
    assert site.spawn(*celery, "inspect", "ping", "--timeout", "2", log="ping", env=env).wait(60) == 0
    assert [worker.units for worker in site.fleet.status().workers] == [["echo"]]


def test_own_commands_run_the_fleets_app_whatever_the_variable_app_says(site):
    command = [sys.executable, "-m", "speechfleet.tasks", "report"]
    assert site.spawn(*command, log="report", env={"APP": "theirs"}).wait(60) == 0
    assert "speechfleet.worker.parent.messages" in site.log("report")


def test_child_that_is_spawned_as_on_macos_runs_jobs_and_is_replaced(site):
    script = "from speechfleet.tasks import app; app.conf.worker_pool_start_method = 'spawn'; app.start(['worker'])"
    site.spawn(sys.executable, "-c", script, log="worker")
    first = site.fleet.call("echo", {"about": 1}).result(60).value["pid"]
    assert site.fleet.evict(timeout=60) == ["echo"]
    assert site.fleet.call("echo", {"about": 1}).result(60).value["pid"] != first


def test_parent_never_imports_an_engine(site, sample):
    parent = psutil.Process(site.worker().pid)
    site.fleet.transcribe(sample).result(120)
    (child,) = parent.children()
    assert any("onnxruntime" in each.path for each in child.memory_maps())
    assert not any(
        name in each.path for each in parent.memory_maps() for name in ("onnxruntime", "torch", "numpy")
    )


def test_job_that_names_another_workers_unit_is_passed_on(site):
    site.worker("w1", "--units", "asr")
    sent = site.producer().send_task(
        "speechfleet.call", kwargs={"unit": "echo"}, queue="unit.asr", ignore_result=True
    )
    until(lambda: site.fleet.status().queues["echo"] == 1)
    site.worker("w2", "--units", "echo")
    site.fleet.job(sent.id).result(30)
    assert site.fleet.job(sent.id).info().worker == "w2"


def test_job_that_celery_revokes_ends_as_cancelled(site):
    site.worker()
    blocker = site.fleet.call("echo", blocking_payload(site.folder))
    job = site.fleet.call("echo", 1)
    assert site.fleet._transport.app.control.revoke(job.id, reply=True, limit=1, timeout=10)
    (site.folder / "go").touch()
    until(lambda: (blocker.state, job.state) == ("succeeded", "cancelled"))
    job.retry()
    assert job.result(30).value == 1


@pytest.mark.parametrize("revoked", [True, False])
def test_chord_learns_of_a_member_that_was_revoked_or_cancelled_and_retried(site, revoked):
    site.worker()
    app = site.producer()
    member = app.signature(
        "speechfleet.call", kwargs={"payload": blocking_payload(site.folder)}, queue="unit.echo"
    )
    gathered = chord([member], app=app)(app.signature("speechfleet.call", queue="unit.echo"))
    child = int(until(lambda: site.lines("ran"))[0])
    job = site.fleet.job(site.fleet.jobs()[0].id)
    if revoked:
        assert site.fleet._transport.app.control.revoke(job.id, reply=True, limit=1, timeout=10)
        os.kill(child, signal.SIGKILL)
    else:
        job.cancel()
        job.retry()
        (site.folder / "go").touch()
    until(lambda: app.backend.get_task_meta(gathered.id)["status"] == ("FAILURE" if revoked else "SUCCESS"))


def test_flower_shows_a_job_without_its_text(site):
    port = free_port()
    site.worker()
    site.start("flower", "--port", str(port), log="flower", env={"FLOWER_UNAUTHENTICATED_API": "1"})

    def succeeded():
        site.fleet.call("echo", "confidential").result(30)
        with (
            suppress(OSError),
            urllib.request.urlopen(f"http://127.0.0.1:{port}/api/tasks?state=SUCCESS") as page,
        ):
            return {name: task for name, task in json.load(page).items() if task["name"]}

    tasks = until(succeeded)
    assert "confidential" not in json.dumps(tasks)
    assert {task["kwargs"] for task in tasks.values()} == {"{'unit': 'echo'}"}
    assert all(site.fleet.job(job_id).state == "succeeded" for job_id in tasks)
