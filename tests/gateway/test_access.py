"""Who may call the gateway at all, with keys set and without. test_rights.py has what each key may do."""

import re

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect


def test_every_route_but_health_and_the_page_needs_a_key_before_its_body(front, send_raw):
    paths = front.http.get("/openapi.json").json()["paths"] | {"/openapi.json": ["get"], "/": ["get"]}
    for path, methods in paths.items():
        expected = b"200" if path in ("/", "/healthz", "/readyz") else b"401"
        for method in methods:
            head = f"{method.upper()} {re.sub('[{}]', '', path)} HTTP/1.1\nHost: a\nContent-Length: 99"
            with send_raw(head) as connection:
                assert connection.recv(12)[-3:] == expected, path
    with (
        pytest.raises(InvalidStatus, match="401"),
        connect(f"ws://127.0.0.1:{front.port}/v1/audio/stream?api_key=x"),
    ):
        pass


def test_with_no_keys_only_this_machine_calls_and_a_full_fleet_says_429(site, sample):
    exposed = site.run("gateway", "--host", "0.0.0.0")
    assert exposed.returncode == 2
    assert "needs keys" in exposed.stderr
    site.gateway(
        env={"SPEECHFLEET_ADMISSION__MAX_ACTIVE": "1", "SPEECHFLEET_ADMISSION__TIMEOUT_SECONDS": "0"}
    )
    foreign = [
        {"Origin": "http://shop.example"},
        {"Origin": "null"},
        {"Host": "shop.example"},
        {"Sec-Fetch-Site": "cross-site"},
        {"X-Forwarded-For": "192.0.2.1"},
        {"Forwarded": "for=192.0.2.1"},
        {"X-Real-IP": "192.0.2.1"},
    ]
    assert {site.http.get("/v1/status", headers=each).status_code for each in foreign} == {403}
    with (
        pytest.raises(InvalidStatus, match="403"),
        connect(f"ws://127.0.0.1:{site.port}/v1/audio/stream", origin="http://a.example"),
    ):
        pass
    first, second = (
        site.http.post("/v1/jobs", json={"task": "call", "unit": "echo"}, headers={"Origin": site.base})
        for _ in range(2)
    )
    assert first.status_code == 202
    assert second.status_code == 429
    assert second.headers["retry-after"] == "2"
    assert 'speechfleet_refusals_total{unit="echo"} 1.0' in site.http.get("/metrics").text
    site.kill(site.server)
    assert [site.http.get(path).status_code for path in ("/healthz", "/readyz")] == [200, 503]
    assert "speechfleet_redis_up 0.0" in site.http.get("/metrics").text
    assert "Traceback" not in site.log("gateway")


def test_named_key_names_only_urls_within_its_own_roots_and_the_workers(site):
    bucket = "https://audio.example"
    site.gateway(
        env={
            "SPEECHFLEET_INPUT_ROOTS": bucket,
            "SPEECHFLEET_GATEWAY__KEYS__A__KEY": "a",
            "SPEECHFLEET_GATEWAY__KEYS__A__INPUT_ROOTS": f"{bucket}/a,https://other.example",
            "SPEECHFLEET_GATEWAY__KEYS__NEW__KEY": "new",
        }
    )
    urls = [
        f"{bucket}/a/1.wav",
        f"{bucket}/ab/1.wav",
        f"{bucket}/a/../b/1.wav",
        "https://other.example/1.wav",
    ]
    for key, roots, statuses in (("a", [f"{bucket}/a"], [202, 400, 400, 400]), ("new", [], [400] * 4)):
        headers = {"X-API-Key": key}
        replies = [site.http.post("/v1/jobs", json={"audio": url}, headers=headers) for url in urls]
        assert [each.status_code for each in replies] == statuses
        assert site.http.get("/v1/config", headers=headers).json()["input_roots"] == roots
