"""From decoded frames to samples at one rate: mixed down, or with a column for each channel."""

import math
from collections.abc import Iterator, Sequence
from typing import cast

import av
import numpy as np

from speechfleet.worker.audio.decoding.damage import Damage
from speechfleet.worker.audio.decoding.mixdown import Mixdown
from speechfleet.worker.audio.samples import Samples

#: Frames are converted in runs that end at multiples of this, so the mixdown is the same wherever reading began.
RUN_SECONDS = 10
#: A run goes this much further, since the resampler keeps back the end of its input.
_FILTER_SECONDS = 0.005
#: So much stays unconverted until more follows, since it may prove to be an encoder's padding.
PADDING_SECONDS = 0.2
_LOUDEST = 1e15
#: NumPy's kind of number, by the first letter of FFmpeg's sample format: u8, s16, flt, dbl.
_KINDS = {"u": "u", "s": "i", "f": "f", "d": "f"}

#: Samples, after the number of the first.
Run = tuple[int, Samples]


class Converter:
    """Converts frames of one rate and layout that follow each other without a gap."""

    def __init__(
        self, first: av.AudioFrame, seconds: float, rate: int, columns: int | None, damage: Damage
    ) -> None:
        """The `first` frame begins at `seconds`. NaN samples are noted in `damage`."""
        self._own_rate, self._rate = first.sample_rate, rate
        self._columns, self._damage = columns, damage
        self._position = round(seconds * self._own_rate)
        # Zeros reach back to where a sample of both rates falls, so that all readers resample in the same phase.
        self._zeros = self._position % (self._own_rate // math.gcd(self._own_rate, rate))
        self._output_position = (self._position - self._zeros) * rate // self._own_rate
        self._run_end = self._next_run_end()
        self._gathered = av.AudioFifo()
        self._mixdown = Mixdown([channel.name for channel in first.layout.channels], self._own_rate)
        # A resampler takes one channel, and mixing comes first, since to resample costs much more.
        self._resamplers = [av.AudioResampler("fltp", "mono", rate, threads=1) for _ in range(columns or 1)]
        self.add(first)

    @property
    def end(self) -> float:
        """The time at which the next frame would begin."""
        return (self._position + self._gathered.samples) / self._own_rate

    def add(self, frame: av.AudioFrame) -> bool:
        """False for a frame of another shape."""
        frame.pts = None
        try:
            self._gathered.write(frame)
        except ValueError:
            return False
        return True

    def drain(self) -> Iterator[Run]:
        while self.end >= self._run_end / self._own_rate + PADDING_SECONDS:
            yield from self._convert(self._gathered.read(self._run_end - self._position))
            self._run_end = self._next_run_end()

    def finish(self, until: float = math.inf) -> Iterator[Run]:
        """The rest, without any sound after `until`."""
        count = round(min(until, self.end) * self._own_rate) - self._position
        yield from self._convert(self._gathered.read(count) if count > 0 else None)
        yield from self._resample([None] * len(self._resamplers))

    def _next_run_end(self) -> int:
        whole = max(0, self._position) // (RUN_SECONDS * self._own_rate) + 1
        return round((whole * RUN_SECONDS + _FILTER_SECONDS) * self._own_rate)

    def _convert(self, frame: av.AudioFrame | None) -> Iterator[Run]:
        if frame is None:
            return
        channels = _channels(frame)
        if frame.format.name.startswith(("flt", "dbl")):
            channels = self._checked(channels)
        self._position += frame.samples
        rows = _fitted(channels, self._columns) if self._columns else [self._mixdown(channels)]
        if self._zeros:
            rows, self._zeros = [np.pad(row, (self._zeros, 0)) for row in rows], 0
        if self._own_rate == self._rate:
            yield self._run(rows)
        else:
            yield from self._resample([self._frame(row) for row in rows])

    def _checked(self, channels: list[Samples]) -> list[Samples]:
        with np.errstate(over="ignore", invalid="ignore"):
            if all(np.vecdot(each, each) < _LOUDEST**2 for each in channels):  # False for NaN too.
                return channels
        if (is_sound := np.abs(channels) < _LOUDEST).all():
            return channels
        times = (self._position + np.flatnonzero(~is_sound.all(axis=0))) / self._own_rate
        self._damage.note(float(times[0]), float(times[-1]))
        return list(np.where(is_sound, channels, np.float32(0)))

    def _frame(self, row: Samples) -> av.AudioFrame:
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(row)[None], format="fltp", layout="mono")
        frame.sample_rate = self._own_rate
        return frame

    def _resample(self, rows: Sequence[av.AudioFrame | None]) -> Iterator[Run]:
        resampled = [resampler.resample(row) for resampler, row in zip(self._resamplers, rows, strict=True)]
        for frames in zip(*resampled, strict=True):
            yield self._run([_channels(frame)[0] for frame in frames])

    def _run(self, rows: list[Samples]) -> Run:
        first = self._output_position
        self._output_position += len(rows[0])
        return first, np.column_stack(rows) if self._columns else rows[0]


def _channels(frame: av.AudioFrame) -> list[Samples]:
    """As float32 from -1 to 1, with no copy if they are that already."""
    dtype = np.dtype(f"{_KINDS[frame.format.name[0]]}{frame.format.bytes}")
    interleaved = 1 if frame.format.is_planar else frame.layout.nb_channels
    planes = [np.frombuffer(cast(bytes, plane), dtype, frame.samples * interleaved) for plane in frame.planes]
    channels = [plane[at::interleaved] for plane in planes for at in range(interleaved)]
    if dtype.kind == "f":
        with np.errstate(over="ignore", invalid="ignore"):
            return [np.ascontiguousarray(channel, np.float32) for channel in channels]
    scaled = [np.multiply(channel, 2.0 ** (1 - 8 * dtype.itemsize), dtype=np.float32) for channel in channels]
    return [channel - 1 for channel in scaled] if dtype.kind == "u" else scaled


def _fitted(channels: list[Samples], count: int) -> list[Samples]:
    """A recording may change its number of channels on the way. Any beyond the first `count` join the last."""
    if len(channels) > count:
        return [*channels[: count - 1], np.mean(channels[count - 1 :], axis=0)]
    return channels + [np.zeros_like(channels[0]) for _ in range(count - len(channels))]
