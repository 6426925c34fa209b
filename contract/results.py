"""What a job gives back. Unknown fields are ignored, so an older client reads a newer worker's result."""

from collections.abc import Collection
from typing import Annotated, Any

from pydantic import BaseModel, Field, SerializeAsAny, field_validator

Seconds = Annotated[float, Field(ge=0, le=1e9, allow_inf_nan=False)]


class JobWarning(BaseModel):
    """Something that a successful job did less than perfectly, and where in the recording."""

    code: str
    message: str
    start: float | None = None
    end: float | None = None


class Result(BaseModel):
    model: str = ""
    warnings: list[JobWarning] = []
    #: The results of the job's steps, in order.
    then: list[SerializeAsAny["Result"]] = Field(default=[], exclude_if=lambda steps: not steps)

    @field_validator("then", mode="before")
    @classmethod
    def _read_each_as_its_kind(cls, steps: Any) -> Any:
        if not isinstance(steps, list):
            return steps
        return [result_kind(step).model_validate(step) if isinstance(step, dict) else step for step in steps]


class Word(BaseModel):
    word: str
    start: Seconds
    end: Seconds
    confidence: float | None = None
    speaker: str | None = None


class Segment(BaseModel):
    start: Seconds
    end: Seconds
    text: str
    speaker: str | None = None
    words: list[Word] | None = []
    #: With `scores`, where the model has them: the tokens' mean log probability, and that of there being no speech.
    avg_logprob: float | None = Field(default=None, exclude_if=lambda value: value is None)
    no_speech_prob: float | None = Field(default=None, exclude_if=lambda value: value is None)


class Transcript(Result):
    text: str
    language: str | None = None
    duration: Seconds = 0
    segments: list[Segment]


class Turn(BaseModel):
    start: Seconds
    end: Seconds
    speaker: str


class Diarization(Result):
    duration: Seconds
    #: Sorted by start. Turns overlap where people talk at once.
    turns: list[Turn]


class Speech(Result):
    #: Where the file is in the fleet's storage: a full path, or a URL such as `s3://...`.
    audio: str
    duration: Seconds
    sample_rate: int
    format: str
    voice: str = ""
    #: The file's size.
    bytes: int = 0
    #: With `words`: one for each sentence, with its voice as the speaker.
    segments: list[Segment] = Field(default=[], exclude_if=lambda segments: not segments)


class Attempt(BaseModel):
    use_cache: bool
    max_new_tokens: int
    #: The tokens that this attempt added. It continues from the previous attempt's.
    new_tokens: int
    latency: Seconds
    error: str | None = None


class MemoryUse(BaseModel):
    """On the unit's device, in bytes."""

    allocated: int
    reserved: int
    peak: int


class Generation(Result):
    text: str
    raw_text: str
    #: `stop` if the model came to its own end, and else `length`.
    finish_reason: str
    input_tokens: int
    new_tokens: int
    use_cache: bool
    fallback_used: bool
    attempts: list[Attempt]
    latency: Seconds
    memory: MemoryUse


class CallResult(Result):
    value: Any


#: A result's JSON doesn't name its kind, so a field tells it. Speech comes first, since it may have segments too.
_KIND_BY_FIELD: dict[str, type[Result]] = {
    "sample_rate": Speech,
    "segments": Transcript,
    "turns": Diarization,
    "raw_text": Generation,
    "value": CallResult,
}


def result_kind(fields: Collection[str]) -> type[Result]:
    """The class of the result whose JSON has these fields."""
    return next((kind for name, kind in _KIND_BY_FIELD.items() if name in fields), Result)


def all_warnings(result: Result) -> list[JobWarning]:
    return [warning for each in (result, *result.then) for warning in each.warnings]


def speech_in(result: Result) -> Speech | None:
    """The speech that a job or one of its steps has made."""
    return next((each for each in (result, *result.then) if isinstance(each, Speech)), None)
