"""Mapping OpenAI's model and voice names, and the setting `voice_aliases`, to the fleet's units and voices."""

import re
from collections.abc import Collection, Mapping, Sequence

from speechfleet.contract.names import find_unit
from speechfleet.contract.requests import SpeakRequest
from speechfleet.contract.voices import OPENAI_VOICES, VoiceInfo, blend_of, find_voice

_OPENAI_AUDIO_MODELS = re.compile(r"whisper-1|tts-1(-hd)?(-\d+)?|gpt-[\w.-]*(transcribe|tts|realtime)[\w.-]*")
_OPENAI_CHAT_PREFIX = re.compile(r"(chat)?gpt-\d")


def unit_for(model: str | None) -> str | None:
    """The unit that an audio request's `model` names. OpenAI's names give None, which is the task's default unit."""
    if not model or _OPENAI_AUDIO_MODELS.fullmatch(model):
        return None
    return model


def chat_unit_for(model: str | None, units: Collection[str]) -> str | None:
    """As `unit_for`, for chat. A unit that is really named like OpenAI's models, such as `gpt-2`, is kept."""
    if not model or (_OPENAI_CHAT_PREFIX.match(model) and not find_unit(model, units)):
        return None
    return model


def is_alias(voice: str, aliases: Mapping[str, str]) -> bool:
    return voice.lower() in OPENAI_VOICES or find_voice(voice, aliases) is not None


def voice_for(
    alias: str, unit: str | None, aliases: Mapping[str, str], voices: Sequence[VoiceInfo]
) -> str | None:
    """The voice that an alias stands for, or None for the unit's default voice.

    A configured alias is skipped if the request names a unit that lacks its voice.
    """
    unit_voices = [
        voice.name
        for voice in voices
        if voice.unit and find_unit(unit or SpeakRequest.default_unit, [voice.unit])
    ]
    if configured := aliases.get(find_voice(alias, aliases) or ""):
        if not (unit and unit_voices):
            return configured
        first_in_blend, _ = blend_of(configured)[0]
        if find_voice(first_in_blend, unit_voices):
            return configured
    kokoro_voice = OPENAI_VOICES.get(alias.lower())
    if kokoro_voice is None:
        return alias
    # A voice that was enrolled under OpenAI's name wins over the Kokoro voice that stands in for that name.
    return find_voice(alias, [voice.name for voice in voices]) or find_voice(kokoro_voice, unit_voices)
