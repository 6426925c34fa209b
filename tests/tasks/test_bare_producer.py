"""Jobs from a program that has only Celery."""

import json
import shutil
import subprocess
import sys
import time
from functools import partial

import pytest
from celery import chord
from celery.exceptions import TaskRevokedError

from rig import media, until, words
from rig.site import captured_events
from speechfleet.store import keys

PRODUCER = """
import json, sys
from celery import Celery

url, audio = sys.argv[1:]
app = Celery(broker=url, backend=url)
try:
    print(json.dumps(app.send_task("speechfleet.transcribe", kwargs={"audio": audio}, queue="unit.asr").get(120)))
except Exception as error:
    print(json.dumps(error.args))
assert not any(name.startswith("speechfleet") for name in sys.modules)
"""


def produce(site, audio):
    return json.loads(subprocess.check_output([sys.executable, "-c", PRODUCER, site.url, str(audio)]))


@pytest.fixture(scope="module")
def app(served):
    return served.producer()


def call(app, queue="unit.echo", **fields):
    return app.signature("speechfleet.call", kwargs=fields, queue=queue)


def settled(app, result):
    """Wait for a task to end, and return its result or its exception."""
    until(lambda: app.backend.get_task_meta(result.id)["status"] != "PENDING")
    return app.backend.get_task_meta(result.id)["result"]


def test_transcript_comes_back_as_plain_json(served, sample):
    result = produce(served, shutil.copy(sample, served.inputs / "a #1 [%20].wav"))
    assert words(result["text"]) == words(media.TEXT)
    assert set(result) == {"model", "warnings", "text", "language", "duration", "segments"}
    assert (served.inputs / "a #1 [%20].wav").exists()


def test_failure_is_a_celery_failure_with_code_and_message(served, sample):
    (served.inputs / "link.wav").symlink_to(sample)
    (served.inputs / "empty.mp3").touch()
    assert produce(served, served.inputs / "link.wav")[0] == "invalid_request"
    code, message = produce(served, served.inputs / "empty.mp3")
    assert code == "bad_audio"
    assert "empty.mp3" in message


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"paylod": 1}, "invalid_request"),
        ({"self": 1}, "invalid_request"),
        ({"loader": "os:system"}, "invalid_request"),
        ({"unit": ["echo"]}, "invalid_request"),
        ({"unit": "asr"}, "invalid_request"),
        ({"payload": b"\xff"}, "invalid_request"),
        ({"metadata": b"\xff"}, "invalid_request"),
        ({"unit": "nope"}, "unknown_unit"),
    ],
)
def test_bad_request_fails_and_has_a_record(served, app, fields, code):
    result = call(app, **fields).delay()
    assert settled(app, result).args[0] == code
    assert json.loads(served.fleet.job(result.id).info().model_dump_json())["error"]["code"] == code


@pytest.mark.parametrize("queue", ["unit.my_unit", "unit.my-unit.high", "unit.my_unit.low"])
def test_every_queue_of_a_unit_is_read(app, queue):
    assert settled(app, call(app, queue, payload=1).apply_async(priority=7))["value"] == 1


def test_chain_and_chord_pass_results_on(app):
    assert settled(app, (call(app, payload=1) | call(app)).delay())["value"]["value"] == 1
    gathered = settled(app, chord([call(app, payload=number) for number in range(5)], app=app)(call(app)))
    assert [each["value"] for each in gathered["value"]] == list(range(5))


def test_failure_reaches_the_end_of_a_chain(app):
    assert settled(app, (call(app, payload={"raise": "x"}) | call(app)).delay()).args[0] == "unit_failed"


@pytest.mark.parametrize("expired", [False, True])
def test_cancelled_or_expired_step_reaches_the_end_of_its_chain(served, app, expired):
    note, go = served.folder / f"began-{expired}", served.folder / f"go-{expired}"
    first = call(app, payload={"note": str(note), "until": str(go)}).set(expires=1e-6 if expired else None)
    last = (first | call(app)).delay()
    if not expired:
        until(note.exists)
        served.fleet.job(last.parent.id).cancel()
        go.touch()
    assert isinstance(settled(app, last), TaskRevokedError)


def test_message_with_a_countdown_is_not_brought_back_before_its_time(served, app):
    result = call(app, payload=1).apply_async(countdown=3600)
    until(lambda: served.redis.zrangebyscore(keys.UNACKED_INDEX, time.time() + 3500, "+inf"))
    assert settled(app, call(app, payload=2).apply_async(countdown=0.1))["value"] == 2
    assert app.backend.get_task_meta(result.id)["status"] == "PENDING"


def test_message_that_is_no_job_stays_out_of_the_log(served, app):
    with app.producer_or_acquire() as producer:
        publish = partial(producer.publish, routing_key="unit.echo")
        publish({"text": "confidential"})
        publish(b"confidential", content_type="application/json", content_encoding="utf-8")
        publish(
            [[], {"text": "confidential"}, {}], headers={"task": "speechfleet.call", "id": "e", "eta": "x"}
        )
    misspelt = app.send_task("speechfleet.speek", kwargs={"text": "confidential"}, queue="unit.echo")
    assert "speechfleet.speek" in str(settled(app, misspelt))
    log = served.log("w1")
    assert log.count("is set aside") == 2
    assert "confidential" not in log


def test_failed_chord_member_stays_out_of_the_log(served, app):
    failed = chord([call(app, payload={"raise": "confidential"})], app=app)(call(app))
    assert "unit_failed" in str(settled(app, failed))
    assert "confidential" not in served.log("w1")


def test_callbacks_go_to_the_users_own_queue(served, app):
    links = {"link": app.signature("mine.done"), "link_error": app.signature("mine.failed")}
    call(app, payload=1).apply_async(**links)
    served.fleet.call("echo", {"raise": "x"}, **links)
    served.fleet.call("echo", 2, **links)
    until(lambda: served.redis.llen("celery") == 3)
    names = [json.loads(message)["headers"]["task"] for message in served.redis.lrange("celery", 0, -1)]
    assert names == ["mine.done", "mine.failed", "mine.done"]


def test_id_that_is_a_number_counts_as_its_text(served, app):
    app.amqp.send_task_message(
        app.amqp.Producer(app.connection()),
        "speechfleet.call",
        app.amqp.as_task_v2(77, "speechfleet.call", (), {"payload": 1}),
        queue="unit.echo",
    )
    until(lambda: "77" in [job.id for job in served.fleet.jobs(state="succeeded")])


def test_message_that_comes_twice_runs_once(served, app):
    for _ in range(2):
        call(app, payload={"note": str(served.folder / "twice")}).apply_async(task_id="twice")
    settled(app, call(app).delay())
    assert len(served.lines("twice")) == 1


def test_events_and_logs_carry_outcomes_but_no_text(served, app):
    with captured_events(app) as events:
        good = call(app, payload="confidential").delay()
        bad = call(app, payload={"raise": "confidential"}).delay()
        wanted = {(good.id, "task-received"), (good.id, "task-succeeded"), (bad.id, "task-failed")}
        until(lambda: wanted <= {(event.get("uuid"), event["type"]) for event in events})
    assert "confidential" not in json.dumps(events) + served.log("w1")


def test_chain_keeps_its_metadata_and_each_record_names_its_file(served, app, sample):
    fields = {"audio": str(shutil.copy(sample, served.inputs / "call 7.wav")), "metadata": {"ticket": 7}}
    first = app.signature("speechfleet.transcribe", kwargs=fields, queue="unit.asr")
    last = (first | call(app) | call(app, then=[{"task": "call", "unit": "echo"}])).delay()
    result = settled(app, last)
    assert result["metadata"] == served.fleet.job(last.id).info().metadata == {"ticket": 7}
    assert "metadata" not in result["then"][0]
    files = [served.fleet.job(each.id).info().file for each in (last.parent.parent, last)]
    assert files == ["call 7.wav", None]
