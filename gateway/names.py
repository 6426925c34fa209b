"""OpenAI's own names for its models and voices, which stand for the fleet's defaults."""

import re

_MODELS = re.compile(r"whisper-1|tts-1(-hd)?(-\d+)?|gpt-[\w.-]*(transcribe|tts)[\w.-]*")
_VOICES = "alloy ash ballad cedar coral echo fable marin nova onyx sage shimmer verse"
VOICES = frozenset(_VOICES.split())


def unit_for(model: str | None) -> str | None:
    """None for the task's default."""
    return None if not model or _MODELS.fullmatch(model) else model
