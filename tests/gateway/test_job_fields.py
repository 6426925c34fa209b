"""A job's own fields on other protocols' routes, and the fields that have no effect."""

import io
import json

import pytest
from websockets.sync.client import connect

from rig import media


def test_a_jobs_own_fields_work_on_openais_routes(api, front, sample):
    own = {"diarize": "true", "metadata": '{"ticket": 7}', "priority": "low", "max_speakers": "1"}
    create = api.audio.transcriptions.with_raw_response.create
    reply = create(file=sample, model="asr", response_format="srt", extra_body=own)
    job = front.fleet.job(reply.headers["x-request-id"]).info()
    assert "SPEAKER_00" in reply.text
    assert job.metadata == {"ticket": 7}
    assert job.priority == "low"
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
        "redact_pii": "false",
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
        assert reply.status_code == 200
        assert set(reply.headers["x-speechfleet-ignored"].split(",")) > named
        assert "option_ignored" in reply.headers["x-speechfleet-warnings"]
    for body in (replies[0].json(), json.loads(replies[2].text.split("data: ")[-1])):
        assert {
            each["message"].split()[0] for each in body["warnings"] if each["code"] == "option_ignored"
        } > named
    said = front.http.post("/v1/audio/speech", json={"input": "Hi", "instructions": "Whisper."})
    assert said.headers["x-speechfleet-ignored"] == "instructions"
    with connect(
        f"ws://127.0.0.1:{front.port}/v1/audio/stream?api_key=right-key&keywords=a&keywords=b&redact_pii=0"
    ) as talk:
        talk.send((media.speech() * 32_767).astype("<i2").tobytes())
        talk.send('{"type": "end"}')
        *_, final, _ = map(json.loads, talk)
    assert final["ignored"] == ["redact_pii"]
    assert final["warnings"] == ["option_ignored"]


@pytest.mark.parametrize(
    "fields",
    [
        {"redaction": "all"},
        {"redact_pii": "all"},
        {"Redact": "all"},
        {"redcat": "all"},
        {"pii_policies": "credit_card_number"},
        {**{f"field{number}": "1" for number in range(30)}, "redaction": "all"},
        {"then": '{"task": "transcribe", "redact": "cards"}'},
    ],
)
def test_redaction_that_is_asked_for_wrongly_is_refused(front, sample, fields):
    reply = front.http.post("/v1/audio/transcriptions", data=fields, files={"file": sample.read_bytes()})
    assert reply.status_code == 400
    assert "redact" in reply.json()["error"]["message"]


@pytest.mark.parametrize("route", ["/v1/audio/transcriptions", "/v1/jobs"])
def test_redact_in_an_uploads_query_is_refused(front, sample, route):
    assert front.http.post(f"{route}?redact=all", files={"file": sample.read_bytes()}).status_code == 400
