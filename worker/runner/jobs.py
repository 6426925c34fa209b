"""Where each of a job's pieces is on its way through a pipelined run."""

from collections.abc import Generator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from speechfleet.contract.limits import PART_SECONDS
from speechfleet.worker.runner.work import Work
from speechfleet.worker.units.base import Decoded

#: An urgent job goes before those that were taken up to this long before it, so that none waits for ever.
_URGENT_LEAD_SECONDS = 15


@dataclass(frozen=True, eq=False)
class Piece:
    #: Its index among its part's values.
    number: int
    content: Any
    weight: int
    is_awaited: bool
    ready_at: float


@dataclass(eq=False)
class Job:
    work: Work
    taken_at: float
    #: None once the last piece is prepared.
    pieces: Generator[Any, None, None] | None
    #: The number of the next piece to prepare, and of the next to report.
    prepared: int
    reported: int
    ready: list[Piece] = field(default_factory=list)
    batch: list[Piece] = field(default_factory=list)
    decoded: dict[int, Decoded[Any]] = field(default_factory=dict)
    #: The batches that have given it something to report, and whose report has not ended.
    unreported_batches: int = 0
    #: The stages that a host thread is running for it now.
    steps: set[str] = field(default_factory=set)
    error: Exception | None = None
    #: It was in a batch that failed, so it is decoded alone to see whether it was the cause.
    alone: bool = False
    #: It has been in a batch, in this run or an earlier one.
    has_begun: bool = False
    #: It goes back to its queue, since the worker is closing.
    is_leaving: bool = False

    @property
    def turn(self) -> float:
        """The sort key for jobs. The lowest goes first."""
        return self.taken_at - _URGENT_LEAD_SECONDS * self.work.is_urgent

    @cached_property
    def seconds(self) -> float:
        """About how much sound its part has."""
        return min(self.work.part.seconds, PART_SECONDS) if self.work.part else 0

    @property
    def needs_device(self) -> bool:
        return bool(self.batch) or not (self.error or (self.pieces is None and not self.ready))

    @property
    def can_prepare(self) -> bool:
        return self.pieces is not None and not (self.error or self.is_leaving or "prepare" in self.steps)

    @property
    def can_report(self) -> bool:
        return self.reported in self.decoded and "report" not in self.steps

    @property
    def can_finalize(self) -> bool:
        return not (self.needs_device or self.decoded or self.steps or self.is_leaving)

    @property
    def stage(self) -> str:
        if not self.needs_device:
            return "finalizing"
        return "decoding" if self.batch else "ready" if self.ready else "preparing"

    def fail(self, error: Exception) -> None:
        self.error = self.error or error
        self.ready.clear()
        self.decoded.clear()
        self.unreported_batches = 0

    def close(self) -> None:
        if self.pieces is not None:
            self.pieces.close()
