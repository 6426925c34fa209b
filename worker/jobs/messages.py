"""What job runners and the device process tell each other. A part is named by its lease's token."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from speechfleet.contract.settings import Settings
from speechfleet.store.fleet.presence import Identity
from speechfleet.store.jobs.leases import Claim, PutBack
from speechfleet.worker.models.base import AnyProcessor
from speechfleet.worker.models.pieces import Piece

# From the device process to a runner.


class Setup(NamedTuple):
    """The first thing that a job process is sent."""

    settings: Settings
    worker: Identity
    child_pid: int
    log_level: int


class Start(NamedTuple):
    """Run the part that Celery brought."""

    unit: str
    claim: Claim


class Take(NamedTuple):
    """Claim and run up to `most` riders from `queues`, or else next parts of the job `job_id`."""

    unit: str
    most: int
    time_limit: float | None
    queues: Sequence[str] = ()
    job_id: str = ""
    #: Whether an idle worker should still be invited to help with that job.
    helpers_wanted: bool = False
    #: It is on its priority's turn, ahead of waiting `high` jobs.
    has_turn: bool = False


class Loaded(NamedTuple):
    unit: str
    new_processor: Callable[[], AnyProcessor]
    #: The model and its revision.
    label: str
    #: The time that its load took just now, or zero.
    seconds: float


class Unloaded(NamedTuple):
    unit: str


class Answered(NamedTuple):
    """One batch's answers for one part."""

    token: str
    #: Each with its piece's number.
    answers: list[tuple[int, Any]]
    #: Since the last such message: its wait for its first batch, its batches' whole time, and its share of that.
    queue_seconds: float
    batch_seconds: float
    device_seconds: float


class Preempt(NamedTuple):
    """Save what has been answered, with any second passes that it needs, and go back to the queue."""

    token: str


class Stop(NamedTuple):
    token: str
    error: Exception


class Flush(NamedTuple):
    """Publish now the outcomes that wait for more."""


class Tidy(NamedTuple):
    """Close the inputs that no job needs any more."""


ToRunner = Start | Take | Loaded | Unloaded | Answered | Preempt | Stop | Flush | Tidy

# From a runner to the device process.


class PartInfo(NamedTuple):
    token: str
    job_id: str
    #: The priority's, from 0 for `high`.
    rank: int
    tries: int
    backoffs: int
    #: An earlier try has saved outputs.
    has_begun: bool


class Took(NamedTuple):
    """The reply to a `Take`."""

    parts: list[PartInfo]


class Ready(NamedTuple):
    """The runner has built the unit's processor."""

    unit: str


class Opened(NamedTuple):
    """The part's input is open, and it needs its unit loaded."""

    token: str


class Submitted(NamedTuple):
    token: str
    #: Its index among the part's pieces.
    number: int
    piece: Piece
    #: The part waits for it before it can go on with the others.
    is_follow_up: bool = False


class Prepared(NamedTuple):
    """The part has submitted all its pieces, except for follow-ups."""

    token: str
    #: Why the stage arbiter chose its last step.
    reason: str | None


class HasMore(NamedTuple):
    """The part's job has a part after it."""

    token: str
    #: The job's parts in all, by its header, and whether another runner could start one cheaply.
    expected_parts: int
    is_shareable: bool


class Awaiting(NamedTuple):
    """The part has saved all that it could, and waits for this piece's answer."""

    token: str
    number: int


class Away(NamedTuple):
    """The part is busy with something slow, such as a download, and no other job is to wait for it."""

    token: str


class Ended(NamedTuple):
    token: str
    #: The device process puts parts back, since it knows the order in which they were taken.
    put_back: PutBack | None
    #: Its lease is held until it is `Released`.
    is_publishing: bool


class Released(NamedTuple):
    """These parts' outcomes are published."""

    tokens: list[str]


ToDevice = Took | Ready | Opened | Submitted | Prepared | HasMore | Awaiting | Away | Ended | Released
#: Sends messages together.
Tell = Callable[..., None]
