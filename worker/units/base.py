"""The three steps that every kind has, and what a kind is told when it loads."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar

from pydantic import BaseModel, TypeAdapter

from speechfleet.contract.requests import Request
from speechfleet.contract.results import Result
from speechfleet.contract.units import UnitInfo
from speechfleet.worker.residency.faults import OutOfMemory

Asked = TypeVar("Asked", bound=Request)
Share = TypeVar("Share")
Piece = TypeVar("Piece")
Value = TypeVar("Value")

#: Is told what a load is doing, and how far that has come if that is known.
Announce = Callable[[str, float | None], None]


@dataclass(frozen=True)
class LoadContext:
    #: `cpu`, `mps`, or `cuda` with or without an index.
    device: str
    #: The engine to use, if the kind has any.
    engine: str | None
    threads: int
    #: Where conversions are kept.
    cache: Path
    announce: Announce
    #: `ResidencyManager.make_room` and `use_extra`, for this unit.
    make_room: Callable[[OutOfMemory], None] = lambda _: None
    use_extra: Callable[[str, Callable[[], tuple[Any, int]]], Any] = lambda _, load: load()[0]
    #: The units that a refusal may point to.
    fleet: Mapping[str, UnitInfo] = field(default_factory=dict)
    #: Whether another engine can use the device too.
    can_use: Callable[[str], bool] = lambda _: True


@dataclass(frozen=True)
class Output(Generic[Value]):
    """The decoded result of one piece."""

    value: Value
    #: The share of the whole job that its part has done with this piece.
    progress: float
    #: What a client that streams the job gets now.
    streamed: Sequence[BaseModel] = ()


#: What `decode` returns for a piece: its output, or a function that completes it on the host, as by encoding audio. A
#: part's functions are called one at a time, in order.
Decoded: TypeAlias = Output[Value] | Callable[[], Output[Value]]

#: What `finalize` returns: the result, or a function that builds it while other jobs run. That must not hold the unit.
Finalized: TypeAlias = Result | Callable[[], Result]


@dataclass(eq=False, kw_only=True)
class Live(Generic[Value]):
    """The one piece of a stepped unit's job. It stays on the device for many steps."""

    #: The unit adds to these, and the stage runner takes them away.
    outputs: list[Output[Value]] = field(default_factory=list)
    is_done: bool = False


class Unit(ABC, Generic[Asked, Share, Piece, Value]):
    #: The most weight that `decode` takes at once, and what a piece usually weighs.
    batch_size: int = 1
    piece_weight: int = 1
    #: Whether a batch is padded to its longest piece. It then holds pieces of like weight, and not the next in order.
    pads: bool = False
    #: Whether jobs may be taken and prepared while another decodes. Not so where a decode may last any time.
    overlaps: bool = True
    #: Whether `decode` advances its `Live` pieces by one step and returns nothing. A piece that is left out has left.
    is_stepped: bool = False
    #: The type of an output's value. Values are saved in Redis, so changing it changes the record format.
    value_type: ClassVar[Any] = Any

    @abstractmethod
    def prepare(self, request: Asked, part: Share, done: Sequence[Value]) -> Iterator[Piece]:
        """Cut a part into pieces, lazily, on the CPU. It goes on after the pieces that gave `done`.

        Several parts may be prepared at once, also of one job.
        """

    @abstractmethod
    def decode(self, pieces: Sequence[Piece]) -> Sequence[Decoded[Value]]:
        """Run one batch on the device, with no I/O. Its pieces may come from several jobs."""

    @abstractmethod
    def finalize(self, request: Asked, part: Share, values: Sequence[Value]) -> Finalized:
        """Build a job's result from all its parts' values, on the CPU. `part` is the one that finished last."""

    def weight(self, piece: Piece) -> int:
        """What a piece takes of a batch's budget: one, or a recogniser's seconds. Zero if it needs no model."""
        return 1

    def is_awaited(self, piece: Piece) -> bool:
        """Whether a listener waits for it. It then waits neither for a full batch nor for its job's next pieces."""
        return False

    def dump(self, values: Sequence[Value]) -> list[Any]:
        return [self._adapter.dump_python(value, mode="json") for value in values]

    def load(self, dumped: Sequence[Any]) -> list[Value]:
        return list(map(self._adapter.validate_python, dumped))

    @cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.value_type)

    def close(self) -> None:
        """Free whatever dropping the unit would not."""


AnyUnit = Unit[Any, Any, Any, Any]
