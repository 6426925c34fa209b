"""The client, against a real Redis and a real worker."""

import io
import shutil
from concurrent.futures import ThreadPoolExecutor

import celery
import numpy as np
import pytest

from rig import media, until, words
from rig.site import free_port
from speechfleet.client import Fleet
from speechfleet.contract import (
    FleetUnreachable,
    JobCancelled,
    JobFailed,
    JobRefused,
    UnknownJob,
    WaitTimeout,
)

pytestmark = pytest.mark.both_transports


def uploads(site):
    return list((site.data / "storage").glob("inputs/*"))


def test_path_bytes_file_and_url_give_one_transcript(served, sample, tmp_path):
    odd = shutil.copy(sample, tmp_path / "call #1 100% [a]::b* (日本語) звонок.wav")
    given = [odd, str(odd), odd.as_uri(), sample.read_bytes(), io.BytesIO(sample.read_bytes())]
    results = [job.result(120) for job in [served.fleet.transcribe(audio) for audio in given]]
    assert words(results[0].text) == words(media.TEXT)
    assert (results[0].model, results[0].language) == ("openai/whisper-base", "en")
    assert all(result == results[0] for result in results)
    until(lambda: not uploads(served))


@pytest.mark.redis_only
def test_producer_needs_nothing_but_the_redis_url(served, sample):
    with Fleet(redis_url=served.url) as fleet:
        assert fleet.call("My-Unit", [1, "é", None]).result(30).value == [1, "é", None]
        assert words(fleet.transcribe(sample).result(120).text) == words(media.TEXT)


@pytest.mark.slow
def test_segments_stream_before_the_job_ends(served, tmp_path):
    job = served.fleet.transcribe(media.save(tmp_path / "long.wav", np.tile(media.speech(), 90)))
    stream = job.stream(200)
    first = next(stream)
    info = job.info()
    assert (info.state, 0 < info.progress < 1) == ("running", True)
    assert [first, *stream] == job.result().segments == list(served.fleet.job(job.id).stream())


def test_function_gets_its_device_and_options_and_loads_once(served):
    first, second = (served.fleet.call("echo", {"about": 1}).result(30) for _ in range(2))
    assert first == second
    assert (first.model, first.value["options"]) == ("rig.loaders:load", {"language": "en"})
    assert first.value["device"] == served.status_of("w1").device
    assert "echo" in [resident.unit for resident in served.status_of("w1").resident]


@pytest.mark.parametrize(
    ("unit", "payload", "code", "cause"),
    [
        ("echo", {"raise": "no such page"}, "unit_failed", "ValueError: no such page"),
        ("echo", {"exit": 4}, "unit_failed", "sys.exit(4)"),
        ("echo", {"not_json": 1}, "unit_failed", "not JSON"),
        ("broken", None, "load_failed", "not mounted"),
    ],
)
def test_failure_has_its_code_and_cause_and_spares_the_worker(served, unit, payload, code, cause):
    job = served.fleet.call(unit, payload)
    with pytest.raises(JobFailed) as caught:
        job.result(30)
    assert (caught.value.code, job.state) == (code, "failed")
    assert cause in caught.value.message
    assert served.fleet.call("echo", 1).result(30).value == 1


def test_function_may_start_processes_of_its_own(served):
    assert served.fleet.call("echo", {"pool": [-1, -2]}).result(30).value == [1, 2]


def test_bad_job_is_refused_and_leaves_nothing(site, sample, tmp_path):
    with (tmp_path / "huge.wav").open("wb") as file:
        file.truncate(5 * 10**9 + 1)
    attempts = [
        ("invalid_request", lambda: site.fleet.transcribe(sample, langauge="en")),
        ("invalid_request", lambda: site.fleet.transcribe(sample, priority="urgent")),
        ("invalid_request", lambda: site.fleet.transcribe(sample, unit="echo")),
        ("invalid_request", lambda: site.fleet.transcribe(42)),
        ("invalid_request", lambda: site.fleet.call("echo", object())),
        ("unknown_unit", lambda: site.fleet.call("ecko", 1)),
        ("input_missing", lambda: site.fleet.transcribe(tmp_path / "gone.wav")),
        ("input_missing", lambda: site.fleet.transcribe(tmp_path)),
        ("too_large", lambda: site.fleet.transcribe(tmp_path / "huge.wav")),
    ]
    for code, attempt in attempts:
        with pytest.raises(JobRefused) as caught:
            attempt()
        assert caught.value.code == code
    assert (site.redis.keys(), uploads(site)) == ([], [])


def test_jobs_wait_for_a_worker_and_urgent_ones_go_first(site):
    order = str(site.folder / "order")
    jobs = [
        site.fleet.call("echo", {"note": order, "line": priority}, priority=priority, metadata={"row": 7})
        for priority in ("low", "normal", "high")
    ]
    with pytest.raises(WaitTimeout):
        jobs[0].result(0.05)
    assert (jobs[0].state, site.fleet.status().queues["echo"], site.fleet.status().workers) == (
        "queued",
        3,
        [],
    )
    site.worker()
    jobs[0].result(30)
    assert site.lines("order") == ["high", "normal", "low"]
    assert jobs[0].info().metadata == {"row": 7}


def test_cancelled_job_never_runs(site):
    job = site.fleet.call("echo", {"note": str(site.folder / "ran")})
    assert job.cancel()
    site.worker()
    until(lambda: site.producer().AsyncResult(job.id).state == "REVOKED")
    with pytest.raises(JobCancelled):
        job.result()
    assert (site.lines("ran"), job.cancel()) == ([], False)


def test_failed_jobs_input_and_record_go_when_retention_ends(site):
    site.worker(env={"SPEECHFLEET_RETENTION__JOB_DAYS": str(1 / 86_400)})
    job = site.fleet.transcribe(b"not audio")
    until(lambda: f"{job.id} on asr failed: bad_audio" in site.log("w1"))
    assert len(uploads(site)) == 1
    until(lambda: not site.redis.keys(f"*{job.id}*"))
    site.worker("w2")
    until(lambda: not uploads(site))


def test_one_fleet_serves_many_threads(served):
    with ThreadPoolExecutor(24) as pool:
        values = pool.map(lambda number: served.fleet.call("echo", number).result(60).value, range(100))
    assert list(values) == list(range(100))


@pytest.mark.redis_only
def test_celery_variables_and_the_users_own_app_are_left_alone(served, monkeypatch):
    monkeypatch.setenv("CELERY_BROKER_URL", "memory://")
    monkeypatch.setenv("CELERY_RESULT_BACKEND", "cache+memory://")
    monkeypatch.setenv("CELERY_CONFIG_MODULE", "theirs.celeryconfig")
    current = celery.current_app._get_current_object()
    with Fleet(served.url) as fleet, fleet.hold("echo"):
        assert fleet.call("echo", 1).result(30).value == 1
    assert celery.current_app._get_current_object() is current


def test_unknown_job_and_absent_redis_are_clear(served):
    with pytest.raises(UnknownJob):
        served.fleet.job("nope")
    with (
        Fleet(f"redis://:hunter2@127.0.0.1:{free_port()}") as fleet,
        pytest.raises(FleetUnreachable) as caught,
    ):
        fleet.status()
    assert "hunter2" not in str(caught.value)
