"""The little that must be read of a file's header before FFmpeg gets it."""

import re
import struct
from collections.abc import Callable

#: Files that were joined end to end have these between their frames.
TAGS = (b"ID3", b"TAG", b"APETAGEX")
# A recorder that can't go back to its header writes a size near 2 or 4 GiB, or none.
_PLACEHOLDER_SIZE = 0x7F00_0000

#: Reads a count of bytes at an offset.
Peek = Callable[[int, int], bytes]


def read_wav_header(peek: Peek, end: int) -> tuple[int | None, float | None]:
    """Returns the offset of the data chunk's size if that was never filled in, and the audio's seconds."""
    position, bytes_per_second = 12, 0
    for _ in range(100):
        chunk = peek(20, position).ljust(20, b"\0")
        name, size = struct.unpack_from("<4sI", chunk)
        if name == b"fmt ":
            (bytes_per_second,) = struct.unpack_from("<I", chunk, 16)
        position += 8 + size
        if name == b"data":
            start = position - size
            stale = (position > end and size >= _PLACEHOLDER_SIZE) or (
                position + 8 < end and not any(_is_trailer(peek, position + pad, end) for pad in (0, 1))
            )
            seconds = (end - start if stale else size) / bytes_per_second if bytes_per_second else None
            return start - 4 if stale else None, seconds
        position += size % 2
    return None, None


def _is_trailer(peek: Peek, position: int, end: int) -> bool:
    name, size = struct.unpack("<4sI", peek(8, position))
    is_chunk = re.fullmatch(rb"[\w ]{4}", name) is not None and position + size <= end
    return is_chunk or name[:3] in (b"ID3", b"TAG")


def id3_size(head: bytes) -> int:
    """The size of the ID3v2 tag that these bytes begin with, or zero."""
    size = sum(byte << 7 * place for place, byte in enumerate(reversed(head[6:10])))
    return 10 + size if head.startswith(b"ID3") else 0
