"""What a chained task or a step takes from the result before it."""

import pytest

from speechfleet.contract.chains import parse_chained
from speechfleet.contract.requests import AlignRequest, GenerateRequest, SpeakRequest, TranscribeRequest
from speechfleet.contract.steps import skipped_result, step_request

SAID = [("Ann", "I will call."), ("Ann", "Today."), ("Bo", "Good.")]
CALL = {
    "text": "I will call. Today. Good.",
    "segments": [{"start": 0, "end": 1, "speaker": speaker, "text": text} for speaker, text in SAID],
    "metadata": {"ticket": 7},
}
DIALOGUE = "Ann: I will call. Today.\nBo: Good."


def step_after(result, **step):
    return step_request(TranscribeRequest.parse({"audio": "/a", "then": [step]}), [result])


def test_prompt_has_the_speakers_names():
    messages = [{"role": "user", "content": "Who?"}]
    assert step_after(CALL, task="generate").prompt == DIALOGUE
    assert step_after(CALL, task="generate", prompt="Who?").prompt == f"Who?\n\n{DIALOGUE}"
    assert step_after(CALL, task="generate", messages=messages).messages[-1].content == DIALOGUE
    assert parse_chained(GenerateRequest, {}, [{"value": CALL}]).prompt == DIALOGUE
    assert parse_chained(GenerateRequest, {}, [[CALL, {"text": "Hi"}]]).prompt == f"{DIALOGUE}\n\nHi"


def test_speech_and_alignment_get_no_names():
    assert parse_chained(SpeakRequest, {}, [CALL]).text == CALL["text"]
    assert parse_chained(AlignRequest, {"audio": "/a"}, [CALL]).text == CALL["text"]


@pytest.mark.parametrize(
    "change",
    [
        {"text": "I will [removed]. Today. Good."},
        {"segments": "none"},
        {"segments": [{"start": 0, "end": 1, "text": CALL["text"]}]},
    ],
)
def test_text_is_the_prompt_unless_segments_with_speakers_say_the_same(change):
    result = CALL | change
    assert parse_chained(GenerateRequest, {}, [result]).prompt == result["text"]


def test_step_with_a_schema_is_skipped_after_silence_and_has_no_data():
    first = TranscribeRequest.parse({"audio": "/a", "then": [{"task": "generate", "json_schema": {}}]})
    result = skipped_result(first, [{"text": "", "segments": []}])
    assert result.warnings[0].code == "step_skipped"
    assert "data" not in result.model_dump()


@pytest.mark.parametrize(
    ("fields", "previous", "wanted"),
    [
        ({}, CALL, {"ticket": 7}),
        ({"metadata": {"own": 1}}, CALL, {"own": 1}),
        ({"metadata": {}}, CALL, {}),
        ({}, [CALL, CALL], {"ticket": 7}),
        ({}, [CALL, CALL | {"metadata": {"ticket": 8}}], None),
        ({}, CALL | {"metadata": "a note"}, None),
        ({}, CALL | {"metadata": {"big": "a" * 20_000}}, None),
    ],
)
def test_chained_task_keeps_the_metadata_unless_it_has_its_own(fields, previous, wanted):
    assert parse_chained(SpeakRequest, fields, [previous]).metadata == wanted


def test_step_does_not_repeat_the_jobs_metadata():
    assert step_after(CALL, task="generate").metadata is None


def test_step_reads_the_recording_and_not_its_redacted_copy():
    assert step_after(CALL | {"audio": "/redacted.wav"}, task="diarize").audio == "/a"
