"""Types for text generation that requests, settings and streams share."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator

_POLICIES = (
    dict.fromkeys(("on", "true", "1", "cache"), "on")
    | dict.fromkeys(("off", "false", "0", "safe", "no_cache"), "off")
    | {"adaptive": "adaptive"}
)


def _policy(value: Any) -> str:
    if (policy := _POLICIES.get(str(value).strip().lower())) is None:
        raise ValueError(f"must be on, off or adaptive, not {str(value)[:40]!r}")
    return policy


CachePolicy = Annotated[Literal["on", "off", "adaptive"], BeforeValidator(_policy)]


class Fragment(BaseModel):
    """The next characters of an answer."""

    text: str
