"""Cancelled jobs leave their queues at once, and are published and expire with no help from their unit's workers."""

import json
import random

from rig import until
from rig.site import UNITS, Site
from speechfleet.store import keys
from speechfleet.store.fleet.metrics import read_queues


def celery_state(site, job_id):
    return json.loads(until(lambda: site.redis.get(keys.result(job_id))))["status"]


def test_queues_hold_and_count_only_the_jobs_that_wait(site):
    jobs = [site.fleet.call("echo", number, priority=("low", "normal")[number % 2]) for number in range(3000)]
    random.Random(1).shuffle(jobs)
    for job in jobs[3:]:
        job.cancel()
    assert site.fleet.status().queues["echo"] == 3
    assert sum(count for _, _, count, _ in read_queues(site.redis, ["echo"])) == 3
    site.worker()
    assert [type(job.result(30).value) for job in jobs[:3]] == [int] * 3
    until(lambda: not site.redis.exists(keys.UNPUBLISHED, keys.LEASES, keys.SENT), 90)
    assert {celery_state(site, job.id) for job in jobs[3:]} == {"REVOKED"}


def test_cancel_all_takes_one_units_jobs_or_all_and_also_a_bare_producers(site):
    def cancel(*args):
        run = site.run("jobs", "cancel", *args)
        return run.returncode, run.stderr.strip()

    site.worker("w1", "--units", "echo")
    running = site.fleet.call("echo", {"until": "go"})
    until(lambda: running.state == "running")
    app = site.producer()
    transcription = site.fleet.transcribe(b"audio")
    waiting = [site.fleet.call("echo").id for _ in range(450)]
    waiting += [app.send_task("speechfleet.call", queue="unit.echo.low", priority=each).id for each in (0, 6)]
    assert cancel("--all", "--unit", "ECHO") == (0, "Cancelled 453 jobs.")
    assert {site.fleet.job(job_id).state for job_id in (running.id, *waiting)} == {"cancelled"}
    assert site.fleet.status().queues["echo"] == 0
    assert transcription.state == "queued"
    assert {celery_state(site, job_id) for job_id in waiting} == {"REVOKED"}
    assert cancel("--all") == (0, "Cancelled 1 job.")
    assert transcription.state == "cancelled"
    assert "did you mean 'echo'" in cancel("--all", "--unit", "ecko")[1]
    assert [cancel(*args)[0] for args in ([], ["--all", "x"], ["x", "--unit", "echo"])] == [2] * 3
    (site.folder / "go").touch()
    assert celery_state(site, running.id) == "REVOKED"


def test_cancelled_job_of_a_unit_that_nobody_serves_expires_with_its_audio(tmp_path):
    with Site(tmp_path, tables=f"{UNITS}[retention]\njob_days = 0.00001") as site:
        site.worker("w1", "--units", "echo")
        job = site.fleet.transcribe(b"audio")
        assert job.cancel()
        assert site.leftovers(job.id)
        until(lambda: not site.leftovers(job.id))


def test_job_that_is_cancelled_in_its_queue_and_retried_runs_once(site):
    job = site.fleet.call("echo", {"note": "ran"})
    for _ in range(3):
        job.cancel()
        job.retry()
    assert site.fleet.status().queues["echo"] == 1
    site.worker()
    assert celery_state(site, job.id) == "SUCCESS"
    assert len(site.lines("ran")) == 1
