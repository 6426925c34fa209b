"""What a producer may ask for."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError, ValidationInfo, field_validator

from speechfleet.contract import limits
from speechfleet.contract.errors import FleetError, explain
from speechfleet.contract.languages import language_code
from speechfleet.contract.names import UNIT_NAME, suggest
from speechfleet.contract.results import CallResult, Result, Speech, Transcript
from speechfleet.contract.speech import FORMAT_NAMES, SpeechFormat
from speechfleet.contract.voices import voice_name

Priority = Literal["high", "normal", "low"]


def check_json(value: object, name: str, max_bytes: int) -> None:
    """Raise ValueError for what JSON can't carry, and `too_large` past `max_bytes`."""
    try:
        size = len(json.dumps(value, allow_nan=False, ensure_ascii=False).encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not JSON: {error}") from error
    if size > max_bytes:
        raise FleetError("too_large", f"{name} is {size:,} bytes of JSON; the limit is {max_bytes:,}.")


def _field_of(previous: Any, name: str) -> dict[str, Any]:
    if isinstance(previous, str):
        return {name: previous}
    return {name: previous[name]} if isinstance(previous, dict) and name in previous else {}


class Request(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    task: ClassVar[str]
    default_unit: ClassVar[str | None]
    kinds: ClassVar[tuple[str, ...]]
    result: ClassVar[type[Result]]

    unit: Annotated[str, Field(pattern=f"^{UNIT_NAME}$", max_length=64)] | None = None
    metadata: dict[str, JsonValue] | None = None

    @field_validator("metadata")
    @classmethod
    def _small(cls, metadata: dict[str, JsonValue] | None) -> dict[str, JsonValue] | None:
        check_json(metadata, "metadata", limits.MAX_METADATA_BYTES)
        return metadata

    @classmethod
    def parse(cls, fields: Mapping[str, Any], previous: Sequence[Any] = ()) -> Self:
        """Check a request. `previous` is a task's positional arguments: the result before it in a chain."""
        if len(previous) > 1:
            raise FleetError("invalid_request", f"{cls.task} takes its fields as keyword arguments.")
        for name in fields:
            if name not in cls.model_fields:
                hint = suggest(name, cls.model_fields, 0.8) or f"; it has {', '.join(cls.model_fields)}"
                raise FleetError("invalid_request", f"{cls.task} has no field {name[:40]!r}{hint}")
        inherited = cls._inherit(previous[0]) if previous else {}
        try:
            return cls.model_validate({**inherited, **fields})
        except ValidationError as error:
            raise FleetError("invalid_request", explain(error)) from None

    @classmethod
    def check_kind(cls, unit: str, kind: str) -> None:
        if kind not in cls.kinds:
            needed = " or ".join(cls.kinds)
            raise FleetError(
                "invalid_request", f"{cls.task} needs a {needed} unit, and {unit} is a {kind} unit."
            )

    @classmethod
    def _inherit(cls, previous: Any) -> dict[str, Any]:
        raise NotImplementedError


class TranscribeRequest(Request):
    task = "speechfleet.transcribe"
    default_unit = "asr"
    kinds = ("whisper", "transformers")
    result = Transcript

    audio: str = Field(min_length=1, max_length=8192)
    language: str | None = None
    prompt: Annotated[str, Field(max_length=limits.MAX_PROMPT_CHARACTERS)] | None = None
    keywords: list[Annotated[str, Field(max_length=200)]] = Field(default=[], max_length=limits.MAX_KEYWORDS)
    translate: bool = False

    @field_validator("language")
    @classmethod
    def _code(cls, language: str | None) -> str | None:
        return language_code(language or "")

    @field_validator("keywords", mode="before")
    @classmethod
    def _listed(cls, keywords: Any) -> Any:
        return keywords.split(",") if isinstance(keywords, str) else keywords or []

    @field_validator("keywords")
    @classmethod
    def _tidy(cls, keywords: list[str]) -> list[str]:
        return list(dict.fromkeys(" ".join(keyword.split()) for keyword in keywords if keyword.strip()))

    @classmethod
    def _inherit(cls, previous: Any) -> dict[str, Any]:
        return _field_of(previous, "audio")


class SpeakRequest(Request):
    task = "speechfleet.speak"
    default_unit = "tts"
    kinds = ("piper", "clone")
    result = Speech

    text: str
    voice: str | None = None
    speed: float = Field(default=1, ge=limits.MIN_SPEED, le=limits.MAX_SPEED)
    format: SpeechFormat = "wav"

    @field_validator("text", mode="before")
    @classmethod
    def _speakable(cls, text: Any) -> Any:
        if not isinstance(text, str):
            raise ValueError("must be text")
        if len(text) > (most := limits.MAX_TEXT_CHARACTERS):
            raise FleetError(
                "too_large", f"text has {len(text):,} characters; the limit is {most:,}. Split it."
            )
        if not re.search(r"[^\W_]", text):
            raise ValueError("has no letter or digit, so there is nothing to say")
        # Half an emoji, as JavaScript leaves when it cuts a string.
        return re.sub(r"[\ud800-\udfff]", "\ufffd", text)

    @field_validator("voice")
    @classmethod
    def _name(cls, voice: str | None) -> str | None:
        return None if voice is None else voice_name(voice)

    @field_validator("speed", "format", mode="before")
    @classmethod
    def _spelt(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, str):
            return FORMAT_NAMES.get(name := value.strip().lower(), name)
        return cls.model_fields[info.field_name or ""].default if value is None else value

    @classmethod
    def _inherit(cls, previous: Any) -> dict[str, Any]:
        return _field_of(previous, "text")


class CallRequest(Request):
    task = "speechfleet.call"
    default_unit = None
    kinds = ("function",)
    result = CallResult

    payload: Any = None

    @field_validator("payload")
    @classmethod
    def _json(cls, payload: Any) -> Any:
        check_json(payload, "payload", limits.MAX_PAYLOAD_BYTES)
        return payload

    @classmethod
    def _inherit(cls, previous: Any) -> dict[str, Any]:
        return {"payload": previous}


REQUESTS: dict[str, type[Request]] = {
    each.task: each for each in (TranscribeRequest, SpeakRequest, CallRequest)
}
