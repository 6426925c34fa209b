"""Estimating the audio that a job will take or make, before any worker has opened it."""

import io
import math
from contextlib import suppress
from typing import BinaryIO, cast

from speechfleet.store.files.storage import open_stored, storage_errors
from speechfleet.store.jobs.spec import JobSpec

_SPOKEN_CHARACTERS_PER_SECOND = 14
#: The estimate for audio that isn't at hand: a URL that only workers read, or the speech of a later step.
_UNKNOWN_SECONDS = 300
#: A recording whose header gives no length is taken to have 32 kbit/s.
_TYPICAL_BYTES_PER_SECOND = 4_000
#: No codec goes below 2 kbit/s. A header that says so is wrong.
_MIN_BYTES_PER_SECOND = 250


def expected_audio_seconds(spec: JobSpec) -> int:
    if spec.upload:
        return math.ceil(_recording_seconds(spec.upload))
    if "audio" not in spec.fields and isinstance(text := spec.fields.get("text"), str):
        return math.ceil(len(text) / _SPOKEN_CHARACTERS_PER_SECOND)
    return _UNKNOWN_SECONDS


def _recording_seconds(url: str) -> float:
    from tinytag import TinyTag, TinyTagException

    seconds = None
    with storage_errors("read", url), open_stored(url) as file:
        size = file.seek(0, io.SEEK_END)
        file.seek(0)
        with suppress(TinyTagException):
            header = TinyTag.get(file_obj=cast(BinaryIO, file), tags=False)
            seconds = header.duration
            if seconds and header.bitrate:
                # A WAV file that was written to a pipe, or made of raw samples, claims the largest possible length.
                seconds = min(seconds, size / (header.bitrate * 1000 / 8))
    if seconds and seconds * _MIN_BYTES_PER_SECOND <= size:
        return seconds
    return size / _TYPICAL_BYTES_PER_SECOND
