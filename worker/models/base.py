"""The base classes of a kind's two halves, `Processor` and `Model`, and the context in which a kind loads."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from pydantic import BaseModel, TypeAdapter

from speechfleet.contract.requests import Request
from speechfleet.contract.results import Result
from speechfleet.contract.units import UnitInfo
from speechfleet.worker.audio.speaker import Arrays, Extract, Speaker
from speechfleet.worker.models.pieces import Piece
from speechfleet.worker.residency.faults import OutOfMemory

RequestT = TypeVar("RequestT", bound=Request)
PartT = TypeVar("PartT")
ItemT = TypeVar("ItemT")
ValueT = TypeVar("ValueT")
InputT = TypeVar("InputT")
AnswerT = TypeVar("AnswerT")

#: A callback for a load's progress. It takes the current activity, and the fraction done if that is known.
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
    #: The folder in which converted models are cached.
    cache: Path
    announce: Announce
    #: `make_room` evicts idle units after out-of-memory. `use_extra` gets an extra model of this unit, such as another
    #: voice, and loads it if need be. Both call the `ResidencyManager`.
    make_room: Callable[[OutOfMemory], None] = lambda _: None
    use_extra: Callable[[str, Callable[[], tuple[Any, int]]], Any] = lambda _, load: load()[0]
    #: Get a voice's arrays, such as its embedding, through the speaker cache: `derive` for an enrolled voice, and
    #: `cached` for a built-in one.
    derive: Callable[[Speaker, str, Extract], Arrays] = _no_speaker_cache
    cached: Callable[[str, str, Callable[[], Arrays]], Arrays] = lambda _, __, derive: derive()
    #: The fleet's units by name, so that an error can suggest one that supports the request.
    fleet: Mapping[str, UnitInfo] = field(default_factory=dict)
    #: Whether an engine, given by name, can run on `device`. A kind asks before it uses a second engine.
    can_use: Callable[[str], bool] = lambda _: True
    #: Whether the load waits for `torch.compile`, as at `pull`. A worker's load leaves that to the background.
    awaits_compiling: bool = False


@dataclass(frozen=True)
class Output(Generic[ValueT]):
    """A processor's output for one item."""

    #: The item's contribution to the result, which is saved so that a retry can resume after it.
    value: ValueT
    #: The fraction of the whole job that this part has done, up to and including this item. Other parts don't count.
    progress: float
    #: What is sent at once to a client that streams the job.
    streamed: Sequence[BaseModel] = ()
    #: The usage that this item adds, by name. It is charged only if the job is stopped, and so has no result to go by.
    used: Mapping[str, float] = field(default_factory=dict)


class Processor(ABC, Generic[RequestT, PartT, ItemT, ValueT]):
    """The half of a kind that runners call. It has the tokenizer and the settings, but no weights.

    A processor cuts a part into items, such as windows or sentences, and turns the model's answers into outputs.
    Several threads call it at once, each for a part of its own.
    """

    #: The type of an output's value. Values are saved in Redis, so changing it changes the record format.
    value_type: ClassVar[Any] = Any

    @abstractmethod
    def prepare(
        self, request: RequestT, part: PartT, done: Sequence[ValueT]
    ) -> Iterator[tuple[ItemT, Piece | None]]:
        """Cut a part into items, skipping those whose values an earlier attempt saved in `done`.

        Each item comes with the piece to submit to the model, or with None if it doesn't need the model.
        """

    @abstractmethod
    def complete(self, item: ItemT, answer: Any) -> Output[ValueT]:
        """Make an item's output from the model's answer, which is None if it had no piece. Items come in order."""

    @abstractmethod
    def finalize(self, request: RequestT, part: PartT, values: Sequence[ValueT]) -> Result:
        """Build a job's result from all its parts' values. `part` is the one that finished last."""

    def dump(self, values: Sequence[ValueT]) -> list[Any]:
        return [self._adapter.dump_python(value, mode="json") for value in values]

    def load(self, dumped: Sequence[Any]) -> list[ValueT]:
        return list(map(self._adapter.validate_python, dumped))

    @cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.value_type)


AnyProcessor = Processor[Any, Any, Any, Any]


class Model(ABC, Generic[InputT, AnswerT]):
    """The half of a kind that runs in the device process. It has the weights, and only one thread calls it."""

    #: The maximum total weight of the pieces in a batch. See `Piece.weight`.
    batch_size: int = 1
    #: The weight of a typical piece, for estimating how many jobs fill a batch.
    piece_weight: int = 1
    #: Whether a batch is padded to its longest piece. If so, the batcher groups pieces of similar weight.
    pads: bool = False
    #: Whether `run` may take arbitrarily long. If so, the worker takes only one job at a time.
    is_serial: bool = False
    #: Whether `run` does one decode step, and answers with an `Interim` for each input that isn't finished. Each call
    #: gets the same input objects again. An input that is missing from a call has left the batch.
    runs_decode_steps: bool = False
    #: Whether, under a backlog, the next batch is started before this one is finished. See `start`.
    overlaps_batches: bool = False

    def __init__(self, new_processor: Callable[[], AnyProcessor]) -> None:
        """`new_processor` is pickled for each job process, so it must be a class or a `partial` of plain data."""
        self.new_processor = new_processor
        #: The processor for parts that run on threads of the device process.
        self.processor = new_processor()

    @abstractmethod
    def run(self, inputs: Sequence[InputT]) -> Sequence[AnswerT]:
        """Run one batch on the device. Inputs may come from several jobs.

        After a fallback to the CPU, inputs may have been prepared for the engine that the unit had before.
        """

    def start(self, inputs: Sequence[InputT]) -> Callable[[], Sequence[AnswerT]]:
        """Queue a batch's first half on the device. Returns a function that does the rest, and gives the answers."""
        return partial(self.run, inputs)

    def close(self) -> None:
        """Free any resources that garbage collection of the model would not."""


AnyModel = Model[Any, Any]
