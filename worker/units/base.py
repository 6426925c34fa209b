"""The three steps that every kind has, and what a kind is told when it loads."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from speechfleet.contract.requests import Request
from speechfleet.contract.results import Result, Segment
from speechfleet.worker.source import Source

Asked = TypeVar("Asked", bound=Request)
Piece = TypeVar("Piece")
Value = TypeVar("Value")

#: Hears what a load is doing, and the share of that which is done, where that is known.
Announce = Callable[[str, float | None], None]


@dataclass(frozen=True)
class LoadContext:
    #: `cpu`, `mps`, or `cuda` with or without an index.
    device: str
    threads: int
    #: Where conversions are kept.
    cache: Path
    announce: Announce


@dataclass(frozen=True)
class Output(Generic[Value]):
    """What one piece gave."""

    value: Value
    #: The share of its job that is done with this piece.
    progress: float
    #: What a client that streams the job gets now.
    segments: Sequence[Segment] = ()


class Unit(ABC, Generic[Asked, Piece, Value]):
    #: The most pieces that `decode` takes at once.
    batch_size: int = 1
    #: The seconds that one job may take once the unit is loaded.
    time_limit: float | None = None

    @abstractmethod
    def prepare(self, request: Asked, source: Source | None) -> Iterator[Piece]:
        """Cut a job into pieces, lazily, on the CPU."""

    @abstractmethod
    def decode(self, pieces: Sequence[Piece]) -> list[Output[Value]]:
        """Run one batch on the device. Its pieces may come from several jobs, each job's in order."""

    @abstractmethod
    def finalize(self, request: Asked, values: Sequence[Value]) -> Result:
        """Build a job's result, on the CPU."""

    def close(self) -> None:
        """Give back what dropping the unit would not."""
