"""The configuration of a Realtime transcription session, and its translation to a live session's settings."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field
from starlette.requests import HTTPConnection

from speechfleet.client.options import AUDIO_PLACEHOLDER
from speechfleet.contract.errors import FleetError
from speechfleet.contract.requests import TranscribeRequest
from speechfleet.gateway.aliases import unit_for
from speechfleet.gateway.bodies import validate
from speechfleet.gateway.errors import invalid_request
from speechfleet.gateway.job_fields import IgnoredFields, draft_job
from speechfleet.gateway.live import pcm
from speechfleet.gateway.live.endpointing import MAX_PAUSE_MS, TurnRules
from speechfleet.gateway.live.settings import LIVE_JOB_FIELDS, LiveSettings
from speechfleet.gateway.openai.languages import choose_language
from speechfleet.gateway.raw_audio import MAX_SAMPLE_RATE, MIN_SAMPLE_RATE, Encoding

#: The fleet has no semantic turn detection, so each `eagerness` becomes a pause of this many seconds.
_PAUSE_SECONDS_BY_EAGERNESS = {"low": 2, "medium": 0.9, "auto": 0.9, "high": 0.5}
#: OpenAI's models that have no turn detection, so their clients commit without turning it off. They send deltas before
#: the commit. With any other model, a client expects none until then.
_STREAMING_MODELS = ("gpt-realtime-whisper", "gpt-live-transcribe")
_SPEECH_TO_SPEECH_FIELDS = {"instructions", "voice", "output_modalities"}
#: An update is merged field by field down to `audio.input.transcription`. A deeper value is replaced whole.
_MERGE_DEPTH = 4
_G711_ENCODINGS: dict[str, Encoding] = {"audio/pcmu": "mulaw", "audio/pcma": "alaw"}
_G711_SAMPLE_RATE = 8_000
#: The beta API's names for audio formats and for fields, each with its current name.
_BETA_FORMATS = {"pcm16": "audio/pcm", "g711_ulaw": "audio/pcmu", "g711_alaw": "audio/pcma"}
_BETA_FIELDS = {
    "input_audio_transcription": "transcription",
    "input_audio_noise_reduction": "noise_reduction",
    "turn_detection": "turn_detection",
}


def speech_to_speech_error() -> FleetError:
    return invalid_request(
        "Speech-to-speech sessions are not supported, only transcription sessions: connect with intent=transcription, "
        'and give the session the type "transcription". For answers, use /v1/chat/completions and /v1/audio/speech.'
    )


class _SessionObject(BaseModel):
    """An object in a session's configuration. Unknown fields are kept, so that they can be reported as ignored."""

    model_config = ConfigDict(extra="allow")


class SessionFormat(_SessionObject):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: int = Field(default=24_000, ge=MIN_SAMPLE_RATE, le=MAX_SAMPLE_RATE)


class SessionTranscription(_SessionObject):
    """OpenAI's transcription fields. The fields in `LIVE_JOB_FIELDS` are accepted too."""

    model: str | None = None
    language: str | None = None
    languages: list[str] | None = None
    prompt: str | None = None


class TurnDetection(_SessionObject):
    type: Literal["server_vad", "semantic_vad"] = "server_vad"
    threshold: float = Field(default=0.5, ge=0, le=1)
    prefix_padding_ms: int = Field(default=500, ge=0, le=MAX_PAUSE_MS)
    silence_duration_ms: int = Field(default=500, ge=0, le=MAX_PAUSE_MS)
    eagerness: Literal["low", "medium", "high", "auto"] = "auto"

    @property
    def rules(self) -> TurnRules:
        if self.type == "server_vad":
            pause_seconds = self.silence_duration_ms / 1000
        else:
            pause_seconds = _PAUSE_SECONDS_BY_EAGERNESS[self.eagerness]
        return TurnRules(
            pause_seconds,
            threshold=min(0.98, max(0.02, self.threshold)),
            preroll_seconds=max(0.1, self.prefix_padding_ms / 1000),
        )


class SessionInput(_SessionObject):
    format: SessionFormat = SessionFormat()
    transcription: SessionTranscription = SessionTranscription()
    turn_detection: TurnDetection | None = TurnDetection()


class SessionAudio(_SessionObject):
    input: SessionInput = SessionInput()


class SessionConfig(_SessionObject):
    type: Literal["transcription"] = "transcription"
    audio: SessionAudio = SessionAudio()

    @classmethod
    def from_query(cls, query: Mapping[str, Any]) -> "SessionConfig":
        """A session that is opened for a model with no turn detection has none. LiveKit's plugin depends on that."""
        config = cls().updated({"audio": {"input": {"transcription": query}}})
        return config.updated({"turn_detection": None}) if config.has_streaming_model else config

    def updated(self, changes: Mapping[str, Any]) -> "SessionConfig":
        """A copy with the given fields changed.

        A null restores a default, except that it disables `turn_detection`, and never turns `redact` off.
        """
        if changes.get("type") == "realtime" or changes.keys() & _SPEECH_TO_SPEECH_FIELDS:
            raise speech_to_speech_error()
        current = self.model_dump(exclude_unset=True)
        merged = _merged(current, _from_beta(changes), _MERGE_DEPTH)
        config = validate(SessionConfig, merged)
        if self._redact is not None and config._redact is None:
            kept = {"audio": {"input": {"transcription": {"redact": self._redact}}}}
            config = validate(SessionConfig, _merged(merged, kept, _MERGE_DEPTH))
        return config

    @property
    def _redact(self) -> Any:
        return (self.audio.input.transcription.model_extra or {}).get("redact")

    @property
    def detects_turns(self) -> bool:
        return self.audio.input.turn_detection is not None

    @property
    def has_streaming_model(self) -> bool:
        return (self.audio.input.transcription.model or "").startswith(_STREAMING_MODELS)

    @property
    def detects_turns_unasked(self) -> bool:
        """Whether the session detects turns though its client may expect none. Pipecat's can depend on that default."""
        return self.has_streaming_model and "turn_detection" not in self.audio.input.model_fields_set

    @property
    def sends_deltas_before_commit(self) -> bool:
        return self.detects_turns or self.has_streaming_model

    def to_pcm(self, audio: bytes) -> bytes:
        return pcm.decode(audio, _G711_ENCODINGS.get(self.audio.input.format.type, "linear16"))

    def live_settings(self, connection: HTTPConnection) -> tuple[LiveSettings, IgnoredFields]:
        format = self.audio.input.format
        transcription = self.audio.input.transcription
        turn_detection = self.audio.input.turn_detection
        ignored = IgnoredFields()
        fields = {
            "audio": AUDIO_PLACEHOLDER,
            "unit": unit_for(transcription.model),
            "language": choose_language(transcription.language, transcription.languages or [], ignored),
            "prompt": transcription.prompt,
        }
        draft = draft_job(
            connection,
            TranscribeRequest,
            fields,
            transcription,
            allowed_extras=LIVE_JOB_FIELDS,
            default_priority="high",
            ignored=ignored,
        )
        for each in (self, self.audio, self.audio.input, format, turn_detection):
            if each is not None:
                _ignore_extras(each, ignored)
        if turn_detection and turn_detection.type == "semantic_vad":
            ignored.add("semantic_vad", "a turn ends at a pause, whose length goes by eagerness.")
        settings = LiveSettings(
            draft.fields,
            draft.options,
            sample_rate=_G711_SAMPLE_RATE if format.type in _G711_ENCODINGS else format.rate,
            requested_rules=turn_detection.rules if turn_detection else TurnRules(None),
            # With `words`, partials are off, since deltas made from them could differ from the final timed words.
            wants_partials=self.sends_deltas_before_commit and not draft.fields.get("words"),
        )
        return settings, ignored

    def to_json(self, *, is_beta: bool) -> dict[str, Any]:
        fields = self.audio.input.model_dump(include={"format", "transcription", "turn_detection"})
        format_type = fields["format"]["type"]
        if format_type in _G711_ENCODINGS:
            del fields["format"]["rate"]
        turn_detection = fields["turn_detection"]
        if turn_detection and turn_detection["type"] == "server_vad":
            del turn_detection["eagerness"]
        if not is_beta:
            return {"type": self.type, "audio": {"input": fields}}
        beta_fields = {beta: fields.get(current) for beta, current in _BETA_FIELDS.items()}
        beta_format = next(beta for beta, current in _BETA_FORMATS.items() if current == format_type)
        return beta_fields | {"input_audio_format": beta_format}


def _ignore_extras(section: _SessionObject, ignored: IgnoredFields) -> None:
    ignored.add_unknown({name: value for name, value in (section.model_extra or {}).items() if value})


def _merged(old: Any, new: Any, depth: int) -> Any:
    if not (isinstance(new, Mapping) and depth):
        return new
    merged = dict(old) if isinstance(old, Mapping) else {}
    for name, value in new.items():
        merged[name] = _merged(merged.get(name), value, depth - 1)
    return {name: value for name, value in merged.items() if value is not None or name == "turn_detection"}


def _from_beta(changes: Mapping[str, Any]) -> Mapping[str, Any]:
    """Move the beta API's top-level fields to their current names under `audio.input`."""
    others = dict(changes)
    moved = {}
    for beta, current in _BETA_FIELDS.items():
        if beta in others:
            moved[current] = others.pop(beta)
    if format := others.pop("input_audio_format", None):
        moved["format"] = {"type": _BETA_FORMATS.get(str(format), format)}
    if not moved:
        return others
    if "audio" in others:
        raise invalid_request("With audio, turn_detection and the like belong in audio.input.")
    return others | {"audio": {"input": moved}}
