"""Filling a request's fields from the result before it, in a Celery chain or in a job's `then`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import ValidationError

from speechfleet.contract.dialogue import speaker_lines
from speechfleet.contract.errors import FleetError
from speechfleet.contract.json_values import check_json
from speechfleet.contract.limits import MAX_METADATA_BYTES
from speechfleet.contract.requests import AlignRequest, AudioRequest, GenerateRequest, Request, SpeakRequest
from speechfleet.contract.results import Transcript

R = TypeVar("R", bound=Request)


def parse_chained(kind: type[R], fields: Mapping[str, Any], previous: Sequence[Any]) -> R:
    """Parse a request, and fill the fields that it lacks from the previous task's result.

    `previous` is the task's positional arguments, which is where a Celery chain puts that result.
    """
    if len(previous) > 1:
        raise FleetError("invalid_request", f"{kind.task} takes its fields as keyword arguments.")
    if not previous:
        return kind.parse(fields)
    return parse_following(kind, {**fields, "metadata": chained_metadata(fields, previous)}, previous[0])


def parse_following(kind: type[R], fields: Mapping[str, Any], result: Any) -> R:
    """Parse a request, and take its input from a result unless it has one."""
    if kind is GenerateRequest and fields.get("messages") and (text := prompt_in(result)) is not None:
        return kind.parse(with_text_appended(fields, text))
    inherited = {name: value for name, value in _inherited(kind, result).items() if value is not None}
    return kind.parse({**inherited, **fields})


def chained_metadata(fields: Mapping[str, Any], previous: Sequence[Any]) -> Any:
    """A task's own metadata, or else the previous result's. A chord's body gets it if all the results agree."""
    if fields.get("metadata") is not None or not previous:
        return fields.get("metadata")
    found = [each.get("metadata") if isinstance(each, dict) else None for each in _as_list(previous[0])]
    if found and isinstance(found[0], dict) and all(each == found[0] for each in found):
        # A task of the producer's own may return anything under that name, which must not fail this job.
        with suppress(ValueError, FleetError):
            check_json(found[0], "metadata", MAX_METADATA_BYTES)
            return found[0]
    return None


def chained_audio(fields: Mapping[str, Any], previous: Sequence[Any]) -> Any:
    """A task's own `audio`, or else the previous result's."""
    return fields.get("audio") or (_field_in(previous[0], "audio") if previous else None)


def text_in(result: Any) -> Any:
    """A result's text, or None. A chord's body gets a list of results, whose texts are joined as paragraphs."""
    texts = [_field_in(each, "text") for each in _as_list(result)]
    if not texts or None in texts:
        return None
    # Texts that aren't strings are returned unjoined, so that the request's validation refuses them.
    return "\n\n".join(texts) if all(isinstance(text, str) for text in texts) else texts


def prompt_in(result: Any) -> Any:
    """A result's text for a chat model: as `text_in`, but with the speakers' names if a transcript has them."""
    return text_in([_dialogue_in(each) or each for each in _as_list(result)])


def with_text_appended(fields: Mapping[str, Any], text: Any) -> dict[str, Any]:
    """A `generate` request's fields, with a text after the prompt, or as the conversation's last message."""
    if isinstance(messages := fields.get("messages"), list):
        return {**fields, "messages": [*messages, {"role": "user", "content": text}]}
    if fields.get("prompt") and isinstance(text, str):
        return {**fields, "prompt": f"{fields['prompt']}\n\n{text}"}
    return {**fields, "prompt": text}


def _inherited(kind: type[Request], result: Any) -> dict[str, Any]:
    if kind is AlignRequest and isinstance(result, dict):
        return {"audio": _field_in(result, "audio"), "text": _field_in(result, "text")}
    if issubclass(kind, AudioRequest):
        return {"audio": _field_in(result, "audio")}
    if kind is SpeakRequest:
        return {"text": text_in(result)}
    if kind is GenerateRequest:
        return {"prompt": prompt_in(result)}
    return {"payload": result}


def _field_in(result: Any, name: str) -> Any:
    """The field `name` of a previous task's result, or None. A result that is a plain string serves as any field."""
    if isinstance(result, str):
        return result
    if not isinstance(result, dict):
        return None
    # A function unit's result has what the function returned under `value`.
    return result[name] if name in result else _field_in(result.get("value"), name)


def _dialogue_in(result: Any) -> str | None:
    """A line for each speaker's turn, or None unless the result is a transcript with speakers."""
    try:
        transcript = Transcript.model_validate(
            {name: _field_in(result, name) for name in ("text", "segments")}
        )
    except ValidationError:
        return None
    if not any(segment.speaker for segment in transcript.segments):
        return None
    # A task between the two may have changed only `text`, as to remove something. The segments would undo that.
    said = "".join(segment.text for segment in transcript.segments)
    if "".join(said.split()) != "".join(transcript.text.split()):
        return None
    return "\n".join(speaker_lines(transcript.segments))


def _as_list(result: Any) -> list[Any]:
    return result if isinstance(result, list) else [result]
