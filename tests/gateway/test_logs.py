"""The logs of all the fleet's processes, in JSON."""

import json
import signal

import httpx2
import pytest

from rig import until
from rig.site import UNITS, Site
from speechfleet.client import Fleet
from speechfleet.contract import JobFailed


@pytest.mark.slow
def test_every_line_is_json_with_job_unit_and_key_and_no_text_or_secret(tmp_path, sample):
    tables = f'{UNITS}[gateway.keys.podcasts]\nkey = "confidential-key"'
    with Site(tmp_path, 'log_format = "json"\nlog_level = "DEBUG"', tables, embedded=True) as site:
        up, url = site.start("up", log="up"), f"http://127.0.0.1:{site.env['SPEECHFLEET_GATEWAY__PORT']}"
        until(lambda: "The gateway is at" in site.log("up"), 90)
        with Fleet(gateway_url=url, api_key="confidential-key") as fleet:
            transcribed = fleet.transcribe(sample, prompt="confidential", metadata={"a": "confidential"})
            text = transcribed.result(120).text
            with pytest.raises(JobFailed):
                (failed := fleet.call("echo", {"raise": "confidential"})).result(60)
        httpx2.delete(f"{url}/v1/audio/voices/confidential?api_key=confidential")
        httpx2.get(f"{url}/confidential", headers={"X-API-Key": "confidential-key"})
        until(lambda: "unit_failed" in site.log("up") and '"flower"' in site.log("up"))
        up.send_signal(signal.SIGINT)
        up.wait(60)
        log = site.log("up")
    lines = [json.loads(line) for line in log.splitlines()]
    assert "confidential" not in log
    assert text[:20] not in log
    assert {each["process"] for each in lines} >= {"up", "worker", "gateway", "flower"}
    about = {(each["process"], each.get("job_id"), each.get("unit"), each.get("key")) for each in lines}
    for process in ("worker", "gateway"):
        assert {
            (process, transcribed.id, "asr", "podcasts"),
            (process, failed.id, "echo", "podcasts"),
        } <= about
    assert {
        ("POST", "/v1/jobs", 202),
        ("DELETE", "/v1/audio/voices/{name:path}", 401),
        ("GET", "(no route)", 404),
    } <= {(each.get("method"), each.get("route"), each.get("status")) for each in lines}


def test_level_silences_the_worker(site):
    site.start("worker", log="w1", env={"SPEECHFLEET_LOG_LEVEL": "error"})
    site.fleet.call("echo").result(60)
    with pytest.raises(JobFailed):
        site.fleet.call("echo", {"raise": "no"}).result(60)
    assert [
        line for line in site.log("w1").splitlines() if line.startswith("[") and "ERROR" not in line
    ] == []
    assert "raised ValueError" in site.log("w1")


def test_beat_logs_json_too(site):
    site.start("beat", log="beat", env={"SPEECHFLEET_LOG_FORMAT": "json"})
    until(lambda: site.fleet.status().beat)
    site.kill(site.server)
    until(lambda: site.log("beat").endswith("\n"))
    assert {json.loads(line)["process"] for line in site.log("beat").splitlines()} == {"beat"}
