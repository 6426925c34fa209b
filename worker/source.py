"""A job's input file, as the audio reader sees it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import IO


@dataclass(frozen=True)
class Source:
    #: The file's own name, for messages and for formats that have no header.
    name: str
    open: Callable[[], AbstractContextManager[IO[bytes]]]
    #: A rough length, for progress. Zero where it is not known.
    seconds: float = 0.0
