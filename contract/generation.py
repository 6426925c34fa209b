"""Types for text generation that requests, settings and streams share."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from speechfleet.contract import limits
from speechfleet.contract.fields import AnyText

_POLICIES = (
    dict.fromkeys(("on", "true", "1", "cache"), "on")
    | dict.fromkeys(("off", "false", "0", "safe", "no_cache"), "off")
    | {"adaptive": "adaptive"}
)


def _read_policy(value: Any) -> str:
    if (policy := _POLICIES.get(str(value).strip().lower())) is None:
        raise ValueError(f"must be on, off or adaptive, not {str(value)[:40]!r}")
    return policy


CachePolicy = Annotated[Literal["on", "off", "adaptive"], BeforeValidator(_read_policy)]


class Fragment(BaseModel):
    """The next characters of a chat model's answer, as it streams."""

    text: str


def _join_parts(content: Any) -> Any:
    """Join a message's content into one string, if it is a list of text parts as OpenAI's API allows."""
    if not isinstance(content, list):
        return content
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind != "text" or not isinstance(part.get("text"), str):
            raise ValueError(f"may have only parts of text, and {str(kind)[:40]} is not supported")
    return "\n".join(part["text"] for part in content)


class Message(BaseModel):
    """One message of a conversation with a chat model."""

    model_config = ConfigDict(frozen=True)

    role: Literal["system", "user", "assistant"]
    content: Annotated[AnyText, BeforeValidator(_join_parts)]

    @model_validator(mode="before")
    @classmethod
    def _refuse_tools_and_audio(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if given.get("role") in ("tool", "function"):
            raise ValueError(f"the role {given['role']} is not supported, since the model is given no tools")
        for name in ("tool_calls", "function_call", "audio"):
            if given.get(name):
                raise ValueError(f"{name} is not supported")
        return given | {"role": "system"} if given.get("role") == "developer" else given


def _as_list(stop: Any) -> Any:
    if not stop:
        return []
    return [stop] if isinstance(stop, str) else stop


Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=limits.MAX_STOP_CHARACTERS)]],
    Field(max_length=limits.MAX_STOPS),
    BeforeValidator(_as_list),
]
