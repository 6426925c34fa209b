"""The `Transport` interface, through which `Fleet`, `Job` and `Voices` reach a fleet directly or over HTTP."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import date
from typing import IO, Any, TypeVar

from speechfleet.client.options import SubmitOptions
from speechfleet.contract.edits import Edit
from speechfleet.contract.errors import (
    FleetBusy,
    FleetError,
    FleetUnreachable,
    JobCancelled,
    JobFailed,
    UnknownJob,
)
from speechfleet.contract.requests import REQUESTS, Request
from speechfleet.contract.results import Result, StoredAudio
from speechfleet.contract.settings import Settings
from speechfleet.contract.speech import Sentence
from speechfleet.contract.status import FleetStatus, JobInfo, State, Usage
from speechfleet.contract.voices import VoiceInfo
from speechfleet.store.fleet.config import FleetConfig
from speechfleet.store.jobs.output_log import LogPage, LogReader
from speechfleet.store.jobs.records import JobOutcome
from speechfleet.store.redis.waits import Operation, Wait

T = TypeVar("T")

#: How long a wait for a job keeps retrying while Redis or the gateway is down.
MAX_OUTAGE_SECONDS = 600
#: How a queued job's `activity` begins while no worker serves its unit.
UNSERVED_PREFIX = "waiting: no worker serves"


@dataclass(frozen=True)
class Submission:
    request: Request
    options: SubmitOptions
    audio: Any


#: The id of a job that was accepted, or the error with which it was refused.
SubmitReply = str | FleetError


def blocks_later_jobs(error: FleetError) -> bool:
    """Whether a refusal is due to the fleet's or the key's state, so that the next job would be refused too."""
    return isinstance(error, FleetUnreachable) or (
        isinstance(error, FleetBusy) and error.quota != "max_priority"
    )


def producer_admission_timeout(options: SubmitOptions, settings: Settings) -> float | None:
    """The admission timeout from the job's options or the producer's own settings. None leaves it to the fleet."""
    if options.admission_timeout is None and "timeout_seconds" in settings.admission.model_fields_set:
        return settings.admission.timeout_seconds
    return options.admission_timeout


def result_of(outcome: JobOutcome | JobInfo) -> Result:
    """An ended job's result. Raises JobFailed or JobCancelled."""
    result_type = REQUESTS[outcome.task].result if outcome.task in REQUESTS else Result
    if outcome.state != "succeeded" and outcome.error:
        error_type = JobCancelled if outcome.state == "cancelled" else JobFailed
        error = error_type(outcome.error.code, outcome.error.message)
        error.result = result_type.model_validate(outcome.result) if outcome.result else None
        raise error
    return result_type.model_validate(outcome.result)


def no_audio_error(job_id: str) -> FleetError:
    message = (
        f"Job {job_id} has no audio. Only a job that has spoken a text, or that has redact_audio, makes any."
    )
    return FleetError("invalid_request", message)


def unknown_job(job_id: str) -> UnknownJob:
    return UnknownJob(
        "unknown_job", f"There is no job {job_id!r}. Its id may be wrong, or it was deleted or has expired."
    )


class Transport(ABC):
    """Methods raise only `FleetError`. A method that takes one job's id raises `UnknownJob` if it is not found."""

    #: The server at the other end, as messages name it: "Redis" or "the gateway".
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
        """Whether an outage is permanent, because the transport is closed or the embedded fleet has stopped."""
        return self._closed.is_set()

    def finish(self, operation: Operation[T]) -> T:
        """Run an operation to its end, blocking this thread at each `Wait`, and return its result."""
        with closing(operation):
            try:
                while True:
                    self.block(next(operation))
            except StopIteration as end:
                result: T = end.value
                return result

    @abstractmethod
    def block(self, wait: Wait) -> None:
        """Make a `Wait`'s blocking read or sleep on this thread."""

    @abstractmethod
    async def wait(self, wait: Wait) -> None:
        """Make a `Wait`'s blocking read or sleep on the event loop."""

    @abstractmethod
    async def close_waits(self) -> None:
        """Close the asyncio connections that `wait` opened."""

    @abstractmethod
    def owner(self) -> str | None:
        """The name of the API key that the transport acts for, or None if there is no named key."""

    @abstractmethod
    def fleet_config(self) -> FleetConfig: ...

    @abstractmethod
    def input_roots(self) -> Sequence[str]:
        """The folders and prefixes from which workers may read this caller's audio without a copy."""

    @abstractmethod
    def check(self, request: Request) -> None:
        """Raise if a request names a voice that the fleet doesn't have. No job is sent."""

    @abstractmethod
    def submit(self, request: Request, options: SubmitOptions, audio: Any) -> Operation[str]:
        """Send a job, wait for its admission, and return its id."""

    @abstractmethod
    def submit_many(self, group: Sequence[Submission]) -> Operation[list[SubmitReply]]:
        """Send a group of jobs, and return replies for one or more from its start. The caller resends the rest.

        Only the first job waits for admission. An error for which `blocks_later_jobs` holds ends the group.
        """

    @abstractmethod
    def find(self, id_prefix: str) -> str:
        """The full id of the only job whose id equals or starts with `id_prefix`."""

    @abstractmethod
    def info(self, job_id: str) -> JobInfo: ...

    @abstractmethod
    def task(self, job_id: str) -> str: ...

    @abstractmethod
    def read_states(self, job_ids: Sequence[str]) -> Sequence[tuple[State | None, float]]:
        """The state and progress of many jobs in one call. An unknown job's state is None."""

    @abstractmethod
    def outcomes(self, job_ids: Sequence[str]) -> Sequence[JobOutcome | None]:
        """The outcomes of as many leading jobs as fit in one reply, and at least one. An unknown job's is None."""

    @abstractmethod
    def await_end(self, job_id: str, log: LogReader, seconds: float) -> Operation[JobInfo | State]:
        """Wait up to `seconds`, and return the job's record if it has ended, or else its state.

        The wait may block on the job's output log, and then moves the reader `log` past the entries that it saw.
        """

    @abstractmethod
    def read_log(self, job_id: str, after: str, seconds: float) -> Operation[LogPage]:
        """The output log's entries after the id `after`. If an open job has none yet, waits up to `seconds`."""

    @abstractmethod
    def read_sentence(self, job_id: str, sentence: Sentence) -> bytes: ...

    @abstractmethod
    def read_audio(self, job_id: str, audio: StoredAudio, start: int = 0) -> Iterator[bytes]: ...

    @abstractmethod
    def cancel(self, job_id: str) -> bool: ...

    @abstractmethod
    def retry(self, job_id: str, nonce: str) -> None:
        """Queue a failed or cancelled job again. Repeating a call with the same `nonce` does nothing."""

    @abstractmethod
    def edit(self, job_id: str, edit: Edit, nonce: str) -> tuple[JobInfo, list[str]]:
        """Correct a job's transcript. Returns its record, and the old phrases and names that weren't found.

        Repeating a call with the same `nonce` changes nothing.
        """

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
        """Take or extend a hold, and return the unit's name as the fleet spells it."""

    @abstractmethod
    def end_hold(self, unit: str, token: str) -> None: ...

    @abstractmethod
    def evict(
        self, unit: str | None, worker: str | None, hold: float, timeout: float | None
    ) -> list[tuple[str, list[str]]]:
        """Returns each worker's name with the units that it evicted, once their memory is free."""

    @abstractmethod
    def list_voices(self) -> list[VoiceInfo]: ...

    @abstractmethod
    def add_voice(self, name: str, file: IO[bytes], file_name: str, nonce: str) -> VoiceInfo:
        """Enrol a voice, or replace it. Repeating a call with the same `nonce` and audio changes nothing."""

    @abstractmethod
    def remove_voice(self, name: str) -> None: ...

    @abstractmethod
    def export_voice(self, name: str) -> bytes:
        """The voice as a ZIP file, in the format of `voice_files.py`."""
