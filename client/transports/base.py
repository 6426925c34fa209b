"""What `Fleet`, `Job` and `Voices` ask of their way to the fleet. They hold all that is the same on both ways."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import date
from typing import IO, Any, TypeVar

from speechfleet.client.options import Options
from speechfleet.contract.errors import (
    FleetBusy,
    FleetError,
    FleetUnreachable,
    JobCancelled,
    JobFailed,
    UnknownJob,
)
from speechfleet.contract.requests import REQUESTS, Request
from speechfleet.contract.results import Result, Speech
from speechfleet.contract.speech import Sentence
from speechfleet.contract.status import FleetStatus, JobInfo, State, Usage
from speechfleet.contract.voices import VoiceInfo
from speechfleet.store.fleet.config import FleetConfig
from speechfleet.store.jobs.output_log import LogPage, LogReader
from speechfleet.store.jobs.records import JobOutcome
from speechfleet.store.redis.waits import Operation, Wait

T = TypeVar("T")

#: How long a wait for a job lasts through an outage.
OUTAGE_SECONDS = 600
#: How a queued job's `activity` begins while no worker serves its unit.
UNSERVED = "waiting: no worker serves"


@dataclass(frozen=True)
class Submission:
    request: Request
    options: Options
    audio: Any


#: The id of a job that was accepted, or why it was not.
Reply = str | FleetError


def holds_back_others(error: FleetError) -> bool:
    """Whether a refusal is for the fleet's or the key's state, and so would meet the next job too."""
    return isinstance(error, FleetUnreachable) or (
        isinstance(error, FleetBusy) and error.quota != "max_priority"
    )


def result_of(outcome: JobOutcome | JobInfo) -> Result:
    """An ended job's result. Raises JobFailed or JobCancelled."""
    if outcome.state != "succeeded" and (error := outcome.error):
        raise (JobCancelled if outcome.state == "cancelled" else JobFailed)(error.code, error.message)
    kind = REQUESTS[outcome.task].result if outcome.task in REQUESTS else Result
    return kind.model_validate(outcome.result)


def unknown_job(job_id: str) -> UnknownJob:
    return UnknownJob(
        "unknown_job", f"There is no job {job_id!r}. Its id may be wrong, or it was deleted or has expired."
    )


class Transport(ABC):
    """Every method raises only `FleetError`. One that takes a job's id raises `UnknownJob` if there is no such job."""

    #: What it talks to, for messages.
    peer: str

    def __init__(self) -> None:
        self._closed = threading.Event()

    def close(self) -> None:
        self._closed.set()

    def check_open(self) -> None:
        if self._closed.is_set():
            raise FleetUnreachable(
                "unreachable", "This Fleet is closed. Read results before leaving its block."
            )

    def is_gone(self) -> bool:
        """Whether waiting for the peer to come back is pointless."""
        return self._closed.is_set()

    def finish(self, operation: Operation[T]) -> T:
        """Run an operation on this thread, and return its result."""
        with closing(operation):
            try:
                while True:
                    self.block(next(operation))
            except StopIteration as end:
                result: T = end.value
                return result

    @abstractmethod
    def block(self, wait: Wait) -> None: ...

    @abstractmethod
    async def wait(self, wait: Wait) -> None:
        """As `block`, for asyncio."""

    @abstractmethod
    async def close_waits(self) -> None: ...

    @abstractmethod
    def owner(self) -> str | None:
        """The name of the key that it acts for."""

    @abstractmethod
    def fleet_config(self) -> FleetConfig: ...

    @abstractmethod
    def input_roots(self) -> Sequence[str]:
        """Where this caller may have the workers read audio in place."""

    @abstractmethod
    def check(self, request: Request) -> None:
        """Refuse a request whose voices the fleet lacks."""

    @abstractmethod
    def submit(self, request: Request, options: Options, audio: Any) -> Operation[str]:
        """Returns the job's id."""

    @abstractmethod
    def submit_many(self, group: Sequence[Submission]) -> Operation[list[Reply]]:
        """The replies for the first jobs, and at least for one. The rest are to be submitted again.

        Only the first job waits for admission. An error that `holds_back_others` is raised, or is the last reply.
        """

    @abstractmethod
    def find(self, text: str) -> str:
        """The id that `text` is, or is the start of."""

    @abstractmethod
    def info(self, job_id: str) -> JobInfo: ...

    @abstractmethod
    def task(self, job_id: str) -> str: ...

    @abstractmethod
    def glance(self, job_ids: Sequence[str]) -> Sequence[tuple[State | None, float]]:
        """Each job's state and progress. The state is None for a job that isn't there."""

    @abstractmethod
    def outcomes(self, job_ids: Sequence[str]) -> Sequence[JobOutcome | None]:
        """Those of the first jobs, and at least of one. A job that isn't there has None."""

    @abstractmethod
    def await_end(self, job_id: str, log: LogReader, seconds: float) -> Operation[JobInfo | State]:
        """The record once the job has ended, or else its state after at most `seconds`. It may move `log` on."""

    @abstractmethod
    def read_log(self, job_id: str, after: str, seconds: float) -> Operation[LogPage]:
        """The entries after a place. If an open job has none yet, it waits for up to `seconds`."""

    @abstractmethod
    def read_sentence(self, job_id: str, sentence: Sentence) -> bytes: ...

    @abstractmethod
    def read_audio(self, job_id: str, speech: Speech, start: int = 0) -> Iterator[bytes]: ...

    @abstractmethod
    def cancel(self, job_id: str) -> bool: ...

    @abstractmethod
    def retry(self, job_id: str, nonce: str) -> None:
        """The same `nonce` retries only once."""

    @abstractmethod
    def delete(self, job_id: str) -> None: ...

    @abstractmethod
    def cancel_all(self, unit: str | None) -> int: ...

    @abstractmethod
    def list_jobs(self, state: State | None, unit: str | None, limit: int) -> list[JobInfo]: ...

    @abstractmethod
    def status(self) -> FleetStatus: ...

    @abstractmethod
    def usage(self, since: date | None, until: date | None) -> list[Usage]: ...

    @abstractmethod
    def renew_hold(self, unit: str, token: str, *, is_new: bool) -> str:
        """Returns the fleet's own spelling of the unit."""

    @abstractmethod
    def end_hold(self, unit: str, token: str) -> None: ...

    @abstractmethod
    def evict(
        self, unit: str | None, worker: str | None, hold: float, timeout: float | None
    ) -> list[tuple[str, list[str]]]:
        """Each worker's name, and the units that it evicted."""

    @abstractmethod
    def list_voices(self) -> list[VoiceInfo]: ...

    @abstractmethod
    def add_voice(self, name: str, file: IO[bytes], shown: str, nonce: str) -> VoiceInfo:
        """`shown` is the file's name. The same `nonce` and audio make only one generation."""

    @abstractmethod
    def remove_voice(self, name: str) -> None: ...

    @abstractmethod
    def export_voice(self, name: str) -> bytes:
        """As `pack_voice` makes it."""
