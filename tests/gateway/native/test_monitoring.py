"""The routes for metrics and status."""

import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from rig import ROOT


def test_metrics_count_what_happened_and_have_all_that_the_alerts_name(front, sample):
    def figures():
        families = text_string_to_metric_families(text := front.http.get("/metrics").text)
        assert set(re.findall(r"speechfleet_\w+", (ROOT / "examples/alerts.yml").read_text())) <= set(
            text.split()
        )
        return {
            (each.name[12:], *sorted(each.labels.values())): each.value
            for one in families
            for each in one.samples
        }

    front.fleet.transcribe(sample).result(60)
    before, waiting = figures(), front.fleet.transcribe(sample, unit="idle", priority="low")
    assert front.http.post("/model/unload", json={"unit": "asr"}).json() == {"evicted": ["asr"]}
    duration = front.fleet.transcribe(sample).result(60).duration
    rise = {name: value - before.get(name, 0) for name, value in figures().items()}
    counted = [
        ("jobs_total", "asr", "succeeded"),
        ("loads_total", "asr", "needed"),
        ("evictions_total", "asked", "asr"),
    ]
    assert [rise[name] for name in [*counted, ("queue_depth", "idle", "low")]] == [1] * 4
    assert rise["audio_seconds_total", "asr"] == pytest.approx(duration)
    assert min(rise["stage_seconds_total", "asr", "decode"], rise["queue_age_seconds", "idle", "low"]) > 0
    waiting.cancel()


def test_waiting_work_is_estimated_in_device_seconds_also_with_no_worker(site):
    def figure(name):
        return float(re.search(rf'speechfleet_{name}{{unit="echo"}} (.*)', site.http.get("/metrics").text)[1])

    site.gateway()
    worker = site.worker()
    site.fleet.call("echo", {"sleep": 0.5}).result(30)
    (row,) = site.fleet.usage()
    worker.terminate()
    worker.wait(30)
    assert figure("queue_device_seconds") == 0
    for _ in range(20):
        site.fleet.call("echo")
    assert figure("queue_device_seconds") == pytest.approx(20 * row.device_seconds, 0.01)
    assert figure("unit_jobs_open") == 20


def test_status_has_no_metadata(front):
    front.fleet.call("echo", 1, metadata={"is": "confidential"}).result(60)
    assert "confidential" not in front.http.get("/v1/status").text
