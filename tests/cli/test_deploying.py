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

from rig import ROOT, media, until, words
from rig.site import Site, free_port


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


@pytest.mark.slow
def test_compose_services_run_and_pass_their_own_health_checks(tmp_path, sample):
    ports = {own: str(free_port()) for own in ("6379", "8470", "5555")}
    secrets = {"REDIS_PASSWORD": "sesame", "API_KEYS": "key", "FLOWER_BASIC_AUTH": "ann:word", "HF_TOKEN": ""}
    text = (ROOT / "docker-compose.yaml").read_text()
    assert set(re.findall(r"- (\S+):\d+:\d+", text)) == {"127.0.0.1"}
    text = re.sub(r"\$\{(\w+).*?\}", lambda found: secrets[found[1]], text).replace("$$", "$")
    text = re.sub("|".join(ports), lambda found: ports[found[0]], text)
    services = yaml.safe_load(text.replace("@redis:", "@127.0.0.1:").replace("0.0.0.0", "127.0.0.1"))[
        "services"
    ]
    del services["worker-gpu"]
    beside = {"redis": ["--bind", "127.0.0.1", "--port", ports["6379"]]}
    beside |= {"gateway": ["--port", ports["8470"]], "flower": ["--port", ports["5555"]]}
    with Site(tmp_path, embedded=True) as site:
        site.env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{site.env['PATH']}"

        def is_healthy(service):
            kind, *command = service["healthcheck"]["test"]
            command = (
                command
                if kind == "CMD"
                else ["sh", "-c", command[0].replace("-cli", f"-cli -p {ports['6379']}")]
            )
            return not subprocess.run(
                command, env=site.env | service["environment"], capture_output=True
            ).returncode

        for name, service in services.items():
            assert name != "worker" or not is_healthy(service)
            site.spawn(*service["command"], *beside.get(name, ()), log=name, env=service["environment"])
        for service in services.values():
            until(lambda service=service: is_healthy(service), 60)
        url = f"http://127.0.0.1:{ports['8470']}/v1/audio/transcriptions"
        response = httpx2.post(
            url, files={"file": sample.read_bytes()}, headers={"Authorization": "Bearer key"}, timeout=90
        )
        assert words(response.json()["text"]) == words(media.TEXT)
        assert [
            httpx2.get(f"http://127.0.0.1:{ports['5555']}", auth=each).status_code
            for each in (None, ("ann", "word"))
        ] == [401, 200]


def test_compose_builds_no_image_name_twice_and_gives_workers_the_hubs_token():
    services = yaml.safe_load((ROOT / "docker-compose.yaml").read_text())["services"]
    names = [each.get("image", name) for name, each in services.items() if "build" in each]
    assert len(names) == len(set(names)) == 5
    assert [name for name, each in services.items() if "HF_TOKEN" in each["environment"]] == [
        "worker",
        "worker-gpu",
    ]
