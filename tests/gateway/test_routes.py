"""The gateway, through OpenAI's own client, plain HTTP, a WebSocket and Chromium. They share one fleet."""

import base64
import http.server
import io
import json
import queue
import re
import shutil
import socket
import subprocess
import sys
import wave
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import unquote

import httpx2
import numpy as np
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from rig import ROOT, media, until, words
from speechfleet.client import render
from speechfleet.store import keys

TEXT = words(media.TEXT)
SECRET = "whsec_c2VjcmV0LW9mLXRoZS10ZXN0cw=="


def pcm(samples):
    return (samples * 32_767).astype("<i2").tobytes()


def raw(front, head, body=b""):
    connection = socket.create_connection(("127.0.0.1", front.port), 30)
    connection.sendall(head.replace("\n", "\r\n").encode() + b"\r\n\r\n" + body)
    return connection


def stored(front):
    return list(front.data.glob("storage/inputs/*/*"))


@pytest.mark.filterwarnings("ignore:deprecated")
def test_transcription_has_each_of_openais_formats(api, sample):
    def ask(format, **options):
        return api.audio.transcriptions.create(
            file=sample, model="whisper-1", response_format=format, **options
        )

    plain, verbose = (
        ask("json"),
        ask("verbose_json", timestamp_granularities=["word", "segment"], language="en"),
    )
    assert (
        words(plain.text)
        == words(ask("text"))
        == words(" ".join(each.word for each in verbose.words))
        == TEXT
    )
    assert (verbose.language, verbose.duration) == (
        "english",
        pytest.approx(len(media.speech()) / media.RATE, 0.01),
    )
    assert 0 <= verbose.segments[0].start < verbose.words[-1].start < verbose.segments[-1].end
    assert re.match(r"1\n00:00:00,\d+ --> ", ask("srt"))
    assert ask("vtt").startswith("WEBVTT\n\n00:00:00.")
    translated = api.audio.translations.create(file=sample, model="asr", response_format="verbose_json")
    assert (translated.task, words(translated.text)[:3]) == ("translate", TEXT[:3])


def test_streamed_and_diarized_text_names_an_enrolled_voice(api, front, sample):
    voice = api.audio.voices.create(name="Ann <b>", audio_sample=sample, consent="given")
    assert {"id": "Ann <b>", "name": "Ann <b>"} in front.http.get("/v1/audio/voices").json()["voices"]
    options = {
        "model": "gpt-4o-transcribe-diarize",
        "response_format": "diarized_json",
        "known_speaker_names": [voice.id],
    }
    whole = api.audio.transcriptions.create(file=sample, chunking_strategy="auto", **options)
    *events, done = api.audio.transcriptions.create(file=sample, stream=True, **options)
    assert "".join(getattr(each, "delta", "") for each in events) == done.text == whole.text
    assert {each.speaker for each in [*whole.segments, *events[1::2]]} == {"Ann <b>"}
    assert [front.http.delete("/v1/audio/voices/ann <B>").status_code for _ in range(2)] == [200, 404]


@pytest.mark.parametrize("format", ["mp3", "opus", "aac", "flac", "wav", "pcm"])
def test_speech_streams_in_each_format_and_marks_alone_are_silence(api, front, format):
    def sound(text):
        create = api.audio.speech.with_streaming_response.create
        with create(model="tts-1", voice="alloy", input=text, response_format=format) as response:
            data = response.read()
        return (
            (np.frombuffer(data, "<i2") / 32_768, 24_000)
            if format == "pcm"
            else media.decode(io.BytesIO(data))
        )

    (said, rate), (silent, its_rate) = sound("Good morning. Hello."), sound(" ...!? ")
    assert len(said) / rate == pytest.approx(
        front.fleet.job(front.fleet.jobs()[0].id).result().duration, abs=0.08
    )
    assert (np.abs(said).max() > 0.5, np.abs(silent).max() < 1e-4, 0.1 < len(silent) / its_rate < 0.3) == (
        True,
    ) * 3


def test_speech_as_events_is_heard_right_and_models_are_listed(api, front):
    asked = {"model": "tts", "voice": {"id": "en_US-ljspeech-medium"}, "response_format": "wav"}
    lines = api.audio.speech.create(input=media.TEXT, stream_format="sse", **asked).text.split("\n\n")[:-1]
    *deltas, done = (json.loads(line.removeprefix("data: ")) for line in lines)
    sound = b"".join(base64.b64decode(each["audio"]) for each in deltas)
    heard = api.audio.transcriptions.create(file=("a.wav", sound), model="asr")
    assert (words(heard.text), done["type"]) == (TEXT, "speech.audio.done")
    assert front.http.get("/v1/audio/models").json() == {
        "models": [{"id": "clone"}, {"id": "tts"}, {"id": "tts-kokoro"}]
    }
    assert {"asr", "echo"} <= {each.id for each in api.models.list()}
    assert api.models.retrieve("whisper-1").kind == "whisper"


def test_errors_have_openais_shapes(api, front, sample):
    listen, speak = api.audio.transcriptions.create, api.audio.speech.create
    for call, kind, code in [
        (lambda: listen(file=("a.mp3", b"no sound"), model="asr"), openai.BadRequestError, "bad_audio"),
        (
            lambda: listen(file=("a.mp3", b"no"), model="asr", stream=True),
            openai.BadRequestError,
            "bad_audio",
        ),
        (lambda: listen(file=sample, model="asx"), openai.NotFoundError, "unknown_unit"),
        (
            lambda: listen(file=sample, model="asr", response_format="doc"),
            openai.BadRequestError,
            "invalid_request",
        ),
        (lambda: speak(model="tts-1", voice="nobody", input="Hi"), openai.BadRequestError, "unknown_voice"),
        (lambda: speak(model="tts-1", voice="alloy", input=""), openai.BadRequestError, "invalid_request"),
        (api.with_options(api_key="wrong").models.list, openai.AuthenticationError, "invalid_api_key"),
    ]:
        with pytest.raises(kind) as caught:
            call()
        assert (caught.value.code, caught.value.type) == (code, "invalid_request_error")
    assert front.http.get("/nowhere").json()["error"]["message"] == "Not Found."


def test_a_jobs_own_fields_work_on_openais_routes(api, front, sample):
    own = {"diarize": "true", "metadata": '{"ticket": 7}', "priority": "low", "max_speakers": "1"}
    create = api.audio.transcriptions.with_raw_response.create
    reply = create(file=sample, model="asr", response_format="srt", extra_body=own)
    job = front.fleet.job(reply.headers["x-request-id"]).info()
    assert ("SPEAKER_00" in reply.text, job.metadata, job.priority) == (True, {"ticket": 7}, "low")
    assert "x-speechfleet-warnings" not in reply.headers
    form = {
        "data": own | {"words": "true", "idempotency_key": "once"},
        "files": {"file": sample.read_bytes()},
    }
    first, again = (front.http.post("/v1/audio/transcriptions", **form) for _ in range(2))
    assert first.headers["x-request-id"] == again.headers["x-request-id"]
    assert {each["speaker"] for each in first.json()["segments"] + first.json()["words"]} == {"SPEAKER_00"}
    said = front.http.post(
        "/v1/audio/speech", json={"input": "Hi", "response_format": "wav", "sample_rate": 8000}
    )
    assert media.decode(io.BytesIO(said.content))[1] == 8000


def test_field_with_no_effect_is_named_and_is_no_error(front, sample):
    data = {
        "redact_pii": "true",
        "temperature": "0.3",
        "priority": "9",
        "split_channels": "true",
        "diarize": "true",
        "é\n": "1",
    }
    replies = [
        front.http.post("/v1/audio/transcriptions", data=data | more, files={"file": sample.read_bytes()})
        for more in ({}, {"response_format": "text"}, {"stream": "true"})
    ]
    named = {"redact_pii", "temperature", "priority", "diarize"}
    for reply in replies:
        assert (reply.status_code, set(reply.headers["x-speechfleet-ignored"].split(",")) > named) == (
            200,
            True,
        )
        assert "option_ignored" in reply.headers["x-speechfleet-warnings"]
    for body in (replies[0].json(), json.loads(replies[2].text.split("data: ")[-1])):
        assert {
            each["message"].split()[0] for each in body["warnings"] if each["code"] == "option_ignored"
        } > named
    said = front.http.post("/v1/audio/speech", json={"input": "Hi", "instructions": "Whisper."})
    assert said.headers["x-speechfleet-ignored"] == "instructions"
    with connect(
        f"ws://127.0.0.1:{front.port}/v1/audio/stream?api_key=right-key&keywords=a&keywords=b&redact_pii=1"
    ) as talk:
        talk.send(pcm(media.speech()))
        talk.send('{"type": "end"}')
        *_, final, _ = map(json.loads, talk)
    assert (final["ignored"], final["warnings"]) == (["redact_pii"], ["option_ignored"])
    assert json.loads(front.redis.hget(keys.record(front.fleet.jobs()[0].id), "order"))["fields"][
        "keywords"
    ] == ["a", "b"]


def test_verbose_json_has_the_models_own_scores(api, front, sample, tmp_path):
    noisy = media.save(
        tmp_path / "a.wav", media.speech() + 0.1 * np.random.default_rng(0).normal(size=len(media.speech()))
    )
    clear, unclear = (
        api.audio.transcriptions.create(file=each, model="asr", response_format="verbose_json").segments[0]
        for each in (sample, noisy)
    )
    assert (unclear.avg_logprob < clear.avg_logprob < 0, 0 < clear.no_speech_prob < 0.5) == (True, True)
    assert "avg_logprob" not in front.fleet.transcribe(sample).result(60).model_dump_json()


def test_speaker_is_named_by_a_reference_that_comes_with_the_request_and_then_goes(api, front, sample):
    before = set(front.data.glob("storage/outputs/*"))
    options = {
        "model": "gpt-4o-transcribe-diarize",
        "response_format": "diarized_json",
        "known_speaker_names": ["agent"],
    }
    url = f"data:audio/wav;base64,{base64.b64encode(sample.read_bytes()).decode()}"
    heard = api.audio.transcriptions.create(file=sample, known_speaker_references=[url], **options)
    assert {each.speaker for each in heard.segments} == {"agent"}
    until(lambda: set(front.data.glob("storage/outputs/*")) <= before)
    for wrong in ([url, url], ["/etc/hosts"], ["data:audio/wav;base64,bm8="]):
        with pytest.raises(openai.BadRequestError):
            api.audio.transcriptions.create(file=sample, known_speaker_references=wrong, **options)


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
    jobs, seen, after = (
        [site.fleet.call("echo") if number % 3 else site.fleet.speak("Hi") for number in range(25)],
        [],
        "",
    )
    for job in jobs[::2]:
        job.cancel()
    while after is not None:
        page = site.http.get("/v1/jobs", params={"limit": 5, "after": after}).json()
        seen, after = seen + [each["id"] for each in page["jobs"]], page["next"]
        site.fleet.job(seen[-1]).delete()
        site.fleet.call("echo")
    assert (seen, page["has_more"]) == ([job.id for job in reversed(jobs)], False)
    assert site.http.get("/v1/jobs", params={"limit": 1, "after": seen[0]}).json()["jobs"][0]["id"] == seen[1]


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
    assert (figure("queue_device_seconds"), figure("unit_jobs_open")) == (
        pytest.approx(20 * row.device_seconds, 0.01),
        20,
    )


def test_align_times_a_text(front, sample):
    found = front.http.post(
        "/v1/align", data={"text": media.TEXT}, files={"file": sample.read_bytes()}
    ).json()
    assert [word["word"] for segment in found["segments"] for word in segment["words"]] == media.TEXT.split()


def test_every_route_but_health_and_the_shell_wants_a_key_before_its_body(front):
    paths = front.http.get("/openapi.json").json()["paths"] | {"/openapi.json": ["get"], "/": ["get"]}
    for path, method in ((path, method) for path, methods in paths.items() for method in methods):
        head = f"{method.upper()} {re.sub('[{}]', '', path)} HTTP/1.1\nHost: a\nContent-Length: 99"
        with raw(front, head) as connection:
            assert connection.recv(12)[-3:] == (b"200" if path in ("/", "/healthz", "/readyz") else b"401"), (
                path
            )
    with (
        pytest.raises(InvalidStatus, match="401"),
        connect(f"ws://127.0.0.1:{front.port}/v1/audio/stream?api_key=x"),
    ):
        pass


def test_large_upload_streams_to_storage_up_to_the_limit_and_leaves_nothing(api, front, tmp_path):
    path = media.save(tmp_path / "a.wav", np.append(media.speech(), media.silence(40)))
    before, head = stored(front), "POST /v1/audio/transcriptions HTTP/1.1\nHost: a\nX-Api-Key: right-key\n"
    head += "Content-Type: multipart/form-data; boundary=b\nContent-Length: "
    assert words(api.audio.transcriptions.create(file=path, model="asr").text) == TEXT
    with pytest.raises(openai.NotFoundError):
        api.audio.transcriptions.create(file=path, model="asx")
    with raw(front, f"{head}{10**10}") as connection:
        assert connection.recv(12)[-3:] == b"413"
    start = b'--b\r\nContent-Disposition: form-data; name="file"; filename="../a.wav"\r\n\r\n'
    for size in (2_000_000, 3_000_001):
        with raw(front, f"{head}{4_000_000}", start + bytes(size)) as connection:
            assert (
                until(lambda: stored(front) != before) if size < 3e6 else connection.recv(12)[-3:] == b"413"
            )
        until(lambda: stored(front) == before, 5)


@pytest.mark.parametrize("stream", ["false", "true"])
def test_caller_that_hangs_up_cancels_its_job(front, sample, stream):
    form = {"data": {"model": "idle", "stream": stream}, "files": {"file": sample.read_bytes()}}
    with pytest.raises(httpx2.ReadTimeout):
        front.http.post("/v1/audio/transcriptions", timeout=1.5, **form)
    until(lambda: front.fleet.jobs(unit="idle") and not front.fleet.jobs(unit="idle", state="queued"), 5)


def test_caller_that_leaves_a_stream_of_speech_cancels_its_job(api, front):
    with api.audio.speech.with_streaming_response.create(
        model="tts", voice="nova", input="Go on. " * 500
    ) as response:
        assert next(response.iter_bytes())
    until(lambda: front.fleet.job(response.headers["x-request-id"]).state == "cancelled", 10)


def test_jobs_are_taken_shown_cancelled_and_erased(front, sample):
    def ended(response):
        assert response.status_code == 202
        return until(lambda: (job := front.http.get(response.headers["location"]).json())["ended"] and job)

    form = {
        "data": {"words": "true", "metadata": '{"n": 1}', "idempotency_key": "k"},
        "files": {"file": sample.read_bytes()},
    }
    heard, again = (ended(front.http.post("/v1/jobs", **form)) for _ in range(2))
    assert (words(heard["result"]["text"]), heard["metadata"], again["id"]) == (TEXT, {"n": 1}, heard["id"])
    said = ended(front.http.post("/v1/jobs", json={"task": "speak", "text": "Hello."}))["result"]
    with wave.open(io.BytesIO(front.http.get(said["audio"]).content)) as file:
        assert file.getnframes() / file.getframerate() == pytest.approx(said["duration"], abs=0.001)
    waiting = front.http.post("/v1/jobs", data={"unit": "idle"}, files=form["files"]).headers["location"]
    assert [front.http.delete(waiting).json().get("state") for _ in range(3)] == [
        "cancelled",
        "cancelled",
        None,
    ]


def test_job_whose_id_is_not_ascii_gives_its_audio(front):
    front.producer().send_task(
        "speechfleet.speak", kwargs={"text": "Hi."}, queue="unit.tts", task_id="речь 1"
    )
    until(lambda: front.redis.exists(keys.result("речь 1")), 60)
    reply = front.http.get(front.http.get("/v1/jobs/речь 1").json()["result"]["audio"])
    assert (reply.content[:4], unquote(reply.headers["x-request-id"])) == (b"RIFF", "речь 1")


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
    api.webhooks.verify_signature(body, headers, secret=SECRET)
    event = json.loads(body)
    assert (path, first["webhook-id"]) == ("/hooks?a=1", headers["webhook-id"])
    assert (event["type"], event["data"]["id"], event["data"]["result"]["value"]) == (
        "job.succeeded",
        job_id,
        "é",
    )
    until(lambda: not front.redis.exists(keys.WEBHOOKS, keys.OUTBOX))


def test_dictation_gives_partial_then_final_text_urgently_and_holds_its_unit(front):
    sound, url = pcm(media.speech()), f"ws://127.0.0.1:{front.port}/v1/audio/stream?api_key=right-key"
    with connect(f"{url}&language=en") as talk:
        talk.send(sound[:64_001])
        partial = json.loads(talk.recv(60))
        assert (partial["type"], words(partial["text"])[0], front.fleet.status().holds) == (
            "partial",
            TEXT[0],
            ["asr"],
        )
        talk.send(b"")
        talk.send(sound[64_001:])
        talk.send('{"type": "end"}')
        *messages, done = map(json.loads, talk)
    finals = [each for each in messages if each["type"] == "final"]
    assert (words(" ".join(each["text"] for each in finals))[-6:], done) == (TEXT[-6:], {"type": "done"})
    assert front.fleet.jobs()[0].priority == "high"
    until(lambda: not front.fleet.status().holds)
    for wrong in ("model=asx", "model=tts", "sample_rate=1", "language=Klingon"):
        with connect(f"{url}&{wrong}") as talk:
            assert json.loads(talk.recv(10))["type"] == "error"


def test_dictation_example_prints_what_is_said(front, sample):
    command = [
        sys.executable,
        ROOT / "examples/dictate.py",
        "--url",
        f"ws://127.0.0.1:{front.port}/v1/audio/stream",
    ]
    printed = subprocess.check_output(
        command, input=pcm(media.speech()), env=front.env | {"API_KEY": "right-key"}
    )
    assert words(printed.decode()) == TEXT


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


def test_status_has_no_metadata(front):
    front.fleet.call("echo", 1, metadata={"is": "confidential"}).result(60)
    assert "confidential" not in front.http.get("/v1/status").text


def test_with_no_keys_only_this_machine_calls_and_a_full_fleet_says_429(site, sample):
    exposed = site.run("gateway", "--host", "0.0.0.0")
    assert (exposed.returncode, "needs keys" in exposed.stderr) == (2, True)
    site.gateway(
        env={"SPEECHFLEET_ADMISSION__MAX_ACTIVE": "1", "SPEECHFLEET_ADMISSION__TIMEOUT_SECONDS": "0"}
    )
    foreign = [
        {"Origin": "http://shop.example"},
        {"Origin": "null"},
        {"Host": "shop.example"},
        {"Sec-Fetch-Site": "cross-site"},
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
    assert (first.status_code, second.status_code, second.headers["retry-after"]) == (202, 429, "2")
    assert 'speechfleet_refusals_total{unit="echo"} 1.0' in site.http.get("/metrics").text
    site.kill(site.server)
    assert [site.http.get(path).status_code for path in ("/healthz", "/readyz")] == [200, 503]
    assert "speechfleet_redis_up 0.0" in site.http.get("/metrics").text
    assert "Traceback" not in site.log("gateway")


def test_gateway_that_is_stopped_answers_503_and_cancels_the_jobs_that_it_waited_for(site):
    process = site.gateway()
    with ThreadPoolExecutor() as callers:
        reply = callers.submit(site.http.post, "/v1/audio/speech", json={"input": "Hi", "speed": None})
        until(site.fleet.jobs)
        process.terminate()
    assert (reply.result().status_code, process.wait(30), site.fleet.jobs()[0].state) == (503, 0, "cancelled")
    assert "Traceback" not in site.log("gateway")
