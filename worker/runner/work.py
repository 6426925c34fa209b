"""A job's part as the stage runner sees it, and what the runner asks of whoever gives it jobs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from speechfleet.contract.requests import Request
from speechfleet.contract.results import Result
from speechfleet.contract.status import Stages, Timings
from speechfleet.scheduler.batching import BatchSize
from speechfleet.worker.units.base import Output


class Postponed(Exception):
    """The part gives way, or must go on from what Redis has kept of it."""


class Part(Protocol):
    """A share of a recording or a text."""

    number: int

    @property
    def place(self) -> str | None:
        """`middle`, `last`, or `beyond` the end. It may be unknown until the part is prepared."""

    @property
    def seconds(self) -> float:
        """About how much sound the whole job has."""

    @property
    def expects_more(self) -> bool:
        """Whether the job seems to have other parts, before any is prepared."""

    def finish(self) -> None:
        """Let go of what it has read."""


@dataclass(eq=False)
class Work:
    request: Request
    part: Part | None
    #: The unit that the job goes to next, if this one's result is not its outcome.
    then: str | None = None
    #: This unit's share of the job's progress.
    share: float = 1
    #: It has high priority, or was given its own priority's turn.
    is_urgent: bool = False
    #: What each piece gave, so far. A run goes on from here.
    values: list[Any] = field(default_factory=list)
    spent: Timings = field(default_factory=Timings)
    #: Its own share of its batches' time.
    device_seconds: float = 0
    #: It was on the device when that failed or ran out of memory.
    suspect: bool = False


class Desk(Protocol):
    """Any of the runner's threads may call it."""

    batch_size: BatchSize

    def take(self, *, ahead: bool) -> Callable[[], Work | None] | None:
        """A rider, without waiting for one. `ahead` says that the device is busy with an earlier batch.

        What it gives opens the rider's input, which may be slow, and gives nothing if that has ended the job.
        """

    def report(self, work: Work, outputs: Sequence[Output[Any]], *, last: bool) -> Mapping[Work, Exception]:
        """Hear the outputs that follow `work.values`. Gives the parts that must now stop, each with the reason."""

    def wants_device(self, unfinished: Sequence[Work]) -> bool:
        """Whether the run should stop between two batches, and leave these jobs for later."""

    def is_closing(self) -> bool:
        """Whether jobs that have not begun should go to `put_back` now."""

    def put_back(self, works: Sequence[Work]) -> None: ...

    def gather(self, work: Work) -> Sequence[Any] | None:
        """Close a part whose pieces are all decoded. Gives all the job's values, unless other parts are unfinished."""

    def show(self, stages: Stages) -> None: ...

    def end(self, work: Work, outcome: Result | Exception | None, stages: Stages) -> None:
        """There is no outcome while other parts are unfinished. `stages` no longer count this job."""
