"""What the device process knows of each runner, each leased part and each submitted piece."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from speechfleet.scheduler.policy.queue_arbiter import HIGH
from speechfleet.worker.jobs.messages import ClaimParts, HasMoreParts, PartInfo

#: An urgent part, such as a `high` job's, is ordered for batches as if it had been claimed this much earlier. Parts
#: that have waited longer still go first, so none starves.
_URGENT_LEAD_SECONDS = 15


@dataclass(eq=False)
class RunnerHandle:
    """The device process's view of a `JobRunner`, whether that is local or in a job process."""

    send: Callable[..., None]
    #: The units whose processors the runner has been told to build.
    offered_units: set[str] = field(default_factory=set)
    #: The units whose processors the runner has finished building.
    ready_units: set[str] = field(default_factory=set)
    #: The request to claim parts that the runner has not yet replied to.
    pending_claim: ClaimParts | None = None
    #: The tokens of the leases whose parts have ended, and whose outcomes the runner has not yet published.
    publishing: set[str] = field(default_factory=set)


class QueuedPiece(NamedTuple):
    """A submitted `Piece` that waits for a batch. `input`, `weight` and `is_awaited` are the piece's own fields."""

    part: "TrackedPart"
    number: int
    input: Any
    weight: int
    is_awaited: bool
    is_follow_up: bool
    queued_at: float


@dataclass(eq=False, slots=True)
class TrackedPart:
    info: PartInfo
    unit: str
    runner: RunnerHandle
    #: Whether the part is owed one batch before `high` jobs may preempt it: Celery delivered it, or the round robin
    #: between priorities put it ahead of them. Its first answer clears the flag.
    outranks_high: bool
    claimed_at: float = field(default_factory=time.monotonic)
    #: The pieces that wait for a batch, in order.
    queued: list[QueuedPiece] = field(default_factory=list)
    #: How many of the batches on the device have pieces of this part.
    running_batches: int = 0
    #: Whether the part has been in a batch since it was claimed.
    has_run: bool = False
    is_prepared: bool = False
    has_more: HasMoreParts | None = None
    is_preempted: bool = False
    is_stopped: bool = False
    #: Whether the part is busy with something slow, outside of any run.
    is_detached: bool = False
    #: Set when a batch with this part fails. The part then gets batches of its own, to see whether it was the cause.
    runs_alone: bool = False
    #: Whether the part was in the batch that caused a device error, or out-of-memory at the smallest batch size.
    is_suspect: bool = False
    #: The piece that the part last said it was waiting for.
    awaited_number: int = 0
    #: The batches that have answered the part since it last checkpointed and waited. `decode_burst` limits them.
    unreported_batches: int = 0
    # The timings below accumulate until the part's next `Answered` message carries them.
    queue_seconds: float = 0
    batch_seconds: float = 0
    device_seconds: float = 0
    busy_seconds: float = 0

    @property
    def has_begun(self) -> bool:
        """Whether the model has worked on this part, in this try or an earlier one."""
        return self.has_run or self.info.has_checkpoint

    @property
    def is_in_batch(self) -> bool:
        return self.running_batches > 0

    @property
    def is_urgent(self) -> bool:
        return self.info.rank == HIGH or self.outranks_high

    @property
    def batch_order(self) -> float:
        """The key by which parts are sorted for a batch, lowest first."""
        return self.claimed_at - _URGENT_LEAD_SECONDS if self.is_urgent else self.claimed_at

    @property
    def needs_device(self) -> bool:
        return self.is_in_batch or bool(self.queued) or not self.is_prepared

    @property
    def stage(self) -> str:
        """The field of `Stages` that counts this part."""
        if self.is_in_batch:
            return "decoding"
        if self.queued:
            return "ready"
        return "finalizing" if self.is_prepared else "preparing"
