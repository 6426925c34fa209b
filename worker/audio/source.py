"""A job's input file, as the audio reader sees it."""

import io
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import IO, Any


@dataclass(frozen=True)
class Source:
    #: The file's name, for error messages and to identify formats that have no header.
    name: str
    open: Callable[[], AbstractContextManager[IO[bytes]]]
    #: The duration that `measure` gave, or zero if unknown. A reader seeks only if the header agrees with it.
    seconds: float = 0.0
    #: The audio track's number, from 1. None means the file's default track.
    track: int | None = None


class PositionedFile(io.RawIOBase):
    """A seekable file object on top of a function `read_at(count, offset)`."""

    def __init__(self, read_at: Callable[[int, int], bytes], size: Callable[[], int]) -> None:
        self._read_at = read_at
        self._size = size
        self._position = 0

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
        if whence == io.SEEK_END:
            offset += self._size()
        elif whence == io.SEEK_CUR:
            offset += self._position
        if offset < 0:
            raise ValueError("negative seek position")
        self._position = offset
        return offset
