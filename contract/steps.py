"""The steps of a job's `then`: how each is fed the results before it."""

from collections.abc import Mapping, Sequence
from typing import Any

from speechfleet.contract.errors import FleetError
from speechfleet.contract.requests import REQUESTS, GenerateRequest, Request, TranscribeRequest, text_of
from speechfleet.contract.results import Diarization, Result, Speech

#: What a step can take from each kind of result, where that is not a text.
_GIVES: dict[type[Result], dict[str, str]] = {Speech: {"audio": "not made yet"}, Diarization: {}}


def step_request(first: Request, results: Sequence[Mapping[str, Any]]) -> Request:
    """The request that follows these results, of which the first is the job's own task's."""
    if not results:
        return first
    fields = dict(first.then[len(results) - 1])
    kind = REQUESTS[str(fields.pop("task"))]
    if "audio" in kind.model_fields:
        made = (each["audio"] for each in reversed(results) if "audio" in each)
        if (audio := next(made, None)) is None:
            audio, fields["track"] = (
                getattr(first, "audio", None),
                fields.get("track") or getattr(first, "track", None),
            )
        if audio is None:
            raise FleetError(
                "invalid_request", "It needs a recording or speech, and the job has none before it."
            )
        fields["audio"] = audio
    if kind is GenerateRequest and isinstance(prompt := fields.get("prompt"), str):
        fields["prompt"] = "\n\n".join([prompt, *text_of(results[-1], "text").values()])
    request = kind.parse(fields, results[-1:])
    if isinstance(request, TranscribeRequest) and isinstance(first, TranscribeRequest):
        return request.model_copy(update={"redact": [*first.redact, *request.redact]})
    return request


def planned_steps(first: Request) -> list[Request]:
    """Each step's request, with a stand-in for what it will be fed. Raises FleetError if one can never run."""
    planned = [first]
    for number, step in enumerate(first.then, start=1):
        try:
            planned.append(step_request(first, [_GIVES.get(each.result, {"text": "a"}) for each in planned]))
        except FleetError as error:
            raise FleetError(error.code, about_step(number, str(step["task"]), error.message)) from None
    return planned[1:]


def about_step(number: int, task: str, message: str) -> str:
    return f"Step {number} of then, {task.removeprefix('speechfleet.')}: {message}"
