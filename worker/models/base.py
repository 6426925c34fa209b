"""The two halves that every kind has, and what a kind is told when it loads."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from pydantic import BaseModel, TypeAdapter

from speechfleet.contract.requests import Request
from speechfleet.contract.results import Result
from speechfleet.contract.units import UnitInfo
from speechfleet.worker.audio.speaker import Arrays, Extract, Speaker
from speechfleet.worker.models.pieces import Piece
from speechfleet.worker.residency.faults import OutOfMemory

Asked = TypeVar("Asked", bound=Request)
Share = TypeVar("Share")
Item = TypeVar("Item")
Value = TypeVar("Value")
Input = TypeVar("Input")
Answer = TypeVar("Answer")

#: Is told what a load is doing, and how far that has come if that is known.
Announce = Callable[[str, float | None], None]


def _no_speaker_cache(speaker: Speaker, model: str, extract: Extract) -> Arrays:
    raise LookupError(f"{speaker.name} is an enrolled voice, which only a worker can find")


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
    #: The speaker cache: `Speakers.derive` for an enrolled voice, and `Speakers.cached` for a built-in one.
    derive: Callable[[Speaker, str, Extract], Arrays] = _no_speaker_cache
    cached: Callable[[str, str, Callable[[], Arrays]], Arrays] = lambda _, __, derive: derive()
    #: The units that a refusal may point to.
    fleet: Mapping[str, UnitInfo] = field(default_factory=dict)
    #: Whether another engine can use the device too.
    can_use: Callable[[str], bool] = lambda _: True


@dataclass(frozen=True)
class Output(Generic[Value]):
    """What has been made of one item."""

    value: Value
    #: The share of the whole job that its part has done with this item.
    progress: float
    #: What a client that streams the job gets now.
    streamed: Sequence[BaseModel] = ()


class Processor(ABC, Generic[Asked, Share, Item, Value]):
    """The half of a kind that runs in a job process. It has the tokenizer and the settings, but no weights.

    Several threads call it at once, each for a part of its own.
    """

    #: The type of an output's value. Values are saved in Redis, so changing it changes the record format.
    value_type: ClassVar[Any] = Any

    @abstractmethod
    def prepare(
        self, request: Asked, part: Share, done: Sequence[Value]
    ) -> Iterator[tuple[Item, Piece | None]]:
        """Cut a part into items, after those that gave `done`. Each comes with its piece, if it needs the model."""

    @abstractmethod
    def complete(self, item: Item, answer: Any) -> Output[Value]:
        """Make an item's output from the model's answer, which is None for an item with no piece. Items go in order."""

    @abstractmethod
    def finalize(self, request: Asked, part: Share, values: Sequence[Value]) -> Result:
        """Build a job's result from all its parts' values. `part` is the one that finished last."""

    def dump(self, values: Sequence[Value]) -> list[Any]:
        return [self._adapter.dump_python(value, mode="json") for value in values]

    def load(self, dumped: Sequence[Any]) -> list[Value]:
        return list(map(self._adapter.validate_python, dumped))

    @cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.value_type)


AnyProcessor = Processor[Any, Any, Any, Any]


class Model(ABC, Generic[Input, Answer]):
    """The half of a kind that runs in the device process. It has the weights, and only one thread calls it."""

    #: The most weight that `run` takes at once, and what a piece usually weighs.
    batch_size: int = 1
    piece_weight: int = 1
    #: Whether a batch is padded to its longest piece. It then holds pieces of like weight, and not the next in order.
    pads: bool = False
    #: Whether `run` may last any time, so that no job is taken before the last has ended.
    is_serial: bool = False
    #: Whether `run` advances its inputs by one step, and answers with an `Interim` until one is done. It gets the same
    #: objects at each step, and an input that is left out has left.
    is_stepped: bool = False

    def __init__(self, new_processor: Callable[[], AnyProcessor]) -> None:
        """`new_processor` is pickled for each job process, so it must be a class or a `partial` of plain data."""
        self.new_processor = new_processor
        #: For the parts that run on threads of the device process.
        self.processor = new_processor()

    @abstractmethod
    def run(self, inputs: Sequence[Input]) -> Sequence[Answer]:
        """Run one batch on the device. Its inputs may come from several jobs, and from any engine's processor."""

    def close(self) -> None:
        """Free whatever dropping the model would not."""


AnyModel = Model[Any, Any]
