"""Choosing which of a file's audio tracks to read."""

import re
from contextlib import closing, suppress
from dataclasses import dataclass, replace

import av
import numpy as np

from speechfleet.contract.errors import FleetError
from speechfleet.contract.languages import language_code
from speechfleet.contract.results import JobWarning
from speechfleet.worker.audio.decoding.container import open_media
from speechfleet.worker.audio.decoding.length import length_of, measure
from speechfleet.worker.audio.decoding.recording import Recording
from speechfleet.worker.audio.source import Source

#: A track counts as silent if its peak stays below `_SILENT_LEVEL` for its first `_SILENT_SECONDS`.
_SILENT_LEVEL, _SILENT_SECONDS = 1e-3, 600
_MAX_TRIED_TRACKS = 8


@dataclass(frozen=True)
class _Track:
    number: int
    language: str | None
    is_default: bool

    def __str__(self) -> str:
        return f"{self.number} ({self.language})" if self.language else str(self.number)


def with_track(source: Source, track: int | None, language: str | None) -> tuple[Source, list[JobWarning]]:
    """The source with its track chosen and its duration measured, and a warning if other tracks go unread.

    With no `track`, the first that isn't silent is chosen: from those tagged with `language`, then the default, then
    the rest.
    """
    source = replace(source, track=track)
    with open_media(source) as media:
        streams = media.container.streams.audio
        if track or len(streams) == 1:
            return replace(source, seconds=source.seconds or length_of(source, media)), []
        tracks = [
            _Track(number, _language_of(stream), bool(stream.disposition & av.stream.Disposition.default))
            for number, stream in enumerate(streams, start=1)
        ]
    ranked = sorted(tracks, key=lambda each: (not language or each.language != language, not each.is_default))
    audible = (each for each in ranked[:_MAX_TRIED_TRACKS] if _is_audible(replace(source, track=each.number)))
    chosen = next(audible, None)
    source = replace(source, track=chosen.number if chosen else None)
    others = ", ".join(str(each) for each in tracks[:_MAX_TRIED_TRACKS] if each != chosen)
    message = f"The file has {len(tracks)} audio tracks."
    if chosen:
        message += f" Track {chosen} was read, and not {others}. Choose one with `track`."
    else:
        message += " All seem silent."
    warning = JobWarning(code="tracks_unread", message=message)
    return replace(source, seconds=source.seconds or measure(source)), [warning]


def _language_of(stream: av.AudioStream) -> str | None:
    """A track's language code, normalised from the container's tag: both `ger` and `deu` give `de`."""
    import langcodes

    tag = stream.language or ""
    with suppress(ValueError):
        if re.fullmatch(r"[\w-]{2,20}", tag):
            return language_code(langcodes.Language.get(tag).language or "")
    return None


def _is_audible(source: Source) -> bool:
    recording = Recording(source)
    try:
        with closing(iter(recording)) as chunks:
            for chunk in chunks:
                if recording.seconds >= _SILENT_SECONDS:
                    break
                if np.abs(chunk).max(initial=0) > _SILENT_LEVEL:
                    return True
    except FleetError as error:
        if error.code != "bad_audio":
            raise
    return False
