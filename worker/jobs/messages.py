"""The messages between runners and the device process. A message names a part by its lease's token."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from speechfleet.contract.settings import Settings
from speechfleet.store.fleet.presence import Identity
from speechfleet.store.jobs.leases import Claim, PutBack
from speechfleet.worker.models.base import AnyProcessor
from speechfleet.worker.models.pieces import Piece

# From the device process to a runner.


class Setup(NamedTuple):
    """The first message that a job process gets."""

    settings: Settings
    worker: Identity
    device_pid: int
    log_level: int


class StartPart(NamedTuple):
    """Run the part whose message Celery delivered. The device process has already claimed it."""

    unit: str
    claim: Claim


class ClaimParts(NamedTuple):
    """Claim and run up to `max_parts` parts: the next ones of the job `job_id`, or else riders from `queues`."""

    unit: str
    max_parts: int
    time_limit: float | None
    queues: Sequence[str] = ()
    job_id: str = ""
    #: Whether to also queue a message for the job `job_id`, so that an idle worker takes some of its parts.
    helpers_wanted: bool = False
    #: Whether the round robin between priorities put these parts ahead of waiting `high` jobs.
    outranks_high: bool = False


class UnitLoaded(NamedTuple):
    """The unit is on the device, so the runner is to build its processor."""

    unit: str
    new_processor: Callable[[], AnyProcessor]
    #: The model's name and revision.
    label: str
    #: How long the load took, or zero if the unit was already resident.
    seconds: float


class UnitUnloaded(NamedTuple):
    """Drop the unit's processor."""

    unit: str


class Answered(NamedTuple):
    """One batch's answers for one part."""

    token: str
    #: Pairs of a piece's number and the model's answer.
    answers: list[tuple[int, Any]]
    #: How long the part waited for its first batch. This and the times below cover only the time since the part's
    #: previous `Answered`.
    queue_seconds: float
    #: The whole duration of the batches that the part was in.
    batch_seconds: float
    #: The part's own share of those batches' duration, by its number of pieces.
    device_seconds: float
    #: The same share, of the batches together with the time that the run took before each.
    busy_seconds: float = 0


class Preempt(NamedTuple):
    """Put the part back for a more urgent job, once it has finished and saved the pieces that are already answered."""

    token: str


class Stop(NamedTuple):
    """Raise `error` in the part's thread, at its present or next wait."""

    token: str
    error: Exception


class FlushOutcomes(NamedTuple):
    """Commit and publish the outcomes that are waiting to be coalesced with others."""


class CloseIdleJobs(NamedTuple):
    """Close the inputs that no job needs any more."""


ToRunner = (
    StartPart
    | ClaimParts
    | UnitLoaded
    | UnitUnloaded
    | Answered
    | Preempt
    | Stop
    | FlushOutcomes
    | CloseIdleJobs
)

# From a runner to the device process.


class PartInfo(NamedTuple):
    token: str
    job_id: str
    #: The index of the job's priority: 0 for `high`, 1 for `normal` and 2 for `low`.
    rank: int
    tries: int
    backoffs: int
    #: Whether an earlier try has saved outputs.
    has_checkpoint: bool


class PartsClaimed(NamedTuple):
    """The reply to a `ClaimParts`."""

    parts: list[PartInfo]


class ProcessorReady(NamedTuple):
    """The runner has built the unit's processor."""

    unit: str


class NeedsUnit(NamedTuple):
    """The part's input is open, and it needs its unit loaded."""

    token: str


class Submitted(NamedTuple):
    """A piece for the model to run."""

    token: str
    #: The piece's index among all that the part has submitted.
    number: int
    piece: Piece
    #: Whether the processor asked for this piece through `run_model`, as for a second pass, and is blocked on it.
    is_follow_up: bool = False


class Prepared(NamedTuple):
    """The part has submitted all its pieces, except any that the processor asks for later, such as a second pass."""

    token: str
    #: Why the stage arbiter made its last choice, for `status` to show.
    reason: str | None


class HasMoreParts(NamedTuple):
    """The part's job has a part after it."""

    token: str
    #: How many parts the job has in all, estimated from its audio's header or its text's length.
    expected_parts: int
    #: Whether another runner could start one of the job's parts cheaply.
    is_shareable: bool


class Awaiting(NamedTuple):
    """The part has saved all that it could, and waits for this piece's answer."""

    token: str
    number: int


class Detached(NamedTuple):
    """The part is busy with something slow, such as a download, so the run is to go on without waiting for it."""

    token: str


class Ended(NamedTuple):
    """The part's thread has finished."""

    token: str
    #: How to requeue the part. The device process does that, since it knows the order in which parts were claimed.
    put_back: PutBack | None
    #: Whether the runner still holds the lease to publish the outcome, and will send `LeasesReleased` for it.
    is_publishing: bool


class LeasesReleased(NamedTuple):
    """The runner is done with these leases: it has published their outcomes, or left them to recovery."""

    tokens: list[str]


ToDevice = (
    PartsClaimed
    | ProcessorReady
    | NeedsUnit
    | Submitted
    | Prepared
    | HasMoreParts
    | Awaiting
    | Detached
    | Ended
    | LeasesReleased
)
#: A function that sends its arguments, which are `ToDevice` messages, to the device process together.
SendToDevice = Callable[..., None]
