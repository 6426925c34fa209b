"""A job's input file, as the audio reader sees it."""

import io
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import IO, Any


@dataclass(frozen=True)
class Source:
    #: The file's own name, for messages and for formats that have no header.
    name: str
    open: Callable[[], AbstractContextManager[IO[bytes]]]
    #: The length that `measure` gave, or zero if it is not known. A reader checks the header against it to seek.
    seconds: float = 0.0
    #: The sound track, from 1. Unset, it is the file's default.
    track: int | None = None


class PositionedFile(io.RawIOBase):
    """A file with a position of its own, over a function that reads a count of bytes at an offset."""

    def __init__(self, read_at: Callable[[int, int], bytes], size: Callable[[], int]) -> None:
        self._read_at, self._size, self._position = read_at, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._read_at(len(buffer), self._position)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        offset += self._size() if whence == io.SEEK_END else self._position * (whence == io.SEEK_CUR)
        if offset < 0:
            raise ValueError("negative seek position")
        self._position = offset
        return offset
