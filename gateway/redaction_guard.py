"""Noticing a request for redaction that would have no effect. Going on would return what was to be hidden."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from speechfleet.contract.names import nearest
from speechfleet.gateway.errors import invalid_request

#: Parts of the names that other speech services give to redaction, as in `redact_pii` and `ContentRedactionType`.
_REDACTION_NAME = re.compile(r"redact|pii|anonymi[sz]|de_?identif|censor|scrub|^mask", re.IGNORECASE)
_OFF = ("", "false", "none", "0", "no", "off")
_MAX_NAME_CHARACTERS = 40


def find_redaction_field(fields: Mapping[str, Any]) -> str | None:
    """The name of a field, at any depth, that seems to turn redaction on."""
    pending: list[Any] = [fields]
    while pending:
        container = pending.pop()
        if isinstance(container, list):
            pending += container
        elif isinstance(container, Mapping):
            for name, value in container.items():
                if (
                    _names_redaction(name)
                    and value
                    and not (isinstance(value, str) and value.lower() in _OFF)
                ):
                    return str(name)
            pending += container.values()
    return None


def refuse_stray_redaction(unused_fields: Mapping[str, Any]) -> None:
    name = find_redaction_field(unused_fields)
    if name == "redact_audio":
        raise invalid_request(
            "redact_audio can't be used here. To get a redacted copy of a recording, give it in the form of /v1/jobs."
        )
    if name:
        raise invalid_request(
            f"{name[:_MAX_NAME_CHARACTERS]!r} would redact nothing here. Use redact, such as redact=all. It belongs in "
            "a transcription's form, in the query of /v1/listen or a WebSocket, or in "
            "session.audio.input.transcription."
        )


def _names_redaction(name: str) -> bool:
    return bool(_REDACTION_NAME.search(name) or _resembles_redact(name[:_MAX_NAME_CHARACTERS]))


@lru_cache(maxsize=256)
def _resembles_redact(name: str) -> bool:
    """The answer is cached, since a live stream sends the same names in 50 events a second."""
    return bool(nearest(name, ["redact"], 0.8))
