"""Choosing which of a file's sound tracks to read."""

import itertools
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

#: A track is silent if it stays below this level for this long.
_SILENT_LEVEL, _SILENT_SECONDS = 1e-3, 600
_MAX_TRIED = 8


@dataclass(frozen=True)
class _Track:
    number: int
    language: str | None
    is_default: bool

    def __str__(self) -> str:
        return f"{self.number} ({self.language})" if self.language else str(self.number)


def with_track(source: Source, track: int | None, language: str | None) -> tuple[Source, list[JobWarning]]:
    """The source with its track, and with its length unless that is known.

    With no `track`, it is the first that isn't silent: of those in the `language`, then the default, then the rest.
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
    heard = (each for each in ranked[:_MAX_TRIED] if _has_sound(replace(source, track=each.number)))
    chosen = next(heard, None)
    source = replace(source, track=chosen.number if chosen else None)
    others = ", ".join(str(each) for each in tracks[:_MAX_TRIED] if each != chosen)
    message = f"The file has {len(tracks)} sound tracks. " + (
        f"Track {chosen} was read, and not {others}. Choose one with `track`."
        if chosen
        else "All seem silent."
    )
    warning = JobWarning(code="tracks_unread", message=message)
    return replace(source, seconds=source.seconds or measure(source)), [warning]


def _language_of(stream: av.AudioStream) -> str | None:
    """Containers tag a track with three letters, and German has two such codes."""
    import langcodes

    with suppress(ValueError):
        if re.fullmatch(r"[\w-]{2,20}", tag := stream.language or ""):
            return language_code(langcodes.Language.get(tag).language or "")
    return None


def _has_sound(source: Source) -> bool:
    try:
        with closing(iter(recording := Recording(source))) as runs:
            for run in itertools.takewhile(lambda _: recording.seconds < _SILENT_SECONDS, runs):
                if np.abs(run).max(initial=0) > _SILENT_LEVEL:
                    return True
    except FleetError as error:
        if error.code != "bad_audio":
            raise
    return False
