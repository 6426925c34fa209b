"""Finding an MP3's frames by their headers, and with them the time at each place in the file."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from speechfleet.worker.audio.decoding.headers import TAGS, Peek

#: In kbit/s, for MPEG 1 and for the later versions.
_BIT_RATES = (
    (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
)
_SAMPLE_RATES = (44_100, 48_000, 32_000)
_SYNC = rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]"
_HEADER = re.compile(_SYNC + b"[%b]" % re.escape(bytes(byte for byte in range(16, 240) if byte & 12 != 12)))
_END = b"|".join([*TAGS, rb"\Z"])
#: So many frames go to the codec at once. With many more, what it decodes no longer fits in the CPU's cache.
_BATCH = 32
_MAX_FRAME_BYTES = 1441
_BATCH_BYTES = (_BATCH + 1) * _MAX_FRAME_BYTES
_READ_BYTES = 2**18


@dataclass(frozen=True)
class Framing:
    """The frames of one MPEG version and sample rate."""

    seconds: float
    #: By a header's index of the bit rate. Where the size is a fraction, some frames are padded to keep that mean.
    sizes: dict[int, float]
    #: A frame counts only if another or the end follows it, since damage may have changed its size.
    one: re.Pattern[bytes]
    batch: re.Pattern[bytes]
    #: Enough frames in a row to be no accident.
    several: re.Pattern[bytes]


class Place(NamedTuple):
    """The start of a frame."""

    seconds: float
    offset: int
    #: The bytes of tags before it, which don't count towards the bit rate.
    tag_bytes: int
    framing: Framing


class Stretch(NamedTuple):
    """A count of frames, or with a count of zero, damage."""

    start: Place
    end: Place
    frames: int


class Frames:
    def __init__(self, peek: Peek, size: int) -> None:
        self._peek, self._size = peek, size
        self._data, self._data_offset = b"", 0

    def find(self, offset: int) -> tuple[int, Framing | None]:
        """The first frames at or after an offset, or else the file's end."""
        while offset < self._size:
            at = self._load(offset)
            header = _HEADER.search(self._data, at, at + _MAX_FRAME_BYTES + 2)
            if header is None:
                offset += _MAX_FRAME_BYTES
                continue
            offset += header.start() - at
            framing = _framing(header[0][1] >> 3 & 3, header[0][2] >> 2 & 3)
            if framing.several.match(self._data, header.start()):
                return offset, framing
            offset += 1
        return self._size, None

    def walk(self, place: Place) -> Iterator[Stretch]:
        while place.offset < self._size:
            count, end = self._step(place)
            if end.seconds > place.seconds:  # Tags take no time.
                yield Stretch(place, end, count)
            place = end

    def read(self, start: int, end: int) -> bytes:
        at = self._load(start)
        return self._data[at : at + end - start]

    def _step(self, place: Place) -> tuple[int, Place]:
        """Pass over a batch of frames, one frame, tags or damage. Returns the count of frames and the next place."""
        seconds, offset, tag_bytes, framing = place
        at = self._load(offset)
        for count, pattern in ((_BATCH, framing.batch), (1, framing.one)):
            if found := pattern.match(self._data, at):
                return count, Place(
                    seconds + count * framing.seconds, offset + found.end() - at, tag_bytes, framing
                )
        is_tag, is_frame = self._data.startswith(TAGS, at), _HEADER.match(self._data, at)
        following, next_framing = self.find(offset)
        size, next_framing = following - offset, next_framing or framing
        if is_tag or not size:
            return 0, Place(seconds, following, tag_bytes + size, next_framing)
        if is_frame and following == self._size and size < _MAX_FRAME_BYTES:  # The last, cut short or padded.
            return 1, Place(seconds + framing.seconds, following, tag_bytes, framing)
        # As many frames were lost as would fit, at the bit rate so far. At a constant rate, that is exact.
        lost = max(1, round(size * seconds / max(1, offset - tag_bytes) / framing.seconds))
        return 0, Place(seconds + lost * framing.seconds, following, tag_bytes, next_framing)

    def _load(self, offset: int) -> int:
        """Have a batch of frames at this offset in the buffer, and return its index there."""
        at = offset - self._data_offset
        if at >= 0 and self._data_offset + len(self._data) >= min(offset + _BATCH_BYTES, self._size):
            return at
        # No byte is asked for twice, since to go back a little would make a remote file fetch megabytes again.
        kept = self._data[at:] if at >= 0 else b""
        self._data, self._data_offset = kept + self._peek(_READ_BYTES, offset + len(kept)), offset
        return 0


@cache
def _framing(version: int, rate_index: int) -> Framing:
    divisor = {3: 1, 2: 2, 0: 4}[version]
    samples, rate = 1152 if divisor == 1 else 576, _SAMPLE_RATES[rate_index] // divisor
    sizes = {index: samples * 125 * kbits / rate for index, kbits in enumerate(_BIT_RATES[divisor > 1], 1)}
    # A header's third byte gives the frame's size. Its last bit is free, as is that of the second byte.
    bodies = [
        _either(index << 4 | rate_index << 2 | padding << 1) + b".{%d}" % (int(size) + padding - 3)
        for index, size in sizes.items()
        for padding in (0, 1)
    ]
    frame = rb"(?:\xff%b(?:%b))" % (_either(0xE2 | version << 3), b"|".join(bodies))
    followed = b"(?=%b|%b)" % (_SYNC, _END)
    return Framing(
        samples / rate,
        sizes,
        one=re.compile(frame + followed, re.DOTALL),
        batch=re.compile(b"%b{%d}%b" % (frame, _BATCH, followed), re.DOTALL),
        several=re.compile(b"(?:%b|%b){3}" % (frame, b"(?=%b)" % _END), re.DOTALL),
    )


def _either(byte: int) -> bytes:
    return rb"[\x%02x\x%02x]" % (byte, byte + 1)
