"""A gateway of several processes behaves as one."""

import json
import re
import subprocess
import sys
from contextlib import ExitStack

import httpx2
import psutil
import pytest
from websockets.sync.client import connect

from rig import until
from rig.site import SPEECHFLEET, UNITS, Site

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's SO_REUSEPORT")

TABLES = f"""{UNITS}
    [gateway]
    processes = 2
    [gateway.keys]
    team = {{ key = "team", max_sessions = 20 }}
    ops = {{ key = "ops", admin = true }}
"""


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path, tables=TABLES) as site:
        site.server = site.gateway("ops")
        until(lambda: site.log("gateway").count("The gateway is at") == 2)
        site.children = psutil.Process(site.server.pid).children()
        yield site


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_processes_share_the_port_a_keys_session_quota_and_the_count_of_responses(site):
    def first_event():
        session = stack.enter_context(connect(f"ws://127.0.0.1:{site.port}/v1/realtime?api_key=team"))
        return json.loads(session.recv(30))

    def serves_a_client(process):
        return any(each.laddr.port == site.port and each.raddr for each in process.net_connections("tcp"))

    with ExitStack() as stack:
        assert {first_event()["type"] for _ in range(20)} == {"session.created"}
        assert [serves_a_client(child) for child in site.children] == [True, True]
        assert first_event()["error"]["code"] == "quota_exceeded"

    with httpx2.Client(base_url=site.base, headers={"Connection": "close"}) as stranger:
        assert {stranger.get("/v1/jobs").status_code for _ in range(20)} == {401}
    assert re.findall(r'responses_total{status="401"} (.*)', site.http.get("/metrics").text) == ["20.0"]


def test_second_gateway_is_refused_the_port_and_sigterm_stops_every_process(site):
    command = [SPEECHFLEET, "gateway", "--port", str(site.port), "--processes", "2"]
    second = subprocess.run(command, env=site.env, capture_output=True, text=True, timeout=60)
    assert "can't listen" in second.stderr
    site.server.terminate()
    assert site.server.wait(30) == 0
    assert not any(map(is_alive, site.children))
    assert "Traceback" not in site.log("gateway")


def test_gateway_fails_as_a_whole_when_one_process_dies(site):
    site.children[0].kill()
    assert site.server.wait(30) != 0
    assert "one of its processes ended" in site.log("gateway")
    assert not any(map(is_alive, site.children))


def test_processes_end_when_their_parent_is_killed(site):
    site.server.kill()
    until(lambda: not any(map(is_alive, site.children)))
