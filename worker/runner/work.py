"""A job's part as the stage runner sees it, and what the runner asks of whoever gives it jobs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from speechfleet.contract.requests import Request
from speechfleet.contract.status import Stages, Timings
from speechfleet.scheduler.batching import BatchSize
from speechfleet.worker.units.base import Finalized, Output


class Postponed(Exception):
    """The part is put back at once: it was preempted, or must resume from what Redis has saved."""


class TooNew(Exception):
    """A newer client sent the job, with an option or a voice that this worker doesn't know."""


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


class Seal(Protocol):
    """Encrypts a value for Redis, and decrypts it."""

    def close(self, value: Any) -> str: ...

    def open(self, sealed: str) -> Any: ...


@dataclass(eq=False)
class Work:
    request: Request
    part: Part | None
    #: The unit that the job goes to next, if this one's result is not its outcome.
    next_unit: str | None = None
    #: This unit's share of the job's progress.
    share: float = 1
    #: The job's progress once this unit is done.
    reached: float = 1
    #: False while the diarizer works for a recogniser.
    ends_step: bool = True
    #: Whether its outputs go to the job's log.
    is_streamed: bool = True
    seal: Seal | None = None
    #: It has high priority, or was given its own priority's turn.
    is_urgent: bool = False
    #: The values of the pieces that are decoded so far. A later run resumes after them.
    values: list[Any] = field(default_factory=list)
    spent: Timings = field(default_factory=Timings)
    #: Its own share of its batches' time.
    device_seconds: float = 0
    #: It was on the device when that failed or ran out of memory.
    suspect: bool = False


class JobSource(Protocol):
    """Where the runner gets its jobs, and what it reports to. Any of the runner's threads may call it."""

    batch_size: BatchSize

    def take(self, *, ahead: bool) -> Callable[[], Work | None] | None:
        """Claim a rider, without waiting for one. `ahead` says that the device is busy with an earlier batch.

        Returns a function that opens the rider's input, which may be slow. That returns None if the job failed.
        """

    def report(self, work: Work, outputs: Sequence[Output[Any]], *, last: bool) -> Mapping[Work, Exception]:
        """Save the outputs that follow `work.values`. Returns the parts that must now stop, each with the reason."""

    def wants_device(self, unfinished: Sequence[Work]) -> bool:
        """Whether the run should stop between two batches, and leave these jobs for later."""

    def is_closing(self) -> bool:
        """Whether jobs that have not begun should go to `put_back_many` now."""

    def put_back_many(self, works: Sequence[Work]) -> None: ...

    def gather(self, work: Work) -> Sequence[Any] | None:
        """Close a part whose pieces are all decoded.

        Returns all the job's values, unless other parts are unfinished.
        """

    def show(self, stages: Stages) -> None: ...

    def end(self, work: Work, outcome: Finalized | Exception | None, stages: Stages) -> None:
        """End a part. `outcome` is None while other parts are unfinished. `stages` no longer count this job."""
