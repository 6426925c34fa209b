"""Parsing the WAV and ID3 header fields that are needed before FFmpeg opens a file."""

import re
import struct
from collections.abc import Callable

#: The magic bytes of metadata tags, which concatenated files have between their frames.
TAGS = (b"ID3", b"TAG", b"APETAGEX")
# A WAV data size from this value up may be a placeholder. A streaming recorder can't go back to fill in the size, and
# leaves zero or a value near 2 or 4 GiB.
_PLACEHOLDER_SIZE = 0x7F00_0000

#: A function `(count, offset)` that reads bytes without moving the file's position.
Peek = Callable[[int, int], bytes]


def read_wav_header(peek: Peek, end: int) -> tuple[int | None, float | None]:
    """Returns the offset of the data chunk's size field (None unless that size is wrong), and the audio's seconds.

    The size is wrong if it is a streaming recorder's placeholder, or if more audio follows the chunk's stated end.
    """
    position = 12
    bytes_per_second = 0
    for _ in range(100):
        chunk = peek(20, position).ljust(20, b"\0")
        name, size = struct.unpack_from("<4sI", chunk)
        if name == b"fmt ":
            (bytes_per_second,) = struct.unpack_from("<I", chunk, 16)
        position += 8 + size
        if name == b"data":
            start = position - size
            is_placeholder = position > end and size >= _PLACEHOLDER_SIZE
            has_more_audio = position + 8 < end and not any(
                _is_trailer(peek, position + pad, end) for pad in (0, 1)
            )
            is_stale = is_placeholder or has_more_audio
            audio_bytes = end - start if is_stale else size
            seconds = audio_bytes / bytes_per_second if bytes_per_second else None
            return start - 4 if is_stale else None, seconds
        position += size % 2
    return None, None


def _is_trailer(peek: Peek, position: int, end: int) -> bool:
    """Whether a RIFF chunk or a tag begins at `position`."""
    name, size = struct.unpack("<4sI", peek(8, position))
    is_chunk = re.fullmatch(rb"[\w ]{4}", name) is not None and position + size <= end
    return is_chunk or name[:3] in (b"ID3", b"TAG")


def id3_size(head: bytes) -> int:
    """The size of the ID3v2 tag at the start of `head`, or zero if there is none."""
    size = sum(byte << 7 * place for place, byte in enumerate(reversed(head[6:10])))
    return 10 + size if head.startswith(b"ID3") else 0
