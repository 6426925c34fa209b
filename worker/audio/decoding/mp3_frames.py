"""Finding an MP3's frames by their headers, which gives the time at any byte offset without decoding."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from speechfleet.worker.audio.decoding.headers import TAGS, Peek

#: Layer III's bit rates in kbit/s: for MPEG 1, and for MPEG 2 and 2.5.
_BIT_RATES = (
    (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
)
_SAMPLE_RATES = (44_100, 48_000, 32_000)
_SYNC = rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]"
_HEADER = re.compile(_SYNC + b"[%b]" % re.escape(bytes(byte for byte in range(16, 240) if byte & 12 != 12)))
_END = b"|".join([*TAGS, rb"\Z"])
#: The number of frames that go to the codec at once. With many more, the output no longer fits in the CPU's cache.
_BATCH_FRAMES = 32
_MAX_FRAME_BYTES = 1441
_BATCH_BYTES = (_BATCH_FRAMES + 1) * _MAX_FRAME_BYTES
_READ_BYTES = 2**18


@dataclass(frozen=True)
class Framing:
    """The duration, sizes and byte patterns of the frames of one MPEG version and sample rate."""

    seconds: float
    #: The mean bytes in a frame, by the header's bit-rate index. The mean is fractional, since some
    #: frames have a padding byte.
    sizes: dict[int, float]
    #: Matches one frame, but only if a header, a tag or the file's end follows it. Otherwise damage
    #: may have changed the frame's size.
    one_frame: re.Pattern[bytes]
    batch: re.Pattern[bytes]
    #: Matches three frames in a row, which random bytes are very unlikely to do.
    three_frames: re.Pattern[bytes]


class FramePosition(NamedTuple):
    """The start of a frame."""

    seconds: float
    offset: int
    #: The bytes of tags before the frame, which don't count towards the bit rate.
    tag_bytes: int
    framing: Framing


class FrameGroup(NamedTuple):
    """Consecutive frames between two positions. A group with zero `frames` is a damaged span."""

    start: FramePosition
    end: FramePosition
    frames: int


class FrameScanner:
    def __init__(self, peek: Peek, size: int) -> None:
        self._peek = peek
        self._size = size
        self._data = b""
        self._data_offset = 0

    def find(self, offset: int) -> tuple[int, Framing | None]:
        """The offset and framing of the first valid frames at or after `offset`, or the file's size and None."""
        while offset < self._size:
            index = self._load(offset)
            header = _HEADER.search(self._data, index, index + _MAX_FRAME_BYTES + 2)
            if header is None:
                offset += _MAX_FRAME_BYTES
                continue
            offset += header.start() - index
            framing = _framing(header[0][1] >> 3 & 3, header[0][2] >> 2 & 3)
            if framing.three_frames.match(self._data, header.start()):
                return offset, framing
            offset += 1
        return self._size, None

    def walk(self, position: FramePosition) -> Iterator[FrameGroup]:
        while position.offset < self._size:
            count, end = self._advance(position)
            if end.seconds > position.seconds:  # Tags take no time.
                yield FrameGroup(position, end, count)
            position = end

    def read(self, start: int, end: int) -> bytes:
        index = self._load(start)
        return self._data[index : index + end - start]

    def _advance(self, position: FramePosition) -> tuple[int, FramePosition]:
        """Pass over a batch of frames, one frame, tags or damage. Returns the count of frames and the next position."""
        seconds, offset, tag_bytes, framing = position
        index = self._load(offset)
        for count, pattern in ((_BATCH_FRAMES, framing.batch), (1, framing.one_frame)):
            if found := pattern.match(self._data, index):
                return count, FramePosition(
                    seconds + count * framing.seconds, offset + found.end() - index, tag_bytes, framing
                )
        is_tag = self._data.startswith(TAGS, index)
        is_frame = _HEADER.match(self._data, index)
        following, found_framing = self.find(offset)
        next_framing = found_framing or framing
        size = following - offset
        if is_tag or not size:
            return 0, FramePosition(seconds, following, tag_bytes + size, next_framing)
        # The file's last frame may be truncated or padded, so a wrong size there doesn't count as damage.
        if is_frame and following == self._size and size < _MAX_FRAME_BYTES:
            return 1, FramePosition(seconds + framing.seconds, following, tag_bytes, framing)
        # Estimate the frames lost to damage from its size and the mean bit rate so far. At a
        # constant rate that is exact.
        lost = max(1, round(size * seconds / max(1, offset - tag_bytes) / framing.seconds))
        return 0, FramePosition(seconds + lost * framing.seconds, following, tag_bytes, next_framing)

    def _load(self, offset: int) -> int:
        """Make sure that the buffer holds a batch of frames from `offset` on.

        Returns the offset's index in the buffer.
        """
        index = offset - self._data_offset
        if index >= 0 and self._data_offset + len(self._data) >= min(offset + _BATCH_BYTES, self._size):
            return index
        # Keep the buffered bytes from `offset` on instead of reading them again, since even a small seek backwards
        # makes a remote file fetch megabytes again.
        kept = self._data[index:] if index >= 0 else b""
        self._data = kept + self._peek(_READ_BYTES, offset + len(kept))
        self._data_offset = offset
        return 0


@cache
def _framing(version: int, rate_index: int) -> Framing:
    divisor = {3: 1, 2: 2, 0: 4}[version]
    samples = 1152 if divisor == 1 else 576
    rate = _SAMPLE_RATES[rate_index] // divisor
    sizes = {index: samples * 125 * kbits / rate for index, kbits in enumerate(_BIT_RATES[divisor > 1], 1)}
    # One pattern for each value of a header's third byte, which gives the frame's size. The lowest bits of the second
    # and third bytes (the CRC and private flags) don't affect the size, so they may have any value.
    bodies = [
        _any_low_bit(index << 4 | rate_index << 2 | padding << 1) + b".{%d}" % (int(size) + padding - 3)
        for index, size in sizes.items()
        for padding in (0, 1)
    ]
    frame = rb"(?:\xff%b(?:%b))" % (_any_low_bit(0xE2 | version << 3), b"|".join(bodies))
    followed = b"(?=%b|%b)" % (_SYNC, _END)
    return Framing(
        samples / rate,
        sizes,
        one_frame=re.compile(frame + followed, re.DOTALL),
        batch=re.compile(b"%b{%d}%b" % (frame, _BATCH_FRAMES, followed), re.DOTALL),
        three_frames=re.compile(b"(?:%b|%b){3}" % (frame, b"(?=%b)" % _END), re.DOTALL),
    )


def _any_low_bit(byte: int) -> bytes:
    """A pattern for `byte` with its lowest bit either clear or set."""
    return rb"[\x%02x\x%02x]" % (byte, byte + 1)
