"""What the device process knows of each runner, each leased part and each submitted piece."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from speechfleet.scheduler.policy.queue_arbiter import HIGH
from speechfleet.worker.jobs.messages import HasMore, PartInfo, Take

#: An urgent part goes before those that were taken up to this long before it, so that none waits for ever.
_URGENT_LEAD_SECONDS = 15


@dataclass(eq=False)
class Runner:
    send: Callable[..., None]
    #: The units whose processors it has been offered, and those that it has built.
    offered: set[str] = field(default_factory=set)
    units: set[str] = field(default_factory=set)
    #: The request that it has not replied to yet.
    take: Take | None = None
    #: The tokens of the leases whose outcomes it has committed and not yet published.
    publishing: set[str] = field(default_factory=set)


class QueuedPiece(NamedTuple):
    part: "TrackedPart"
    number: int
    input: Any
    weight: int
    is_awaited: bool
    is_follow_up: bool
    since: float


@dataclass(eq=False, slots=True)
class TrackedPart:
    info: PartInfo
    unit: str
    runner: Runner
    #: It was taken on its priority's turn, ahead of urgent jobs, so it gets an answer before it can be preempted.
    has_turn: bool
    taken_at: float = field(default_factory=time.monotonic)
    #: Its pieces that wait for a batch, in order.
    queued: list[QueuedPiece] = field(default_factory=list)
    is_in_batch: bool = False
    #: It has been in a batch since it was taken.
    has_run: bool = False
    is_prepared: bool = False
    has_more: HasMore | None = None
    is_preempted: bool = False
    is_stopped: bool = False
    #: It is outside of any run, and is not asking for its unit.
    is_away: bool = False
    #: It was in a batch that failed, so it runs alone to see whether it was the cause.
    runs_alone: bool = False
    #: It was on the device when that failed or ran out of memory.
    is_suspect: bool = False
    #: The piece that it waits for, and the batches that have answered it since it began to.
    awaited: int = 0
    unreported_batches: int = 0
    #: What its next `Answered` reports.
    queue_seconds: float = 0
    batch_seconds: float = 0
    device_seconds: float = 0

    @property
    def is_urgent(self) -> bool:
        return self.info.rank == HIGH or self.has_turn

    @property
    def turn(self) -> float:
        """The sort key for parts. The lowest goes first."""
        return self.taken_at - _URGENT_LEAD_SECONDS * self.is_urgent

    @property
    def needs_device(self) -> bool:
        return self.is_in_batch or bool(self.queued) or not self.is_prepared

    @property
    def stage(self) -> str:
        if self.is_in_batch:
            return "decoding"
        return "ready" if self.queued else "finalizing" if self.is_prepared else "preparing"
