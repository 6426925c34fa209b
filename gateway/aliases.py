"""OpenAI's own names for its models and voices, which stand for the fleet's."""

import re
from collections.abc import Collection, Mapping, Sequence

from speechfleet.contract.names import find_unit
from speechfleet.contract.requests import SpeakRequest
from speechfleet.contract.voices import OPENAI_VOICES, VoiceInfo, blend_of, find_voice

_MODELS = re.compile(r"whisper-1|tts-1(-hd)?(-\d+)?|gpt-[\w.-]*(transcribe|tts|realtime)[\w.-]*")


def unit_for(model: str | None) -> str | None:
    """None for the task's default."""
    return None if not model or _MODELS.fullmatch(model) else model


def chat_unit_for(model: str | None, units: Collection[str]) -> str | None:
    """None for the task's default. A unit of the fleet's own may have a name such as `gpt-2`."""
    is_openai = model and re.match(r"(chat)?gpt-\d", model) and not find_unit(model, units)
    return None if is_openai else model or None


def is_alias(voice: str, aliases: Mapping[str, str]) -> bool:
    return voice.lower() in OPENAI_VOICES or find_voice(voice, aliases) is not None


def voice_for(
    alias: str, unit: str | None, aliases: Mapping[str, str], voices: Sequence[VoiceInfo]
) -> str | None:
    """None for the unit's default. The settings' alias is passed over if the request names a unit that lacks it."""
    own = [
        each.name
        for each in voices
        if each.unit and find_unit(unit or SpeakRequest.default_unit, [each.unit])
    ]
    listed = aliases.get(find_voice(alias, aliases) or "")
    if listed and (not (unit and own) or find_voice(blend_of(listed)[0][0], own)):
        return listed
    if (kokoro := OPENAI_VOICES.get(alias.lower())) is None:
        return alias
    return find_voice(alias, [each.name for each in voices]) or find_voice(kokoro, own)
