"""What a producer may ask for."""

import json
import re
from collections.abc import Mapping, Sequence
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
from speechfleet.contract.languages import language_code
from speechfleet.contract.names import UNIT_NAME, suggest
from speechfleet.contract.pronunciations import Pronunciations
from speechfleet.contract.results import CallResult, Diarization, Generation, Result, Speech, Transcript
from speechfleet.contract.speech import FORMAT_NAMES, SpeechFormat
from speechfleet.contract.ssml import read_ssml
from speechfleet.contract.voices import fold_voice, voice_name

Priority = Literal["high", "normal", "low"]
Markup = Literal["none", "markdown", "ssml"]
Redaction = Literal["card", "phone", "email", "iban", "ssn", "digits", "all"]
#: Where all values come as text, as in a form or a manifest: the fields that are lists, and those that are JSON.
LIST_FIELDS = ("keywords", "voices", "channel_names", "redact", "stop")
JSON_FIELDS = ("messages", "metadata", "payload", "pronunciations", "then")


def check_json(value: object, name: str, max_bytes: int) -> None:
    """Raise ValueError for what JSON can't carry, and `too_large` past `max_bytes`."""
    try:
        size = len(json.dumps(value, allow_nan=False, ensure_ascii=False).encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not JSON: {error}") from error
    if size > 2 * limits.MAX_JSON_DEPTH and is_deeper_than(value, limits.MAX_JSON_DEPTH):
        raise ValueError(f"{name} is nested more than {limits.MAX_JSON_DEPTH} deep")
    if size > max_bytes:
        raise FleetError("too_large", f"{name} is {size:,} bytes of JSON; the limit is {max_bytes:,}.")


def is_deeper_than(value: object, depth: int) -> bool:
    level = [value]
    for _ in range(depth + 1):
        if not (nests := [each for each in level if isinstance(each, dict | list | tuple)]):
            return False
        level = [inner for each in nests for inner in (each.values() if isinstance(each, dict) else each)]
    return True


def _field_of(previous: Any, name: str) -> dict[str, Any]:
    if isinstance(previous, str):
        return {name: previous}
    if not isinstance(previous, dict):
        return {}
    # A function unit's result has what the function returned under `value`.
    return {name: previous[name]} if name in previous else _field_of(previous.get("value"), name)


def text_of(previous: Any, name: str) -> dict[str, Any]:
    """A chord's body gets a list of results, and reads them as paragraphs."""
    texts = [
        _field_of(each, "text").get("text")
        for each in (previous if isinstance(previous, list) else [previous])
    ]
    if not texts or None in texts:
        return {}
    return {name: "\n\n".join(map(str, texts)) if all(isinstance(each, str) for each in texts) else texts}


class Request(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    task: ClassVar[str]
    default_unit: ClassVar[str | None]
    result: ClassVar[type[Result]]
    #: Whether it hears or makes any.
    has_audio: ClassVar[bool] = False

    unit: Annotated[str, Field(pattern=f"^{UNIT_NAME}$", max_length=64)] | None = None
    metadata: dict[str, JsonValue] | None = None
    #: Each step's `task` and fields. `contract/steps.py` checks the fields.
    then: list[dict[str, Any]] = Field(default=[], max_length=limits.MAX_STEPS)

    @field_validator("then", mode="before")
    @classmethod
    def _one_or_more(cls, steps: Any) -> Any:
        return [steps] if isinstance(steps, Mapping) else [] if steps is None else steps

    @field_validator("then")
    @classmethod
    def _steps(cls, steps: list[dict[str, Any]]) -> list[dict[str, Any]]:
        check_json(steps, "then", limits.MAX_STEPS_BYTES)
        tasks = [f"speechfleet.{str(step.get('task')).removeprefix('speechfleet.')}" for step in steps]
        if unknown := set(tasks) - REQUESTS.keys():
            known = ", ".join(task.removeprefix("speechfleet.") for task in REQUESTS)
            hint = ". redact is a field of transcribe" if "speechfleet.redact" in unknown else ""
            raise ValueError(f"each step needs a task, which is one of {known}{hint}")
        for name in sorted({"audio", "metadata", "then"}.intersection(key for step in steps for key in step)):
            raise ValueError(f"{name} is the job's, and can't be given for a step")
        if [cls.task, *tasks].count(SpeakRequest.task) > 1:
            raise ValueError("a job can speak only once")
        return [step | {"task": task} for step, task in zip(steps, tasks, strict=True)]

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
    def _inherit(cls, previous: Any) -> dict[str, Any]:
        raise NotImplementedError


def _sayable(text: str) -> str:
    text = re.sub(r"\x1b\[[\d;]*[A-Za-z]", "", text)  # A terminal's colours
    if not re.search(r"[^\W_]", text):
        raise ValueError("has no letter or digit, so there is nothing to say")
    return text


Text = Annotated[AnyText, AfterValidator(_sayable)]
Language = Annotated[str | None, AfterValidator(lambda language: language_code(language or ""))]
SpeakerCount = Annotated[int, Field(ge=1, le=limits.MAX_SPEAKERS)] | None


class AudioRequest(Request):
    has_audio = True

    audio: str = Field(min_length=1, max_length=8192)
    track: int | None = Field(default=None, ge=1, le=limits.MAX_TRACKS)

    @classmethod
    def _inherit(cls, previous: Any) -> dict[str, Any]:
        return _field_of(previous, "audio")


class AlignRequest(AudioRequest):
    task = "speechfleet.align"
    default_unit = "align"
    result = Transcript

    text: Text
    language: Language = None

    @classmethod
    def _inherit(cls, previous: Any) -> dict[str, Any]:
        return super()._inherit(previous) | (
            _field_of(previous, "text") if isinstance(previous, dict) else {}
        )


class SpeakersRequest(AudioRequest):
    num_speakers: SpeakerCount = None
    min_speakers: SpeakerCount = None
    max_speakers: SpeakerCount = None
    voices: list[str] = Field(default=[], max_length=limits.MAX_NAMED_VOICES)

    @field_validator("voices", mode="before")
    @classmethod
    def _names(cls, voices: Any) -> Any:
        listed = [voices] if isinstance(voices, str) else voices or []
        if not isinstance(listed, list | tuple | set):
            return listed
        return list({fold_voice(name): name for name in map(voice_name, listed)}.values())

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if (span := self.speaker_range)[0] > span[1]:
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
    keywords: list[Annotated[str, Field(max_length=200)]] = Field(default=[], max_length=limits.MAX_KEYWORDS)
    translate: bool = False
    words: bool = False
    split_channels: bool = False
    diarize: bool = False
    scores: bool = False
    channel_names: list[str] = Field(default=[], max_length=limits.MAX_CHANNELS)
    redact: list[Redaction] = []

    @model_validator(mode="before")
    @classmethod
    def _names_imply_splitting(cls, fields: Any) -> Any:
        return fields | {"split_channels": True} if fields.get("channel_names") else fields

    @field_validator("keywords", "channel_names", mode="before")
    @classmethod
    def _listed(cls, given: Any) -> Any:
        return given.split(",") if isinstance(given, str) and given else given or []

    @field_validator("channel_names")
    @classmethod
    def _channel_names(cls, names: list[str]) -> list[str]:
        return [voice_name(name, "channel") for name in names]

    @field_validator("redact", mode="before")
    @classmethod
    def _kinds(cls, kinds: Any) -> Any:
        listed = [kinds] if isinstance(kinds, str) else kinds or []
        if not isinstance(listed, list | tuple | set):
            return listed
        return sorted(
            {kind for each in listed for kind in re.findall(r"[^\s,;]+", str(each).lower())}
            - {"false", "none"}
        )

    @field_validator("keywords")
    @classmethod
    def _tidy(cls, keywords: list[str]) -> list[str]:
        return list(dict.fromkeys(" ".join(keyword.split()) for keyword in keywords if keyword.strip()))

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
    def needs_words(self) -> bool:
        return self.words or self.split_channels or self.diarization is not None


SPEAKER_FIELDS = SpeakersRequest.model_fields.keys() - AudioRequest.model_fields.keys()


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
        """The job's own voice, and then those that its markup names. None is the unit's default."""
        used = read_ssml(self.text).voices if self.markup == "ssml" else [None]
        own = used[0] if self.voice is None and None not in used else self.voice
        return list(dict.fromkeys([own, *filter(None, used)]))

    @model_validator(mode="after")
    def _readable(self) -> Self:
        if self.markup == "ssml":
            read_ssml(self.text)
        return self

    @field_validator("voice")
    @classmethod
    def _name(cls, voice: str | None) -> str | None:
        return None if voice is None else voice_name(voice)

    @field_validator("speed", "format", "markup", mode="before")
    @classmethod
    def _spelt(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, str):
            return FORMAT_NAMES.get(name := value.strip().lower(), name)
        return cls.model_fields[info.field_name or ""].default if value is None else value

    @classmethod
    def _inherit(cls, previous: Any) -> dict[str, Any]:
        return text_of(previous, "text")


def markup_of(file: str) -> Markup:
    """What a text file's name says that it holds."""
    extension = file.rpartition(".")[2].lower()
    return "markdown" if extension in ("md", "markdown") else "ssml" if extension == "ssml" else "none"


class GenerateRequest(Request):
    task = "speechfleet.generate"
    default_unit = "llm"
    result = Generation

    prompt: AnyText | None = None
    system: AnyText | None = None
    #: A conversation, in place of `prompt` and `system`.
    messages: list[Message] | None = Field(default=None, min_length=1, max_length=limits.MAX_MESSAGES)
    stop: Stops = []
    temperature: float | None = Field(default=None, ge=0, le=10)
    top_p: float | None = Field(default=None, gt=0, le=1)
    repetition_penalty: float | None = Field(default=None, ge=0.1, le=10)
    # Unset, these are the unit's.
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
    def _one_input(self) -> Self:
        if self.messages is None and self.prompt is None:
            raise ValueError("prompt: it is required, unless messages are given")
        if self.messages is not None and (self.prompt, self.system) != (None, None):
            raise ValueError("messages stand in place of prompt and system, so give one or the other")
        if self.messages and not any(each.content.strip() for each in self.messages):
            raise ValueError("messages: all are empty")
        if (size := sum(len(each.content) for each in self.messages or ())) > limits.MAX_TEXT_CHARACTERS:
            most = limits.MAX_TEXT_CHARACTERS
            raise FleetError("too_large", f"messages have {size:,} characters; the limit is {most:,}.")
        return self

    @property
    def conversation(self) -> list[Message]:
        system = [Message(role="system", content=self.system.strip())] if self.system else []
        return self.messages or [*system, Message(role="user", content=self.prompt or "")]

    @staticmethod
    def followed_by(fields: Mapping[str, Any], text: Any) -> dict[str, Any]:
        """The fields, with a text after their prompt or their messages."""
        if isinstance(messages := fields.get("messages"), list):
            return {**fields, "messages": [*messages, {"role": "user", "content": text}]}
        prompt = fields.get("prompt")
        return {**fields, "prompt": f"{prompt}\n\n{text}" if prompt and isinstance(text, str) else text}

    @classmethod
    def parse(cls, fields: Mapping[str, Any], previous: Sequence[Any] = ()) -> Self:
        if fields.get("messages") and len(previous) == 1 and (found := text_of(previous[0], "text")):
            return super().parse(cls.followed_by(fields, found["text"]))
        return super().parse(fields, previous)

    @classmethod
    def _inherit(cls, previous: Any) -> dict[str, Any]:
        return text_of(previous, "prompt")


class CallRequest(Request):
    task = "speechfleet.call"
    default_unit = None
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
    each.task: each
    for each in (TranscribeRequest, AlignRequest, DiarizeRequest, SpeakRequest, GenerateRequest, CallRequest)
}
