"""Each end of a job gets its webhook, whatever is done to the job afterwards."""

import http.server
import json
import queue
import threading

import pytest
from standardwebhooks import Webhook

from rig import until
from rig.receiver import SECRET, Receiver
from speechfleet.store import keys


@pytest.fixture
def receiver(site):
    receiver = site.closing(Receiver())
    receiver.gateway = site.gateway(env=receiver.env)
    return receiver


def post(site, receiver, payload=None):
    spec = {"task": "call", "unit": "echo", "payload": payload, "webhook": receiver.url}
    return site.fleet.job(site.http.post("/v1/jobs", json=spec).json()["id"])


def test_receiver_that_retries_before_it_answers_gets_the_next_webhook(site, receiver):
    def retry(event):
        if event["type"] == "job.failed":
            (site.folder / "mended").touch()
            (job := site.fleet.job(event["data"]["id"])).retry()
            job.result(30)

    receiver.on_event = retry
    site.worker()
    job = post(site, receiver, {"needs": "mended"})
    until(lambda: len(receiver.events) == 2 and not site.redis.exists(keys.OUTBOX, keys.WEBHOOKS))
    assert receiver.types(job.id) == ["job.failed", "job.succeeded"]
    assert receiver.events[0]["id"] != receiver.events[1]["id"]


def test_webhook_outlasts_a_retry_or_a_delete_and_then_leaves_nothing(site, receiver):
    done, retried, waiting = (post(site, receiver, each) for each in ("é", {"raise": "x"}, {"until": "go"}))
    site.kill(receiver.gateway)
    site.worker()
    until(lambda: waiting.state == "running")
    retried.retry()
    for job in (done, retried, waiting):
        job.delete()
    (site.folder / "go").touch()
    site.gateway(env=receiver.env)
    until(lambda: not site.leftovers(done.id, retried.id, waiting.id))
    assert [sorted(receiver.types(job.id)) for job in (done, retried, waiting)] == [
        ["job.succeeded"],
        ["job.cancelled", "job.failed"],
        ["job.cancelled"],
    ]
    assert "é" in [(each["data"]["result"] or {}).get("value") for each in receiver.events]


def test_secret_of_any_text_verifies_as_the_manual_says(site, receiver):
    post(site, receiver).cancel()
    body, headers = until(lambda: receiver.requests)[0]
    assert Webhook(SECRET.encode()).verify(body, headers)["type"] == "job.cancelled"


def test_webhook_is_signed_and_retried_and_follows_no_redirect(api, front):
    calls, statuses = queue.Queue(), iter([307, 204])

    class Receiver(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            calls.put((self.path, self.rfile.read(int(self.headers["content-length"])), dict(self.headers)))
            self.send_response(next(statuses))
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", front.hook_port), Receiver) as server:
        spec = {
            "task": "call",
            "unit": "echo",
            "payload": "é",
            "webhook": f"http://127.0.0.1:{front.hook_port}/hooks?a=1",
        }
        job_id, server.timeout = front.http.post("/v1/jobs", json=spec).json()["id"], 30
        for _ in range(2):
            server.handle_request()
    (_, _, first), (path, body, headers) = calls.get_nowait(), calls.get_nowait()
    api.webhooks.verify_signature(body, headers, secret=front.webhook_secret)
    event = json.loads(body)
    assert path == "/hooks?a=1"
    assert first["webhook-id"] == headers["webhook-id"]
    assert event["type"] == "job.succeeded"
    assert event["data"]["id"] == job_id
    assert event["data"]["result"]["value"] == "é"
    until(lambda: not front.redis.exists(keys.WEBHOOKS, keys.OUTBOX))


@pytest.fixture
def teams(site):
    """Two receivers, each granted to the key of its name, and a key that is granted nothing."""
    receivers = {name: site.closing(Receiver()) for name in ("a", "b")}
    env = receivers["a"].env | {"SPEECHFLEET_GATEWAY__KEYS__NEW__KEY": "new"}
    for name, receiver in receivers.items():
        settings = {"KEY": name, "WEBHOOK_PREFIXES": receiver.url, "WEBHOOK_SECRET": f"secret of {name}"}
        env |= {f"SPEECHFLEET_GATEWAY__KEYS__{name.upper()}__{key}": settings[key] for key in settings}
    site.gateway(env=env)
    return receivers


def post_as(site, key, receiver):
    spec = {"task": "call", "unit": "echo", "webhook": receiver.url}
    return site.http.post("/v1/jobs", json=spec, headers={"X-API-Key": key})


def test_key_reaches_only_its_own_receivers_and_signs_with_its_own_secret(site, teams):
    assert [post_as(site, key, teams["a"]).status_code for key in ("b", "new", "a")] == [400, 400, 202]
    site.http.post("/v1/jobs/cancel", headers={"X-API-Key": "a"})
    body, headers = until(lambda: teams["a"].requests)[0]
    assert Webhook(b"secret of a").verify(body, headers)["data"]["owner"] == "a"


def test_receiver_that_hangs_holds_up_only_its_own_events(site, teams):
    woken = threading.Event()
    teams["a"].on_event = lambda event: woken.wait(60)
    for key, count in (("a", 300), ("b", 1)):
        for _ in range(count):
            post_as(site, key, teams[key])
        site.http.post("/v1/jobs/cancel", headers={"X-API-Key": key})
    until(lambda: teams["b"].events)
    assert len(teams["a"].events) < 100
    woken.set()
    until(lambda: len({each["id"] for each in teams["a"].events}) == 300)
    until(lambda: not site.redis.exists(keys.OUTBOX, keys.RECEIVERS))
