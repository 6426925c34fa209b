"""From decoded frames to samples at one rate: mixed down, or with a column for each channel."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import av
import numpy as np

from speechfleet.worker.audio.mixdown import Mixdown
from speechfleet.worker.audio.samples import Samples

RUN_SECONDS = 8
_LOUDEST = 1e15


class Converter:
    """Converts frames of one rate and layout. It buffers them, since each call costs more than one frame's work."""

    def __init__(
        self,
        first: av.AudioFrame,
        seconds: float,
        rate: int,
        columns: int | None,
        note_damage: Callable[[float, float], None],
    ) -> None:
        """The `first` frame begins at `seconds`. `note_damage` is called with the times of NaN samples."""
        self._own_rate, self._rate, self._columns, self._note_damage = (
            first.sample_rate,
            rate,
            columns,
            note_damage,
        )
        self._position, self._dropping = round(seconds * first.sample_rate), 0
        self._gathered = av.AudioFifo()
        self._to_float = av.AudioResampler("fltp", first.layout, first.sample_rate)
        self._mixdown = Mixdown([channel.name for channel in first.layout.channels], first.sample_rate)
        # A resampler takes one channel, and mixing comes first, since to resample costs much more.
        self._resamplers = [av.AudioResampler("fltp", "mono", rate) for _ in range(columns or 1)]
        self.add(first)

    @property
    def has_run(self) -> bool:
        return self._gathered.samples >= RUN_SECONDS * self._own_rate

    def align(self) -> int:
        """Begin where a sample of both rates falls, so as to make the same samples as one that began at zero.

        Gives the number of the first.
        """
        self._dropping = -self._position % (self._own_rate // math.gcd(self._own_rate, self._rate))
        self._position += self._dropping
        return self._position * self._rate // self._own_rate

    def add(self, frame: av.AudioFrame) -> bool:
        """False for a frame of another shape."""
        frame.pts = None
        try:
            self._gathered.write(frame)
        except ValueError:
            return False
        return True

    def drain(self) -> Iterator[Samples]:
        if self._dropping:
            self._gathered.read(self._dropping, partial=True)
            self._dropping = 0
        gathered = self._gathered.read()
        for frame in self._to_float.resample(gathered) if gathered else ():
            channels = self._checked(_channels(frame))
            self._position += frame.samples
            rows = _fitted(channels, self._columns) if self._columns else [self._mixdown(channels)]
            yield from self._resample([self._frame(row) for row in rows])

    def finish(self) -> Iterator[Samples]:
        yield from self.drain()
        yield from self._resample([None] * len(self._resamplers))

    def _checked(self, channels: list[Samples]) -> list[Samples]:
        if all(each.min() > -_LOUDEST and each.max() < _LOUDEST for each in channels):  # False for NaN too.
            return channels
        is_sound = np.abs(channels) < _LOUDEST
        times = (self._position + np.flatnonzero(~is_sound.all(axis=0))) / self._own_rate
        self._note_damage(float(times[0]), float(times[-1]))
        return list(np.where(is_sound, channels, np.float32(0)))

    def _frame(self, row: Samples) -> av.AudioFrame:
        frame = av.AudioFrame.from_ndarray(row[None], format="fltp", layout="mono")
        frame.sample_rate = self._own_rate
        return frame

    def _resample(self, rows: Sequence[av.AudioFrame | None]) -> Iterator[Samples]:
        resampled = [resampler.resample(row) for resampler, row in zip(self._resamplers, rows, strict=True)]
        for frames in zip(*resampled, strict=True):
            runs = [_channels(frame)[0] for frame in frames]
            yield np.column_stack(runs) if self._columns else runs[0]


def _channels(frame: av.AudioFrame) -> list[Samples]:
    """With no copy."""
    return [np.frombuffer(cast(bytes, plane), np.float32, frame.samples) for plane in frame.planes]


def _fitted(channels: list[Samples], count: int) -> list[Samples]:
    """A recording may change its number of channels on the way. Any beyond the first `count` join the last."""
    if len(channels) > count:
        return [*channels[: count - 1], np.mean(channels[count - 1 :], axis=0)]
    return channels + [np.zeros_like(channels[0])] * (count - len(channels))
