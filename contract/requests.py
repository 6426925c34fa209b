"""The schema of each task's request."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from speechfleet.contract import limits
from speechfleet.contract.errors import FleetError, explain
from speechfleet.contract.fields import AnyText
from speechfleet.contract.generation import CachePolicy, Message, Stops
from speechfleet.contract.json_schemas import JsonSchema, schema_of_model
from speechfleet.contract.json_values import check_json
from speechfleet.contract.languages import language_code
from speechfleet.contract.names import UNIT_NAME, suggest
from speechfleet.contract.pronunciations import Pronunciations
from speechfleet.contract.results import CallResult, Diarization, Generation, Result, Speech, Transcript
from speechfleet.contract.speech import FORMAT_NAMES, Markup, SpeechFormat
from speechfleet.contract.ssml import read_ssml
from speechfleet.contract.string_fields import split_list
from speechfleet.contract.voices import fold_voice, voice_name

Priority = Literal["high", "normal", "low"]
Redaction = Literal[
    "name",
    "address",
    "birth_date",
    "secret",
    "card",
    "phone",
    "email",
    "iban",
    "ssn",
    "digits",
    "expiry",
    "numbers",
    "all",
]
#: The kinds that `all` leaves out, since they would take harmless prices, years and dates too.
OPT_IN_KINDS: frozenset[Redaction] = frozenset({"expiry", "numbers"})
#: The kinds of personal data that take a model to find. Rules alone find the others.
PII_UNIT_KINDS: frozenset[Redaction] = frozenset({"name", "address", "birth_date", "secret"})


class Request(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    task: ClassVar[str]
    default_unit: ClassVar[str | None]
    result: ClassVar[type[Result]]
    #: Whether the task reads or makes audio.
    has_audio: ClassVar[bool] = False

    unit: Annotated[str, Field(pattern=f"^{UNIT_NAME}$", max_length=64)] | None = None
    metadata: dict[str, JsonValue] | None = None
    #: The steps that follow the job's own task, each with its `task` and fields. `contract/steps.py` checks them.
    then: list[dict[str, Any]] = Field(default=[], max_length=limits.MAX_STEPS)

    @field_validator("then", mode="before")
    @classmethod
    def _accept_single_step(cls, steps: Any) -> Any:
        return [steps] if isinstance(steps, Mapping) else [] if steps is None else steps

    @field_validator("then")
    @classmethod
    def _check_steps(cls, steps: list[dict[str, Any]]) -> list[dict[str, Any]]:
        steps = [{name: schema_of_model(value) for name, value in step.items()} for step in steps]
        check_json(steps, "then", limits.MAX_STEPS_BYTES)
        tasks = [f"speechfleet.{str(step.get('task')).removeprefix('speechfleet.')}" for step in steps]
        if unknown := set(tasks) - REQUESTS.keys():
            known = ", ".join(task.removeprefix("speechfleet.") for task in REQUESTS)
            hint = ". redact is a field of transcribe" if "speechfleet.redact" in unknown else ""
            raise ValueError(f"each step needs a task, which is one of {known}{hint}")
        for name in ("audio", "metadata", "redact_audio", "then"):
            if any(name in step for step in steps):
                raise ValueError(f"{name} is the job's, and can't be given for a step")
        if [cls.task, *tasks].count(SpeakRequest.task) > 1:
            raise ValueError("a job can speak only once")
        return [step | {"task": task} for step, task in zip(steps, tasks, strict=True)]

    @field_validator("metadata")
    @classmethod
    def _check_metadata(cls, metadata: dict[str, JsonValue] | None) -> dict[str, JsonValue] | None:
        check_json(metadata, "metadata", limits.MAX_METADATA_BYTES)
        return metadata

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Self:
        """Validate the fields. Raises `invalid_request`, with a hint for a misspelt name."""
        for name in fields:
            if name not in cls.model_fields:
                hint = suggest(name, cls.model_fields, 0.8) or f"; it has {', '.join(cls.model_fields)}"
                raise FleetError("invalid_request", f"{cls.task} has no field {name[:40]!r}{hint}")
        try:
            return cls.model_validate(dict(fields))
        except ValidationError as error:
            raise FleetError("invalid_request", explain(error)) from None


def _check_sayable(text: str) -> str:
    text = re.sub(
        r"\x1b\[[\d;]*[A-Za-z]", "", text
    )  # Text that is piped from a terminal may have ANSI colour codes.
    if not re.search(r"[^\W_]", text):
        raise ValueError("has no letter or digit, so there is nothing to say")
    return text


Text = Annotated[AnyText, AfterValidator(_check_sayable)]
Language = Annotated[str | None, AfterValidator(lambda language: language_code(language or ""))]
SpeakerCount = Annotated[int, Field(ge=1, le=limits.MAX_SPEAKERS)] | None


class AudioRequest(Request):
    has_audio = True

    audio: str = Field(min_length=1, max_length=8192)
    track: int | None = Field(default=None, ge=1, le=limits.MAX_TRACKS)


class AlignRequest(AudioRequest):
    task = "speechfleet.align"
    default_unit = "align"
    result = Transcript

    text: Text
    language: Language = None


class SpeakersRequest(AudioRequest):
    num_speakers: SpeakerCount = None
    min_speakers: SpeakerCount = None
    max_speakers: SpeakerCount = None
    voices: list[str] = Field(default=[], max_length=limits.MAX_NAMED_VOICES)

    @field_validator("voices", mode="before")
    @classmethod
    def _tidy_voices(cls, voices: Any) -> Any:
        listed = [voices] if isinstance(voices, str) else voices or []
        if not isinstance(listed, list | tuple | set):
            return listed
        return list({fold_voice(name): name for name in map(voice_name, listed)}.values())

    @model_validator(mode="after")
    def _check_speaker_counts(self) -> Self:
        fewest, most = self.speaker_range
        if fewest > most:
            raise ValueError("num_speakers, min_speakers and max_speakers contradict each other")
        return self

    @property
    def speaker_range(self) -> tuple[int, int]:
        most = min(self.num_speakers or limits.MAX_SPEAKERS, self.max_speakers or limits.MAX_SPEAKERS)
        return max(self.num_speakers or 1, self.min_speakers or 1), most


class DiarizeRequest(SpeakersRequest):
    task = "speechfleet.diarize"
    default_unit = "diarize"
    result = Diarization


class TranscribeRequest(SpeakersRequest):
    task = "speechfleet.transcribe"
    default_unit = "asr"
    result = Transcript

    language: Language = None
    prompt: Annotated[str, Field(max_length=limits.MAX_PROMPT_CHARACTERS)] | None = None
    keywords: list[Annotated[str, Field(max_length=limits.MAX_KEYWORD_CHARACTERS)]] = Field(
        default=[], max_length=limits.MAX_KEYWORDS
    )
    translate: bool = False
    words: bool = False
    split_channels: bool = False
    diarize: bool = False
    scores: bool = False
    channel_names: list[str] = Field(default=[], max_length=limits.MAX_CHANNELS)
    redact: list[Redaction] = []
    redact_audio: Literal["beep", "silence"] | None = None
    #: For redacting audio that is cut from longer speech: the redacted text before the cut, or "" at the start.
    preceding_text: Annotated[str, Field(max_length=limits.MAX_PRECEDING_CHARACTERS)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _names_imply_splitting(cls, fields: Any) -> Any:
        return fields | {"split_channels": True} if fields.get("channel_names") else fields

    @field_validator("keywords", "channel_names", mode="before")
    @classmethod
    def _split_string(cls, given: Any) -> Any:
        return split_list(given) if isinstance(given, str) else given or []

    @field_validator("channel_names")
    @classmethod
    def _check_channel_names(cls, names: list[str]) -> list[str]:
        return [voice_name(name, "channel") for name in names]

    @field_validator("redact", mode="before")
    @classmethod
    def _tidy_redactions(cls, kinds: Any) -> Any:
        listed = [kinds] if isinstance(kinds, str) else kinds or []
        if not isinstance(listed, list | tuple | set):
            return listed
        items = [item for each in listed for item in split_list(str(each).lower())]
        named = {kind for item in items for kind in item.split()}
        return sorted(named - {"false", "none"})

    @field_validator("redact_audio", mode="before")
    @classmethod
    def _tidy_redact_audio(cls, mode: Any) -> Any:
        return mode.strip().lower() or None if isinstance(mode, str) else mode

    @field_validator("keywords")
    @classmethod
    def _tidy_keywords(cls, keywords: list[str]) -> list[str]:
        return list(dict.fromkeys(" ".join(keyword.split()) for keyword in keywords if keyword.strip()))

    @model_validator(mode="after")
    def _check_preceding_text(self) -> Self:
        if self.preceding_text is not None and not self.redact:
            raise ValueError("preceding_text is only for redact. To give the model context, use prompt")
        return self

    @model_validator(mode="after")
    def _check_redact_audio(self) -> Self:
        if not self.redact_audio:
            return self
        if not self.redact:
            raise ValueError("redact_audio needs redact, which says what to remove")
        if self.translate:
            raise ValueError("redact_audio can't go with translate, whose words are not those that were said")
        if any(step["task"] == SpeakRequest.task for step in self.then):
            raise ValueError("a job makes one audio file, so redact_audio can't go with a step that speaks")
        return self

    @model_validator(mode="after")
    def _one_way_to_speakers(self) -> Self:
        given = " or ".join(
            name for name in ("diarize", *sorted(SPEAKER_FIELDS - {"voices"})) if getattr(self, name)
        )
        if self.split_channels and given:
            raise ValueError(f"split_channels names each speaker by channel, so it can't go with {given}")
        return self

    @property
    def diarization(self) -> DiarizeRequest | None:
        """The diarization that runs before the transcription. Any field about speakers asks for one."""
        about = {name: getattr(self, name) for name in SPEAKER_FIELDS}
        is_wanted = self.diarize or any(about.values())
        return DiarizeRequest(audio=self.audio, track=self.track, **about) if is_wanted else None

    @property
    def redaction(self) -> "RedactRequest | None":
        """The redaction that runs after the transcription, if some of its kinds need a `pii` unit."""
        if PII_UNIT_KINDS.isdisjoint(self.redact) and "all" not in self.redact:
            return None
        return RedactRequest(redact=self.redact, preceding_text=self.preceding_text)

    @property
    def needs_words(self) -> bool:
        return bool(self.words or self.split_channels or self.redact_audio or self.diarization)


SPEAKER_FIELDS = SpeakersRequest.model_fields.keys() - AudioRequest.model_fields.keys()


class RedactRequest(Request):
    """What a transcription asks of the `pii` unit. It is no task that a producer can send."""

    task = "speechfleet.redact"
    default_unit = "pii"
    result = Transcript

    redact: list[Redaction]
    preceding_text: str | None = None


class SpeakRequest(Request):
    task = "speechfleet.speak"
    default_unit = "tts"
    result = Speech
    has_audio = True

    text: Text
    voice: str | None = None
    speed: float = Field(default=1, ge=limits.MIN_SPEED, le=limits.MAX_SPEED)
    format: SpeechFormat = "wav"
    sample_rate: int | None = Field(default=None, ge=8_000, le=48_000)
    markup: Markup = "none"
    pronunciations: Pronunciations = Field(default={})
    words: bool = False

    @property
    def named_voices(self) -> list[str | None]:
        """The job's main voice, and then the voices that its SSML names. None stands for the unit's default voice."""
        used = read_ssml(self.text).voices if self.markup == "ssml" else [None]
        own = used[0] if self.voice is None and None not in used else self.voice
        return list(dict.fromkeys([own, *filter(None, used)]))

    @model_validator(mode="after")
    def _check_ssml(self) -> Self:
        if self.markup == "ssml":
            read_ssml(self.text)
        return self

    @field_validator("voice")
    @classmethod
    def _check_voice(cls, voice: str | None) -> str | None:
        return None if voice is None else voice_name(voice)

    @field_validator("speed", "format", "markup", mode="before")
    @classmethod
    def _normalise_option(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, str):
            return FORMAT_NAMES.get(name := value.strip().lower(), name)
        return cls.model_fields[info.field_name or ""].default if value is None else value


class GenerateRequest(Request):
    task = "speechfleet.generate"
    default_unit = "llm"
    result = Generation

    prompt: AnyText | None = None
    system: AnyText | None = None
    #: A whole conversation, given in place of `prompt` and `system`.
    messages: list[Message] | None = Field(default=None, min_length=1, max_length=limits.MAX_MESSAGES)
    stop: Stops = []
    json_schema: JsonSchema | None = None
    temperature: float | None = Field(default=None, ge=0, le=10)
    top_p: float | None = Field(default=None, gt=0, le=1)
    repetition_penalty: float | None = Field(default=None, ge=0.1, le=10)
    #: Whether a request with no `temperature` samples as the model's generation config says. Otherwise it is greedy.
    model_sampling: bool = False
    # The fields below default to the unit's settings of the same names.
    max_new_tokens: int | None = Field(default=None, ge=1, le=limits.MAX_NEW_TOKENS)
    cache_policy: CachePolicy | None = None
    prefer_cache: bool | None = None
    oom_retry_tokens: int | None = Field(default=None, ge=0, le=limits.MAX_NEW_TOKENS)
    context_hard_cap: int | None = Field(default=None, ge=1)

    @field_validator("prompt")
    @classmethod
    def _not_blank(cls, prompt: str | None) -> str | None:
        if prompt is not None and not prompt.strip():
            raise ValueError("is empty")
        return prompt

    @model_validator(mode="after")
    def _check_one_input(self) -> Self:
        if self.messages is None and self.prompt is None:
            raise ValueError("prompt: it is required, unless messages are given")
        if self.messages is not None and (self.prompt, self.system) != (None, None):
            raise ValueError("messages stand in place of prompt and system, so give one or the other")
        if self.messages and not any(each.content.strip() for each in self.messages):
            raise ValueError("messages: all are empty")
        size, limit = sum(len(each.content) for each in self.messages or ()), limits.MAX_TEXT_CHARACTERS
        if size > limit:
            raise FleetError("too_large", f"messages have {size:,} characters; the limit is {limit:,}.")
        return self

    @property
    def conversation(self) -> list[Message]:
        system = [Message(role="system", content=self.system.strip())] if self.system else []
        return self.messages or [*system, Message(role="user", content=self.prompt or "")]


class CallRequest(Request):
    task = "speechfleet.call"
    default_unit = None
    result = CallResult

    payload: Any = None

    @field_validator("payload")
    @classmethod
    def _check_payload(cls, payload: Any) -> Any:
        check_json(payload, "payload", limits.MAX_PAYLOAD_BYTES)
        return payload


REQUESTS: dict[str, type[Request]] = {
    each.task: each
    for each in (TranscribeRequest, AlignRequest, DiarizeRequest, SpeakRequest, GenerateRequest, CallRequest)
}
