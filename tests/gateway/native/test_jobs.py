"""The routes under /v1/jobs."""

import io
import shutil
import wave
from urllib.parse import unquote

import pytest

from rig import media, until, words
from speechfleet.client import render
from speechfleet.store import keys

TEXT = words(media.TEXT)


def test_jobs_are_taken_shown_cancelled_and_erased(front, sample):
    def ended(response):
        assert response.status_code == 202
        return until(lambda: (job := front.http.get(response.headers["location"]).json())["ended"] and job)

    form = {
        "data": {"words": "true", "metadata": '{"n": 1}', "idempotency_key": "k"},
        "files": {"file": sample.read_bytes()},
    }
    transcribed, again = (ended(front.http.post("/v1/jobs", **form)) for _ in range(2))
    assert words(transcribed["result"]["text"]) == TEXT
    assert transcribed["metadata"] == {"n": 1}
    assert again["id"] == transcribed["id"]
    said = ended(front.http.post("/v1/jobs", json={"task": "speak", "text": "Hello."}))["result"]
    with wave.open(io.BytesIO(front.http.get(said["audio"]).content)) as file:
        assert file.getnframes() / file.getframerate() == pytest.approx(said["duration"], abs=0.001)
    waiting = front.http.post("/v1/jobs", data={"unit": "idle"}, files=form["files"]).headers["location"]
    assert [front.http.delete(waiting).json().get("state") for _ in range(3)] == [
        "cancelled",
        "cancelled",
        None,
    ]


def test_job_is_given_in_each_format_by_the_start_of_its_id(front, sample):
    job, waiting = front.fleet.transcribe(sample, words=True), front.fleet.transcribe(sample, unit="idle")
    for format in ("srt", "vtt", "text", "tsv"):
        reply = front.http.get(f"/v1/jobs/{job.id[:8]}", params={"format": format, "wait": 60})
        assert reply.text == render(job.result(), format)
    asked = [(job, "rttm"), (job, "doc"), (waiting, "srt")]
    assert [front.http.get(f"/v1/jobs/{each.id}?format={format}").status_code for each, format in asked] == [
        400,
        400,
        409,
    ]
    waiting.cancel()


def test_pages_have_each_job_once_while_jobs_come_and_go(site):
    site.gateway()
    jobs = [site.fleet.call("echo") if number % 3 else site.fleet.speak("Hi") for number in range(25)]
    seen, after = [], ""
    for job in jobs[::2]:
        job.cancel()
    while after is not None:
        page = site.http.get("/v1/jobs", params={"limit": 5, "after": after}).json()
        seen, after = seen + [each["id"] for each in page["jobs"]], page["next"]
        site.fleet.job(seen[-1]).delete()
        site.fleet.call("echo")
    assert seen == [job.id for job in reversed(jobs)]
    assert not page["has_more"]
    assert site.http.get("/v1/jobs", params={"limit": 1, "after": seen[0]}).json()["jobs"][0]["id"] == seen[1]


def test_job_whose_id_is_not_ascii_gives_its_audio(front):
    front.producer().send_task(
        "speechfleet.speak", kwargs={"text": "Hi."}, queue="unit.tts", task_id="речь 1"
    )
    until(lambda: front.redis.exists(keys.result("речь 1")), 60)
    reply = front.http.get(front.http.get("/v1/jobs/речь 1").json()["result"]["audio"])
    assert reply.content[:4] == b"RIFF"
    assert unquote(reply.headers["x-request-id"]) == "речь 1"


def test_caller_names_no_path_and_no_unlisted_webhook(front, sample):
    inside, hooks = shutil.copy(sample, front.inputs), f"http://127.0.0.1:{front.hook_port}/hooks"
    specs = [{"audio": each} for each in (inside, f"file://{inside}", "inputs/sample.wav", hooks, [inside])]
    specs += [
        {"task": "call", "unit": "echo", "webhook": hooks + each}
        for each in ("2", "/../x", "/%2e%2e/x", "/%252e%252e/x", "/..;/x", "/..%3b/x", "/ x")
    ]
    before = front.fleet.jobs(limit=1)
    assert {front.http.post("/v1/jobs", json=each).status_code for each in specs} == {400}
    assert front.http.post("/v1/audio/transcriptions", files={"file": (None, inside)}).status_code == 400
    assert front.fleet.jobs(limit=1) == before
