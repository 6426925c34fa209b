"""Converting decoded frames to float32 samples at one rate, mixed down or with a column for each channel."""

import math
from collections.abc import Iterator, Sequence
from typing import cast

import av
import numpy as np

from speechfleet.worker.audio.decoding.damage import Damage
from speechfleet.worker.audio.decoding.mixdown import Mixdown
from speechfleet.worker.audio.samples import Samples

#: Frames are converted in chunks that end at multiples of this time, so the mixdown doesn't depend on where reading
#: began.
CHUNK_SECONDS = 10
#: A chunk takes this much input past its end, since the resampler's filter delays its output and
#: would otherwise leave the chunk short.
_FILTER_SECONDS = 0.005
#: The latest audio stays unconverted until this much more follows, since it may prove to be an encoder's padding.
PADDING_SECONDS = 0.2
#: A float sample of this magnitude or more is corrupt.
_MAX_MAGNITUDE = 1e15
#: NumPy's dtype kind, by the first letter of FFmpeg's sample format: u8, s16, flt, dbl.
_DTYPE_KINDS = {"u": "u", "s": "i", "f": "f", "d": "f"}

#: The index of a chunk's first sample in the recording, and its samples.
Chunk = tuple[int, Samples]


class Converter:
    """Converts frames of one rate and layout that follow each other without a gap."""

    def __init__(
        self,
        first: av.AudioFrame,
        seconds: float,
        rate: int,
        columns: int | None,
        damage: Damage,
        overlaps: set[int],
    ) -> None:
        """The `first` frame begins at `seconds`. NaN samples are noted in `damage`.

        The number of each chunk in which two channels' speakers talk at once is added to `overlaps`.
        """
        self._source_rate = first.sample_rate
        self._rate = rate
        self._columns = columns
        self._damage = damage
        self._overlaps = overlaps
        self._position = round(seconds * self._source_rate)
        # The input is padded with zeros back to an instant that is a whole sample at both the source and the target
        # rate. The resampled values are then the same wherever reading began.
        self._leading_zeros = self._position % (self._source_rate // math.gcd(self._source_rate, rate))
        self._output_position = (self._position - self._leading_zeros) * rate // self._source_rate
        self._chunk_end = self._next_chunk_end()
        self._buffer = av.AudioFifo()
        self._mixdown = Mixdown([channel.name for channel in first.layout.channels], self._source_rate)
        # Each resampler is mono. Channels are mixed down first, since resampling a channel costs
        # far more than mixing it.
        self._resamplers = [av.AudioResampler("fltp", "mono", rate, threads=1) for _ in range(columns or 1)]
        self.add(first)

    @property
    def end(self) -> float:
        """The time at which the next frame would begin."""
        return (self._position + self._buffer.samples) / self._source_rate

    def add(self, frame: av.AudioFrame) -> bool:
        """Buffer a frame. Returns False if its rate, layout or format differs from the first frame's."""
        frame.pts = None
        try:
            self._buffer.write(frame)
        except ValueError:
            return False
        return True

    def drain(self) -> Iterator[Chunk]:
        """Convert the whole chunks that are buffered."""
        while self.end >= self._chunk_end / self._source_rate + PADDING_SECONDS:
            yield from self._convert(self._buffer.read(self._chunk_end - self._position))
            self._chunk_end = self._next_chunk_end()

    def finish(self, until: float = math.inf) -> Iterator[Chunk]:
        """Convert what is still buffered, dropping any audio after `until` seconds."""
        count = round(min(until, self.end) * self._source_rate) - self._position
        yield from self._convert(self._buffer.read(count) if count > 0 else None)
        yield from self._resample([None] * len(self._resamplers))

    def _next_chunk_end(self) -> int:
        whole = max(0, self._position) // (CHUNK_SECONDS * self._source_rate) + 1
        return round((whole * CHUNK_SECONDS + _FILTER_SECONDS) * self._source_rate)

    def _convert(self, frame: av.AudioFrame | None) -> Iterator[Chunk]:
        if frame is None:
            return
        channels = _channels(frame)
        if frame.format.name.startswith(("flt", "dbl")):
            channels = self._without_corrupt_samples(channels)
        rows = _fit_channels(channels, self._columns) if self._columns else [self._mixdown(channels)]
        if self._mixdown.has_overlap:
            self._overlaps.add(self._position // (CHUNK_SECONDS * self._source_rate))
        self._position += frame.samples
        if self._leading_zeros:
            rows = [np.pad(row, (self._leading_zeros, 0)) for row in rows]
            self._leading_zeros = 0
        if self._source_rate == self._rate:
            yield self._chunk(rows)
        else:
            yield from self._resample([self._frame(row) for row in rows])

    def _without_corrupt_samples(self, channels: list[Samples]) -> list[Samples]:
        """Replace NaN, infinite and absurdly large samples with zeros, and note them as damage."""
        with np.errstate(over="ignore", invalid="ignore"):
            # A fast check for the usual case of no corrupt samples. A NaN fails it too, as it fails any comparison.
            if all(np.vecdot(each, each) < _MAX_MAGNITUDE**2 for each in channels):
                return channels
        is_valid = np.abs(channels) < _MAX_MAGNITUDE
        if is_valid.all():
            return channels
        times = (self._position + np.flatnonzero(~is_valid.all(axis=0))) / self._source_rate
        self._damage.note(float(times[0]), float(times[-1]))
        return list(np.where(is_valid, channels, np.float32(0)))

    def _frame(self, row: Samples) -> av.AudioFrame:
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(row)[None], format="fltp", layout="mono")
        frame.sample_rate = self._source_rate
        return frame

    def _resample(self, rows: Sequence[av.AudioFrame | None]) -> Iterator[Chunk]:
        resampled = [resampler.resample(row) for resampler, row in zip(self._resamplers, rows, strict=True)]
        for frames in zip(*resampled, strict=True):
            yield self._chunk([_channels(frame)[0] for frame in frames])

    def _chunk(self, rows: list[Samples]) -> Chunk:
        first = self._output_position
        self._output_position += len(rows[0])
        return first, np.column_stack(rows) if self._columns else rows[0]


def _channels(frame: av.AudioFrame) -> list[Samples]:
    """A frame's channels as float32 from -1 to 1, with no copy if they are that already."""
    dtype = np.dtype(f"{_DTYPE_KINDS[frame.format.name[0]]}{frame.format.bytes}")
    interleaved = 1 if frame.format.is_planar else frame.layout.nb_channels
    planes = [np.frombuffer(cast(bytes, plane), dtype, frame.samples * interleaved) for plane in frame.planes]
    channels = [plane[at::interleaved] for plane in planes for at in range(interleaved)]
    if dtype.kind == "f":
        with np.errstate(over="ignore", invalid="ignore"):
            return [np.ascontiguousarray(channel, np.float32) for channel in channels]
    scaled = [np.multiply(channel, 2.0 ** (1 - 8 * dtype.itemsize), dtype=np.float32) for channel in channels]
    return [channel - 1 for channel in scaled] if dtype.kind == "u" else scaled


def _fit_channels(channels: list[Samples], count: int) -> list[Samples]:
    """Fit to `count` channels, since a recording may change its layout midway.

    Extra channels are averaged into the last, and missing ones are silent.
    """
    if len(channels) > count:
        return [*channels[: count - 1], np.mean(channels[count - 1 :], axis=0)]
    return channels + [np.zeros_like(channels[0]) for _ in range(count - len(channels))]
