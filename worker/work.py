"""A job as the stage runner sees it, and what the runner asks of whoever gives it jobs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from speechfleet.contract.requests import Request
from speechfleet.contract.results import Result
from speechfleet.contract.status import Stages, Timings
from speechfleet.scheduler.batching import BatchSize
from speechfleet.worker.source import Source
from speechfleet.worker.units.base import Output


@dataclass(eq=False)
class Work:
    request: Request
    source: Source | None
    #: What each piece gave, so far. A run goes on from here.
    values: list[Any] = field(default_factory=list)
    spent: Timings = field(default_factory=Timings)
    #: Its own share of its batches' time.
    device_seconds: float = 0
    #: What going on from `values` cost, less the time decoded since. Until that is paid, it makes way for nothing,
    #: or a long recording would spend ever more of its time on being read again.
    debt_seconds: float = 0
    #: It was on the device when that failed or ran out of memory.
    suspect: bool = False


class Desk(Protocol):
    """Either of the runner's threads may call it."""

    batch_size: BatchSize

    def take(self, *, ahead: bool) -> Work | None:
        """A rider, without waiting for one. `ahead` says that the device is busy with an earlier batch."""

    def report(self, work: Work, outputs: Sequence[Output[Any]], *, last: bool) -> bool:
        """Hear the outputs that follow `work.values`, and say whether the job is still wanted."""

    def wants_device(self, unfinished: Sequence[Work]) -> bool:
        """Whether the run should stop between two batches, and leave these jobs for later."""

    def show(self, stages: Stages) -> None: ...

    def end(self, work: Work, outcome: Result | Exception, stages: Stages) -> None:
        """`stages` no longer count this job."""
