"""The steps of a job's `then`: how each is fed the results before it."""

from collections.abc import Mapping, Sequence
from typing import Any

from speechfleet.contract.chains import parse_chained, text_in, with_text_appended
from speechfleet.contract.errors import FleetError
from speechfleet.contract.requests import REQUESTS, AudioRequest, GenerateRequest, Request, TranscribeRequest
from speechfleet.contract.results import Diarization, Result, Speech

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
    if kind is GenerateRequest and isinstance(fields.get("prompt"), str) and (text := text_in(results[-1])):
        fields = with_text_appended(fields, text)
    request = parse_chained(kind, fields, results[-1:])
    if isinstance(request, TranscribeRequest) and isinstance(first, TranscribeRequest):
        return request.model_copy(update={"redact": [*first.redact, *request.redact]})
    return request


def _with_audio(
    fields: dict[str, Any], first: Request, results: Sequence[Mapping[str, Any]]
) -> dict[str, Any]:
    """A step's fields, with `audio` set to the latest speech that the job has made, or else to the job's recording."""
    for result in reversed(results):
        if "audio" in result:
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
