"""The steps of a job's `then`: how each is fed the results before it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from speechfleet.contract.chains import parse_following, prompt_in, text_in, with_text_appended
from speechfleet.contract.errors import FleetError
from speechfleet.contract.requests import (
    REQUESTS,
    AlignRequest,
    AudioRequest,
    GenerateRequest,
    Request,
    SpeakRequest,
    TranscribeRequest,
)
from speechfleet.contract.results import (
    Diarization,
    Generation,
    JobWarning,
    MemoryUse,
    Result,
    Speech,
    Transcript,
)

#: Stand-ins for the results that have no text, used to check a job's steps before any has run.
_STAND_INS: dict[type[Result], dict[str, str]] = {Speech: {"audio": "not made yet"}, Diarization: {}}


def step_request(first: Request, results: Sequence[Mapping[str, Any]]) -> Request:
    """The request of the step that follows these results. The first result is that of the job's own task."""
    if not results:
        return first
    fields = dict(first.then[len(results) - 1])
    kind = REQUESTS[str(fields.pop("task"))]
    if issubclass(kind, AudioRequest):
        fields = _with_audio(fields, first, results)
    if kind is GenerateRequest and isinstance(fields.get("prompt"), str) and (text := prompt_in(results[-1])):
        fields = with_text_appended(fields, text)
    request = parse_following(kind, fields, results[-1])
    if isinstance(request, TranscribeRequest) and isinstance(first, TranscribeRequest):
        return request.model_copy(update={"redact": [*first.redact, *request.redact]})
    return request


def skipped_result(first: Request, results: Sequence[Mapping[str, Any]]) -> Result | None:
    """The empty result of the step that follows these results, if it has nothing to work on, as after silence."""
    if not results:
        return None
    tasks = _tasks(first)
    kind = REQUESTS[tasks[len(results)]]
    text = text_in(results[-1])
    is_blank = isinstance(text, str) and not re.search(r"[^\W_]", text)
    is_speech_missing = any(
        task == SpeakRequest.task and "audio" not in result
        for task, result in zip(tasks, results, strict=False)
    )
    follows_missing_speech = is_speech_missing and tasks[len(results) - 1] == SpeakRequest.task
    if kind in (GenerateRequest, SpeakRequest, AlignRequest) and (is_blank or follows_missing_speech):
        reason = "the result before it has no text"
    elif issubclass(kind, AudioRequest) and is_speech_missing:
        reason = "no speech was made for it"
    else:
        return None
    result = _empty_result(kind.result)
    message = about_step(len(results), kind.task, f"skipped, since {reason}.")
    result.warnings = [JobWarning(code="step_skipped", message=message)]
    return result


def _tasks(first: Request) -> list[str]:
    return [first.task, *(str(step["task"]) for step in first.then)]


def _empty_result(kind: type[Result]) -> Result:
    if kind is Transcript:
        return Transcript(text="", segments=[])
    if kind is Diarization:
        return Diarization(duration=0, turns=[])
    if kind is not Generation:
        return Result()
    return Generation(
        text="",
        raw_text="",
        finish_reason="stop",
        input_tokens=0,
        new_tokens=0,
        use_cache=False,
        fallback_used=False,
        attempts=[],
        latency=0,
        memory=MemoryUse(allocated=0, reserved=0, peak=0),
    )


def _with_audio(
    fields: dict[str, Any], first: Request, results: Sequence[Mapping[str, Any]]
) -> dict[str, Any]:
    """A step's fields, with `audio` set to the speech that the job has made, or else to the job's recording."""
    for task, result in zip(_tasks(first), results, strict=False):
        # A transcript has `audio` too, but that is its redacted copy.
        if task == SpeakRequest.task and "audio" in result:
            return fields | {"audio": result["audio"]}
    if not isinstance(first, AudioRequest):
        raise FleetError("invalid_request", "It needs a recording or speech, and the job has none before it.")
    return fields | {"audio": first.audio, "track": fields.get("track") or first.track}


def planned_steps(first: Request) -> list[Request]:
    """Each step's request, with a stand-in for what it will be fed. Raises FleetError if one can never run."""
    planned = [first]
    for number, step in enumerate(first.then, start=1):
        try:
            planned.append(
                step_request(first, [_STAND_INS.get(each.result, {"text": "a"}) for each in planned])
            )
        except FleetError as error:
            raise FleetError(error.code, about_step(number, str(step["task"]), error.message)) from None
    return planned[1:]


def about_step(number: int, task: str, message: str) -> str:
    return f"Step {number} of then, {task.removeprefix('speechfleet.')}: {message}"
