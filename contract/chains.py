"""Filling a request's fields from the result before it, in a Celery chain or in a job's `then`."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from speechfleet.contract.errors import FleetError
from speechfleet.contract.requests import AlignRequest, AudioRequest, GenerateRequest, Request, SpeakRequest

R = TypeVar("R", bound=Request)


def parse_chained(kind: type[R], fields: Mapping[str, Any], previous: Sequence[Any]) -> R:
    """Parse a request, and fill the fields that it lacks from the previous task's result.

    `previous` is the task's positional arguments, which is where a Celery chain puts that result.
    """
    if len(previous) > 1:
        raise FleetError("invalid_request", f"{kind.task} takes its fields as keyword arguments.")
    if not previous:
        return kind.parse(fields)
    (result,) = previous
    if kind is GenerateRequest and fields.get("messages") and (text := text_in(result)) is not None:
        return kind.parse(with_text_appended(fields, text))
    inherited = {name: value for name, value in _inherited(kind, result).items() if value is not None}
    return kind.parse({**inherited, **fields})


def text_in(result: Any) -> Any:
    """A result's text, or None. A chord's body gets a list of results, whose texts are joined as paragraphs."""
    results = result if isinstance(result, list) else [result]
    texts = [_field_in(each, "text") for each in results]
    if not texts or None in texts:
        return None
    # Texts that aren't strings are returned unjoined, so that the request's validation refuses them.
    return "\n\n".join(texts) if all(isinstance(text, str) for text in texts) else texts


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
        return {"prompt": text_in(result)}
    return {"payload": result}


def _field_in(result: Any, name: str) -> Any:
    """The field `name` of a previous task's result, or None. A result that is a plain string serves as any field."""
    if isinstance(result, str):
        return result
    if not isinstance(result, dict):
        return None
    # A function unit's result has what the function returned under `value`.
    return result[name] if name in result else _field_in(result.get("value"), name)
