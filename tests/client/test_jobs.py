"""Finding, repeating and erasing jobs."""

import errno
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from rig import until
from rig.site import UNITS, Site
from speechfleet.contract import FleetUnreachable, JobFailed, JobRefused, UnknownJob, WaitTimeout
from speechfleet.store import keys

pytestmark = pytest.mark.both_transports


def test_idempotency_key_gives_the_first_job_to_racing_producers(site):
    with ThreadPoolExecutor(8) as pool:
        ids = set(pool.map(lambda _: site.fleet.transcribe(b"audio", idempotency_key="k").id, range(8)))
    assert ids == {site.fleet.transcribe(b"audio", unit="asr", priority="low", idempotency_key="k").id}
    assert (site.fleet.status().queues["asr"], len(list(site.data.glob("storage/inputs/*")))) == (1, 1)
    for audio, fields in ((b"other", {}), (b"audio", {"language": "de"}), (b"audio", {"unit": "asr-fast"})):
        with pytest.raises(JobRefused, match="idempotency_conflict"):
            site.fleet.transcribe(audio, idempotency_key="k", **fields)
    payloads = ({"a": 1, "b": 2}, {"b": 2, "a": 1})
    assert len({site.fleet.call("echo", each, idempotency_key="c").id for each in payloads}) == 1
    for key in ("", " ", 7, "k" * 1001):
        with pytest.raises(JobRefused, match="invalid_request"):
            site.fleet.call("echo", idempotency_key=key)


def test_list_filters_by_state_and_unit(site):
    def listed(*options):
        return [job["id"] for job in json.loads(site.run("jobs", "list", "--json", *options).stdout)]

    site.worker("w1", "--units", "echo")
    payloads = (1, {"raise": "x"}, {"until": "never"}, 2, 3)
    done, failed, running, queued, cancelled = (site.fleet.call("echo", each) for each in payloads)
    other = site.fleet.transcribe(b"audio")
    until(lambda: running.state == "running")
    assert site.run("jobs", "cancel", cancelled.id).returncode == 0
    jobs = [other, cancelled, queued, running, failed, done]
    assert listed() == [job.id for job in jobs]
    assert listed("--state", "queued", "--unit", "ECHO") == [queued.id]
    for state in ("queued", "running", "succeeded", "failed", "cancelled"):
        assert [job.id for job in site.fleet.jobs(state=state)] == [
            job.id for job in jobs if job.state == state
        ]
    assert [job.id for job in site.fleet.jobs(unit="echo", limit=2)] == [cancelled.id, queued.id]
    assert site.run("jobs", "list").stdout.splitlines()[5].split()[::6] == [failed.id, "unit_failed"]
    assert site.run("jobs", "list", "--unit", "ecco").returncode == 2


def test_retry_runs_a_failed_job_again_under_its_id(site):
    site.worker()
    job = site.fleet.call("echo", {"needs": str(site.folder / "fixed")})
    with pytest.raises(JobFailed):
        job.result(30)
    until(lambda: site.redis.ttl(keys.record(job.id)) > 0)
    (site.folder / "fixed").write_text("yes")
    assert site.run("jobs", "retry", job.id).stdout == f"{job.id}\n"
    assert (job.result(30).value, job.info().error) == ("yes", None)
    assert json.loads(until(lambda: site.redis.get(keys.result(job.id))))["status"] == "SUCCESS"
    assert [each.id for each in site.fleet.jobs()] == [job.id]
    assert site.run("jobs", "retry", job.id).returncode == 2


def test_delete_erases_a_job_in_any_state(site):
    queued = site.fleet.transcribe(b"audio")
    assert site.run("jobs", "delete", "no-such-job", queued.id).returncode == 2
    assert site.leftovers(queued.id) == []
    site.worker()
    failed, done = site.fleet.transcribe(b"not audio"), site.fleet.call("echo")
    done.result(30)
    until(lambda: failed.state == "failed")
    running = site.fleet.call("echo", {"until": "go"})
    until(lambda: running.state == "running")
    for job in (failed, done, running):
        job.delete()
    (site.folder / "go").touch()
    site.fleet.call("echo").result(30)
    until(lambda: not site.leftovers(failed.id, done.id, running.id))
    assert site.fleet.status().admission.counts.active == 0
    with pytest.raises(UnknownJob):
        done.info()


def test_workers_erase_a_result_that_the_producer_cannot_reach(site):
    site.worker(env={"SPEECHFLEET_RESULT_URL": site.url[:-1] + "1"})
    job = site.fleet.call("echo")
    until(lambda: site.redis.ttl(keys.record(job.id)) > 0)
    assert site.redis.info("keyspace")["db1"]["keys"] == 1
    job.delete()
    until(lambda: "db1" not in site.redis.info("keyspace") and not site.leftovers(job.id))


def test_retention_leaves_nothing(tmp_path):
    with Site(tmp_path, tables=f"{UNITS}[retention]\njob_days = 0.00001") as site:
        jobs = [site.fleet.call("echo"), site.fleet.transcribe(b"not audio"), site.fleet.transcribe(b"audio")]
        jobs[2].cancel()
        assert len(site.leftovers(*(job.id for job in jobs))) > 5
        site.worker()
        until(lambda: not site.leftovers(*(job.id for job in jobs)))


@pytest.mark.redis_only
def test_full_disk_refuses_the_job_and_keeps_nothing(site, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(FleetUnreachable, match="storage_failed.*No space left"):
        site.fleet.transcribe(b"audio")
    assert (site.leftovers(), site.fleet.jobs()) == ([], [])


def test_redis_that_is_nearly_full_keeps_its_room_for_accepted_jobs(site):
    # SETRANGE fills memory without a large client buffer, which Redis would free at an unpredictable time.
    site.redis.setrange("ballast", 40_000_000, "x")
    accepted = site.fleet.call("echo", 1)
    site.redis.config_set("maxmemory", round(1.07 * site.redis.info("memory")["used_memory"]))
    with pytest.raises(FleetUnreachable, match="redis_full"):
        site.fleet.transcribe(b"audio")
    site.worker()
    assert (accepted.result(30).value, site.leftovers()) == (1, [])


def test_start_of_an_id_names_a_job_if_no_other_shares_it(site):
    ids = [site.fleet.call("echo").id for _ in range(2)]
    assert (site.fleet.job(ids[0][:8].upper()).id, site.run("jobs", "cancel", ids[1][:13]).returncode) == (
        ids[0],
        0,
    )
    assert site.fleet.job(ids[1]).state == "cancelled"
    for job_id in (
        "order-12",
        "abcd0000-0000-4000-8000-000000000001",
        "abcd0000-0000-4000-8000-000000000002",
    ):
        site.producer().send_task("speechfleet.call", queue="unit.echo", task_id=job_id)
    site.run("jobs", "cancel", "--all")
    for start, code in (
        ("order-1", "unknown_job"),
        (ids[0][:3], "unknown_job"),
        ("", "unknown_job"),
        ("abcd0", "Several"),
    ):
        assert code in (run := site.run("jobs", "show", start)).stderr
        assert run.returncode == 2


def test_slow_job_says_that_it_waited_for_another_jobs_load(site):
    site.worker(
        env={
            "SPEECHFLEET_UNITS__SLOW__KIND": "function",
            "SPEECHFLEET_UNITS__SLOW__LOADER": "rig.loaders:load",
            "SPEECHFLEET_UNITS__SLOW__OPTIONS__UNTIL": "loaded",
        }
    )
    until(lambda: "slow" in site.fleet.status().queues)
    site.fleet.call("slow")
    until(lambda: site.status_of("w1").loading)
    job = site.fleet.call("echo")
    until(lambda: job.info().activity == "waiting for a worker that is loading slow")
    with pytest.raises(WaitTimeout):
        job.result(1)
    (site.folder / "loaded").touch()
    job.result(30)
    info = job.info()
    assert 1 <= info.delays["loading slow"] <= info.timings.queue
    assert "s while its worker was loading slow" in site.run("jobs", "show", job.id).stdout
