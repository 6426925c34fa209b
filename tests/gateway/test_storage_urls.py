"""No response shows where the fleet stores its speech."""

from speechfleet.contract.results import Speech, Transcript
from speechfleet.contract.status import JobInfo
from speechfleet.gateway.openai.extensions import steps_and_warnings
from speechfleet.gateway.storage_urls import hide_in_result, public_record

ROUTE = "/v1/jobs/a%2Fb/audio"


def transcript_with_speech():
    speech = Speech(audio="s3://user:secret@bucket/a.wav", duration=1, sample_rate=24_000, format="wav")
    return Transcript(text="Hello", segments=[], then=[speech])


def test_result_gives_the_audio_route_for_a_steps_speech():
    result = transcript_with_speech()
    hide_in_result(result, "a/b")
    assert result.model_dump()["then"][0]["audio"] == ROUTE


def test_record_gives_the_audio_route_for_a_steps_speech():
    result = transcript_with_speech().model_dump()
    info = JobInfo(
        id="a/b",
        task="speechfleet.transcribe",
        unit="asr",
        priority="normal",
        state="succeeded",
        result=result,
    )
    assert public_record(info)["result"]["then"][0]["audio"] == ROUTE


def test_openais_responses_give_the_audio_route_for_a_steps_speech():
    assert steps_and_warnings(transcript_with_speech(), "a/b")["then"][0]["audio"] == ROUTE
