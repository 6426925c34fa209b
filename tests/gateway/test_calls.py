"""A gateway's calls are shared between keys, and no session keeps one, or its memory, for nothing."""

import json
import selectors
import socket
from contextlib import ExitStack

import psutil
import pytest
from websockets.sync.client import connect

from rig import until
from rig.site import UNITS, Site
from speechfleet.gateway.calls import MAX_CALLS
from speechfleet.host.open_files import allow_open_files

CALL = {"task": "call", "unit": "echo"}
TABLES = f"""{UNITS}
    [gateway.keys]
    greedy = {{ key = "greedy" }}
    other = {{ key = "other" }}
    ops = {{ key = "ops", admin = true }}
"""


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path, tables=TABLES) as site:
        yield site


def test_key_that_fills_the_gateway_leaves_room_for_others_and_can_cancel(site):
    def post(key, path="/v1/jobs", body=CALL):
        return site.http.post(path, json=body, headers={"X-API-Key": key})

    site.gateway()
    job_id = post("greedy").json()["id"]
    with ExitStack() as stack:
        answers = stack.enter_context(selectors.DefaultSelector())
        for _ in range(MAX_CALLS + 1):
            stalled = stack.enter_context(socket.create_connection(("127.0.0.1", site.port), 30))
            answers.register(stalled, selectors.EVENT_READ)
            stalled.sendall(
                b"POST /v1/jobs HTTP/1.1\r\nHost: a\r\nX-API-Key: greedy\r\nContent-Length: 9\r\n\r\n{"
            )
        assert [key.fileobj.recv(12)[-3:] for key, _ in answers.select(30)] == [b"429"]
        assert [post(key).status_code for key in ("other", "ops")] == [202, 202]
        assert post("ops", "/model/unload", {}).status_code == 200
        assert post("greedy", f"/v1/jobs/{job_id}/cancel").json()["cancelled"]


def test_many_waits_of_one_key_leave_another_key_its_own_connections_to_redis(site):
    def wait_for_new_job(key, count):
        job_id = site.http.post("/v1/jobs", json=CALL, headers={"X-API-Key": key}).json()["id"]
        request = f"GET /v1/jobs/{job_id}?wait=60 HTTP/1.1\r\nHost: a\r\nX-API-Key: {key}\r\n\r\n"
        for _ in range(count):
            stack.enter_context(socket.create_connection(("127.0.0.1", site.port), 30)).sendall(
                request.encode()
            )

    allow_open_files(2_000)
    site.gateway()
    with ExitStack() as stack:
        wait_for_new_job("greedy", 600)
        wait_for_new_job("other", 20)
        until(lambda: site.redis.info("clients")["blocked_clients"] > 512)


@pytest.mark.parametrize("route", ["audio/stream", "realtime"])
def test_idle_session_is_told_and_closed(site, route):
    site.gateway(env={"SPEECHFLEET_GATEWAY__SESSION_IDLE_SECONDS": "1"})
    with connect(f"ws://127.0.0.1:{site.port}/v1/{route}?api_key=other") as session:
        events = (json.loads(session.recv(30)) for _ in range(2))
        assert next(each for each in events if each["type"] == "error")["error"]["code"] == "request_timeout"
        until(lambda: session.close_code)


def test_finished_sessions_give_their_memory_back(site):
    def resident_after(count):
        for _ in range(count):
            with connect(f"ws://127.0.0.1:{site.port}/v1/audio/stream?api_key=other") as session:
                session.send(bytes(3_200))
                session.send('{"type": "end"}')
                assert json.loads(session.recv(30)) == {"type": "done"}
        return gateway.memory_info().rss

    gateway = psutil.Process(site.gateway().pid)
    before = resident_after(20)
    assert resident_after(100) - before < 30 * 2**20
