"""What the fleet offers, as Wyoming describes it."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

from wyoming.info import AsrModel, AsrProgram, Attribution, Info, TtsProgram, TtsVoice

from speechfleet.contract.kinds import WHISPER_LANGUAGES
from speechfleet.contract.requests import TranscribeRequest
from speechfleet.contract.units import UnitInfo
from speechfleet.contract.voices import VoiceInfo, locale_of

_VERSION = version("speechfleet")


def describe(units: Mapping[str, UnitInfo], voices: Sequence[VoiceInfo], unit: str) -> Info:
    """The default `unit` comes first."""
    models = [
        AsrModel(**_artifact(name), languages=list(info.languages or WHISPER_LANGUAGES))
        for name, info in sorted(units.items(), key=lambda each: (each[0] != unit, each[0]))
        if TranscribeRequest.task in info.tasks
    ]
    spoken = [TtsVoice(**_artifact(each.name), languages=[wyoming_locale(each)]) for each in voices]
    return Info(
        asr=[AsrProgram(**_artifact("speechfleet"), models=models)],
        tts=[TtsProgram(**_artifact("speechfleet"), voices=spoken, supports_synthesize_streaming=True)],
    )


def wyoming_locale(voice: VoiceInfo) -> str:
    """As in `en_US`. An enrolled voice's name tells no locale, so it is taken for English."""
    locale = (locale_of(voice.name) if voice.unit else None) or "en"
    language, _, region = locale.partition("-")
    return f"{language}_{region.upper()}" if region else language


def _artifact(name: str) -> dict[str, Any]:
    return {
        "name": name,
        "description": name,
        "attribution": Attribution(name="speechfleet", url=""),
        "installed": True,
        "version": _VERSION,
    }
