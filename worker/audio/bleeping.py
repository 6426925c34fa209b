"""A copy of a recording with some spans beeped or silenced, as 16-bit WAV of the same rate, channels and length."""

import bisect
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from typing import IO

import av
import numpy as np

from speechfleet.worker.audio.decoding.container import open_media
from speechfleet.worker.audio.decoding.recording import Recording
from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.audio.source import Source

_BEEP_HERTZ = 1000
_BEEP_AMPLITUDE = 0.1
#: A beep fades in and out over this time, or it would click.
_FADE_SECONDS = 0.005
_COPY_BYTES = 2**20


def bleeped_wav(source: Source, spans: Sequence[tuple[float, float]], *, beeps: bool) -> Iterator[bytes]:
    """The file's bytes. `spans` are in seconds, in order, and don't overlap.

    Every channel is muted, since one speaker is often heard faintly on the other's channel.
    """
    # FFmpeg goes back to write the length into the header, which storage such as S3 doesn't allow.
    with tempfile.TemporaryFile() as file:
        _write_wav(file, source, spans, beeps=beeps)
        file.seek(0)
        yield from iter(partial(file.read, _COPY_BYTES), b"")


def _write_wav(file: IO[bytes], source: Source, spans: Sequence[tuple[float, float]], *, beeps: bool) -> None:
    with open_media(source) as media:
        rate, channels = media.stream.sample_rate, media.stream.layout.nb_channels
    ranges = [(round(start * rate), round(end * rate)) for start, end in spans]
    ends = [end for _, end in ranges]
    layout = f"{channels}c" if channels <= 2 else f"{channels} channels"
    # A file of over 4 GiB becomes RF64.
    with av.open(file, "w", format="wav", options={"rf64": "auto", "fflags": "+bitexact"}) as container:
        stream = container.add_stream("pcm_s16le", rate=rate, layout=layout)
        first = 0
        for chunk in Recording(source, rate, channels):
            last = first + len(chunk)
            for at in range(bisect.bisect_right(ends, first), len(ranges)):
                start, end = ranges[at]
                if start >= last:
                    break
                muted = np.arange(max(start, first), min(end, last))
                chunk[muted - first] = _beep(muted, start, end, rate)[:, None] if beeps else 0
            container.mux(stream.encode(_frame(chunk, layout, rate)))
            first = last
        container.mux(stream.encode(None))


def _beep(indices: np.ndarray, start: int, end: int, rate: int) -> np.ndarray:
    """The samples at `indices` of a beep that lasts from the sample `start` to `end`."""
    fade = np.minimum(1, np.minimum(indices - start, end - indices) / (_FADE_SECONDS * rate))
    beep: np.ndarray = _BEEP_AMPLITUDE * fade * np.sin(2 * np.pi * _BEEP_HERTZ * indices / rate)
    return beep


def _frame(chunk: Samples, layout: str, rate: int) -> av.AudioFrame:
    pcm = np.clip(np.rint(chunk * 32_768), -32_768, 32_767).astype(np.int16)
    frame = av.AudioFrame.from_ndarray(pcm.reshape(1, -1), format="s16", layout=layout)
    frame.sample_rate = rate
    return frame
