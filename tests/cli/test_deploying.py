"""`doctor`, `pull`, and the Compose file's services as plain processes."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest
import yaml

from rig import compose, media, until, words
from rig.servers import Certificates
from rig.site import Site


def test_doctor_names_each_fault_and_its_fix(site):
    site.fleet.call("echo")
    site.redis.lpush("unit.ars", "lost")
    site.redis.config_set("maxmemory", 100_000)
    (site.folder / "file").touch()
    env = {"SPEECHFLEET_STORAGE_URL": "file/storage", "SPEECHFLEET_UNITS__ALIGN__MODEL": "/no/such/folder"}
    run = site.run("doctor", "--json", env=env)
    found = {(each["level"], each["subject"], each["fix"]) for each in json.loads(run.stdout)}
    assert {subject for level, subject, _ in found if level == "fail"} == {
        "Redis's memory",
        "workers",
        "beat",
        "queues",
        "storage",
        "unit align",
    }
    assert {
        ("fail", "queues", "speechfleet worker --units echo"),
        ("note", "unit llm", "speechfleet pull llm"),
    } <= found
    assert (run.returncode, "unit.ars" in run.stdout, "appendonly" in run.stdout) == (1, True, True)
    site.kill(site.server)
    down = site.run("doctor", env={"SPEECHFLEET_DEVICE": "cuda:99"})
    assert (down.returncode, re.findall(r"FAIL +(\w+)", down.stdout)) == (3, ["Redis", "device"])


@pytest.mark.slow
def test_pull_leaves_a_worker_nothing_to_fetch_or_convert(site, sample):
    own = {"SPEECHFLEET_DATA_DIR": "fresh", "SPEECHFLEET_UNITS__ASR__MODEL": "openai/whisper-tiny"}
    pulled = site.run(
        "pull", "asr", "align", env=own | {"SPEECHFLEET_UNITS__ALIGN__MODEL": "/no/such/folder"}
    )
    assert (pulled.returncode, re.findall(r"(OK|FAIL) +(\w+)", pulled.stdout)) == (
        1,
        [("OK", "asr"), ("FAIL", "align")],
    )
    made = {path: path.stat().st_mtime for path in site.folder.glob("fresh/models/*/*")}
    site.worker(env=own | {"HF_HUB_OFFLINE": "1"})
    assert words(site.fleet.transcribe(sample).result(60).text)[:3] == words(media.TEXT)[:3]
    assert made == {path: path.stat().st_mtime for path in site.folder.glob("fresh/models/*/*")} != {}
    assert site.run("pull", "asx").returncode == 2


def is_healthy(site, service, env=None):
    env = site.env | service.environment | (env or {})
    return not subprocess.run(service.health_check, env=env, capture_output=True).returncode


@pytest.fixture
def host(tmp_path):
    """A site with no Redis, and with this environment's programs on its PATH, as an image has them."""
    with Site(tmp_path, embedded=True) as site:
        site.env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{site.env['PATH']}"
        yield site


@pytest.mark.slow
def test_compose_services_run_and_pass_their_own_health_checks(host, sample):
    services = compose.services()
    for name, service in services.items():
        assert name != "worker" or not is_healthy(host, service)
        host.spawn(*service.command, log=name, env=service.environment)
    for service in services.values():
        until(lambda service=service: is_healthy(host, service), 60)
    response = httpx2.post(
        f"http://127.0.0.1:{services['gateway'].port}/v1/audio/transcriptions",
        files={"file": sample.read_bytes()},
        headers={"Authorization": f"Bearer {compose.API_KEY}"},
        timeout=90,
    )
    assert words(response.json()["text"]) == words(media.TEXT)
    flower = f"http://127.0.0.1:{services['flower'].port}"
    assert [httpx2.get(flower, auth=each).status_code for each in (None, compose.FLOWER_LOGIN)] == [401, 200]


def test_compose_gateway_passes_its_health_check_with_tls(host):
    services = compose.services()
    certificate = Certificates(host.folder / "tls").own
    tls = {"SPEECHFLEET_GATEWAY__TLS_CERTIFICATE": certificate, "SPEECHFLEET_GATEWAY__TLS_KEY": certificate}
    host.spawn(*services["redis"].command, log="redis")
    host.spawn(*services["gateway"].command, log="gateway", env=services["gateway"].environment | tls)
    until(lambda: is_healthy(host, services["gateway"], tls), 60)
    assert not is_healthy(host, services["gateway"])


def test_compose_publishes_ports_only_on_loopback():
    assert set(re.findall(r"- (\S+):\d+:\d+", compose.FILE.read_text())) == {"127.0.0.1"}


def test_compose_builds_no_image_name_twice_and_gives_workers_the_hubs_token():
    services = yaml.safe_load(compose.FILE.read_text())["services"]
    names = [each.get("image", name) for name, each in services.items() if "build" in each]
    assert len(names) == len(set(names)) == 5
    assert [name for name, each in services.items() if "HF_TOKEN" in each["environment"]] == [
        "worker",
        "worker-gpu",
    ]
