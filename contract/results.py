"""What a job gives back. Unknown fields are ignored, so an older client reads a newer worker's result."""

from collections.abc import Collection
from typing import Annotated, Any, NamedTuple

from pydantic import (
    BaseModel,
    Field,
    JsonValue,
    SerializeAsAny,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
)

Seconds = Annotated[float, Field(ge=0, le=1e9, allow_inf_nan=False)]


class JobWarning(BaseModel):
    """A flaw in a successful job's result, with its span in the recording if it has one."""

    code: str
    message: str
    start: float | None = None
    end: float | None = None


class Result(BaseModel):
    model: str = ""
    warnings: list[JobWarning] = []
    #: The job's `metadata`. The results of its steps don't repeat it.
    metadata: dict[str, JsonValue] | None = Field(default=None, exclude_if=lambda metadata: not metadata)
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
    #: The tokens' mean log probability, and the probability of no speech. Set if the job asks for `scores`.
    avg_logprob: float | None = Field(default=None, exclude_if=lambda value: value is None)
    no_speech_prob: float | None = Field(default=None, exclude_if=lambda value: value is None)


class Transcript(Result):
    text: str
    language: str | None = None
    duration: Seconds = 0
    segments: list[Segment]
    #: If the job asks for `redact_audio`: where the redacted WAV file is in the fleet's storage, and its size.
    audio: str | None = Field(default=None, exclude_if=lambda audio: audio is None)
    bytes: int = Field(default=0, exclude_if=lambda size: not size)


class Turn(BaseModel):
    start: Seconds
    end: Seconds
    speaker: str


class Diarization(Result):
    duration: Seconds
    #: The speakers' turns, sorted by start. Turns overlap where people talk at once.
    turns: list[Turn]


class Speech(Result):
    #: Where the file is in the fleet's storage: a full path, or a URL such as `s3://...`.
    audio: str
    duration: Seconds
    sample_rate: int
    format: str
    voice: str = ""
    #: The size of the audio file.
    bytes: int = 0
    #: If the job asks for `words`: a segment for each sentence, with its voice as the speaker.
    segments: list[Segment] = Field(default=[], exclude_if=lambda segments: not segments)


class Attempt(BaseModel):
    """One try at generating an answer. After out-of-memory, the next try uses less memory."""

    use_cache: bool
    max_new_tokens: int
    #: The tokens that this attempt added to those of the attempts before it.
    new_tokens: int
    latency: Seconds
    error: str | None = None


class MemoryUse(BaseModel):
    """A chat model's use of its device's memory, in bytes."""

    allocated: int
    reserved: int
    peak: int


class Generation(Result):
    text: str
    raw_text: str
    #: The answer as parsed JSON, if the request has a `json_schema` and no token limit cut the answer.
    data: JsonValue = None
    #: `stop` if the answer ended by itself or at a stop string, and `length` if a token limit cut it.
    finish_reason: str
    input_tokens: int
    new_tokens: int
    use_cache: bool
    fallback_used: bool
    attempts: list[Attempt]
    latency: Seconds
    memory: MemoryUse

    @model_serializer(mode="wrap")
    def _leave_out_unset_data(self, serialize: SerializerFunctionWrapHandler) -> Any:
        """`exclude_if` can't tell a missing `data` from the answer `null`."""
        fields = serialize(self)
        if "data" not in self.model_fields_set:
            fields.pop("data", None)
        return fields


class CallResult(Result):
    value: Any


#: A result's JSON doesn't name its class, so the first of these fields that it has decides. `Speech` comes first, since
#: it may have `segments` too.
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


class StoredAudio(NamedTuple):
    """An audio file in the fleet's storage."""

    url: str
    bytes: int
    format: str


def audio_in(result: Result) -> StoredAudio | None:
    """The audio that a job or one of its steps has made: speech, or the redacted copy of a recording."""
    for each in (result, *result.then):
        if isinstance(each, Speech):
            return StoredAudio(each.audio, each.bytes, each.format)
        if isinstance(each, Transcript) and each.audio:
            return StoredAudio(each.audio, each.bytes, "wav")
    return None
