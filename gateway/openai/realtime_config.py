"""A transcription session's configuration in the shapes of OpenAI's Realtime API, and what it means here."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field
from starlette.requests import HTTPConnection

from speechfleet.client.options import AUDIO_PLACEHOLDER
from speechfleet.contract.errors import FleetError
from speechfleet.contract.requests import TranscribeRequest
from speechfleet.gateway.aliases import unit_for
from speechfleet.gateway.bodies import parse
from speechfleet.gateway.errors import refusal
from speechfleet.gateway.fields import Ignored, one_language, read_job
from speechfleet.gateway.live import pcm
from speechfleet.gateway.live.session import JOB_FIELDS, MAX_RATE, MIN_RATE, LiveSettings
from speechfleet.gateway.live.utterances import MAX_PAUSE_MS, TurnRules

#: The pause that stands in for each `eagerness` of semantic turn detection.
_PAUSES = {"low": 2, "medium": 0.9, "auto": 0.9, "high": 0.5}
#: OpenAI's models of these names give deltas before a commit. With any other, a client expects none.
_EAGER_MODELS = ("gpt-realtime-whisper", "gpt-live-transcribe")
_G711 = {"audio/pcmu": pcm.ulaw2lin, "audio/pcma": pcm.alaw2lin}
_BETA_FORMATS = {"pcm16": "audio/pcm", "g711_ulaw": "audio/pcmu", "g711_alaw": "audio/pcma"}
_BETA_NAMES = {
    "input_audio_transcription": "transcription",
    "input_audio_noise_reduction": "noise_reduction",
    "turn_detection": "turn_detection",
}


def speech_to_speech() -> FleetError:
    return refusal(
        "Speech-to-speech sessions are not supported, only transcription sessions: connect with intent=transcription, "
        'and give the session the type "transcription". For answers, use /v1/chat/completions and /v1/audio/speech.'
    )


class _Shape(BaseModel):
    model_config = ConfigDict(extra="allow")


class Format(_Shape):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: int = Field(default=24_000, ge=MIN_RATE, le=MAX_RATE)


class Transcription(_Shape):
    """It also takes `keywords`, `words`, `redact` and the other fields of a live job."""

    model: str | None = None
    language: str | None = None
    languages: list[str] | None = None
    prompt: str | None = None


class TurnDetection(_Shape):
    type: Literal["server_vad", "semantic_vad"] = "server_vad"
    threshold: float = Field(default=0.5, ge=0, le=1)
    prefix_padding_ms: int = Field(default=500, ge=0, le=MAX_PAUSE_MS)
    silence_duration_ms: int = Field(default=500, ge=0, le=MAX_PAUSE_MS)
    eagerness: Literal["low", "medium", "high", "auto"] = "auto"

    @property
    def rules(self) -> TurnRules:
        pause = self.silence_duration_ms / 1000 if self.type == "server_vad" else _PAUSES[self.eagerness]
        return TurnRules(pause, min(0.98, max(0.02, self.threshold)), max(0.1, self.prefix_padding_ms / 1000))


class Input(_Shape):
    format: Format = Format()
    transcription: Transcription = Transcription()
    turn_detection: TurnDetection | None = TurnDetection()


class Audio(_Shape):
    input: Input = Input()


class SessionConfig(_Shape):
    type: Literal["transcription"] = "transcription"
    audio: Audio = Audio()

    def updated(self, changes: Mapping[str, Any]) -> "SessionConfig":
        """Only the fields that are given change. A null sets one back, but turns `turn_detection` off."""
        if changes.get("type") == "realtime" or changes.keys() & {
            "instructions",
            "voice",
            "output_modalities",
        }:
            raise speech_to_speech()
        return parse(SessionConfig, _merged(self.model_dump(exclude_unset=True), _from_beta(changes), 4))

    @property
    def is_eager(self) -> bool:
        """Whether a turn's deltas may come before its commit."""
        given = self.audio.input
        return given.turn_detection is not None or given.transcription.model in _EAGER_MODELS

    @property
    def decode(self) -> Callable[[bytes], bytes]:
        """To samples of 16 bits."""
        expand = _G711.get(self.audio.input.format.type)
        return lambda sound: expand(sound, 2) if expand else sound

    def settings(self, call: HTTPConnection) -> tuple[LiveSettings, Ignored]:
        given = self.audio.input
        asked, turns = given.transcription, given.turn_detection
        language = one_language(asked.language, asked.languages or [])
        fields = {
            "audio": AUDIO_PLACEHOLDER,
            "unit": unit_for(asked.model),
            "language": language,
            "prompt": asked.prompt,
        }
        job = read_job(call, TranscribeRequest, fields, asked, only=JOB_FIELDS, priority="high")
        for shape in filter(None, (self, self.audio, given, given.format, turns)):
            extra = {name: value for name, value in (shape.model_extra or {}).items() if value}
            if "redact" in extra:  # To ignore it would give out what was to be hidden.
                raise refusal("redact belongs in session.audio.input.transcription.")
            job.ignored.add_unknown(extra)
        if asked.languages and asked.languages != [language]:
            job.ignored.add("languages", "a session has one language, or detects it.")
        if turns and turns.type == "semantic_vad":
            job.ignored.add("semantic_vad", "a turn ends at a pause, whose length goes by eagerness.")
        rate = 8_000 if given.format.type in _G711 else given.format.rate
        rules = turns.rules if turns else TurnRules(None)
        # Deltas from partial texts could differ from the final words that have the times.
        wants_partials = self.is_eager and not job.fields.get("words")
        return LiveSettings(job.fields, job.options, rate, rules, wants_partials), job.ignored

    def shown(self, *, is_beta: bool) -> dict[str, Any]:
        given = self.audio.input.model_dump(include={"format", "transcription", "turn_detection"})
        if given["format"]["type"] in _G711:
            del given["format"]["rate"]
        if (turns := given["turn_detection"]) and turns["type"] == "server_vad":
            del turns["eagerness"]
        if not is_beta:
            return {"type": self.type, "audio": {"input": given}}
        formats = {name: beta for beta, name in _BETA_FORMATS.items()}
        own = {beta: given.get(name) for beta, name in _BETA_NAMES.items()}
        return own | {"input_audio_format": formats[given["format"]["type"]]}


def _merged(old: Any, new: Any, depth: int) -> Any:
    if not (isinstance(new, Mapping) and depth):
        return new
    merged = dict(old) if isinstance(old, Mapping) else {}
    for name, value in new.items():
        merged[name] = _merged(merged.get(name), value, depth - 1)
    return {name: value for name, value in merged.items() if value is not None or name == "turn_detection"}


def _from_beta(changes: Mapping[str, Any]) -> Mapping[str, Any]:
    """The API's first version had these at the top, under other names."""
    rest = dict(changes)
    given = {name: rest.pop(beta) for beta, name in _BETA_NAMES.items() if beta in rest}
    if format := rest.pop("input_audio_format", None):
        given["format"] = {"type": _BETA_FORMATS.get(str(format), format)}
    if given and "audio" in rest:
        raise refusal("With audio, turn_detection and the like belong in audio.input.")
    return rest | {"audio": {"input": given}} if given else rest
