"""The fleet's units and voices, as the `info` event that answers Wyoming's `describe`."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

from wyoming.info import AsrModel, AsrProgram, Attribution, Info, TtsProgram, TtsVoice

from speechfleet.contract.kinds import WHISPER_LANGUAGES
from speechfleet.contract.requests import TranscribeRequest
from speechfleet.contract.units import UnitInfo
from speechfleet.contract.voices import VoiceInfo, locale_of

_VERSION = version("speechfleet")


def describe_fleet(units: Mapping[str, UnitInfo], voices: Sequence[VoiceInfo], default_unit: str) -> Info:
    default_first = sorted(units, key=lambda name: (name != default_unit, name))
    # Home Assistant offers the languages of all models together, and then names no model. So no model may list a
    # language that the default unit lacks.
    offered = units[default_unit].languages or WHISPER_LANGUAGES
    models = []
    for name in default_first:
        languages = [code for code in units[name].languages or WHISPER_LANGUAGES if code in offered]
        if languages and TranscribeRequest.task in units[name].tasks:
            models.append(AsrModel(**_artifact(name), languages=languages))
    tts_voices = [TtsVoice(**_artifact(voice.name), languages=[wyoming_locale(voice)]) for voice in voices]
    return Info(
        asr=[AsrProgram(**_artifact("speechfleet"), models=models)],
        tts=[TtsProgram(**_artifact("speechfleet"), voices=tts_voices, supports_synthesize_streaming=True)],
    )


def wyoming_locale(voice: VoiceInfo) -> str:
    """A voice's locale, as in `en_US`. An enrolled voice's name gives no locale, so it is listed as English."""
    locale = locale_of(voice.name) if voice.unit else None
    language, _, region = (locale or "en").partition("-")
    return f"{language}_{region.upper()}" if region else language


def _artifact(name: str) -> dict[str, Any]:
    """The fields that Wyoming requires of every program, model and voice."""
    return {
        "name": name,
        "description": name,
        "attribution": Attribution(name="speechfleet", url=""),
        "installed": True,
        "version": _VERSION,
    }
