"""The little that must be read of a file's header before FFmpeg gets it."""

import io
import re
import struct
from typing import IO

# A recorder that can't go back to its header writes a size near 2 or 4 GiB, or none.
_PLACEHOLDER_SIZE = 0x7F00_0000


def read_wav_header(file: IO[bytes]) -> tuple[int | None, float | None]:
    """Returns the offset of the data chunk's size if that was never filled in, and the audio's seconds."""
    end = file.seek(0, io.SEEK_END)
    position, bytes_per_second = 12, 0
    for _ in range(100):
        file.seek(position)
        chunk = file.read(20).ljust(20, b"\0")
        name, size = struct.unpack_from("<4sI", chunk)
        if name == b"fmt ":
            (bytes_per_second,) = struct.unpack_from("<I", chunk, 16)
        position += 8 + size
        if name == b"data":
            start = position - size
            stale = (position > end and size >= _PLACEHOLDER_SIZE) or (
                position + 8 < end and not any(_is_trailer(file, position + pad, end) for pad in (0, 1))
            )
            seconds = (end - start if stale else size) / bytes_per_second if bytes_per_second else None
            return start - 4 if stale else None, seconds
        position += size % 2
    return None, None


def _is_trailer(file: IO[bytes], position: int, end: int) -> bool:
    file.seek(position)
    name, size = struct.unpack("<4sI", file.read(8))
    is_chunk = re.fullmatch(rb"[\w ]{4}", name) is not None and position + size <= end
    return is_chunk or name[:3] in (b"ID3", b"TAG")


def after_tags(file: IO[bytes], head: bytes) -> bytes:
    tag_size = sum(byte << 7 * place for place, byte in enumerate(reversed(head[6:10])))
    file.seek(10 + tag_size if head.startswith(b"ID3") else 0)
    return file.read(48)
