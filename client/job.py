"""A handle on one accepted job."""

import json
import logging
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import chain
from typing import Any, Generic, TypeVar, cast, overload

from speechfleet.client.patience import check_wanted
from speechfleet.client.saving import whole_file
from speechfleet.client.speech import read_audio, stream_audio
from speechfleet.contract.errors import (
    FleetError,
    FleetUnreachable,
    JobCancelled,
    JobFailed,
    UnknownJob,
    WaitTimeout,
)
from speechfleet.contract.generation import Fragment
from speechfleet.contract.names import find_unit
from speechfleet.contract.requests import REQUESTS, GenerateRequest, SpeakRequest
from speechfleet.contract.results import Diarization, Generation, Result, Segment, Speech, Transcript
from speechfleet.contract.speech import Sentence
from speechfleet.contract.status import ENDED, JobInfo, State
from speechfleet.store import keys
from speechfleet.store.connection import Redis, connect, reaching
from speechfleet.store.log import LogReader
from speechfleet.store.presence import Presence
from speechfleet.store.records import Record, Records
from speechfleet.store.storage import Uploads

logger = logging.getLogger(__name__)

Outcome = TypeVar("Outcome", bound=Result)
T = TypeVar("T")

#: A wait is made of short ones, so that it notices a record that has gone.
_BLOCK_SECONDS = 2.0
OUTAGE_SECONDS = 600
_PATIENCE_SECONDS = 10
_RETRY_SECONDS = 0.2


@dataclass(frozen=True)
class Link:
    """A job's way to its fleet."""

    redis: Redis
    result_url: str | None
    reaching: Callable[[], AbstractContextManager[None]]
    #: Whether waiting for Redis to come back is pointless.
    is_gone: Callable[[], bool]


class Job(Generic[Outcome]):
    def __init__(self, job_id: str, link: Link) -> None:
        self.id = job_id
        self._link = link
        self._records = Records(link.redis)
        self._news = LogReader(job_id)
        self._lost_since: float | None = None
        #: Each worker's units, and when they were read.
        self._served: list[list[str]] = []
        self._workers_read = -math.inf
        #: When a wait next looks for a reason to give, and the last one that it gave.
        self._tell_at = math.inf
        self._told: str | None = None

    def __repr__(self) -> str:
        return f"Job({self.id!r})"

    @property
    def state(self) -> State:
        with self._link.reaching():
            state = self._records.state(self.id)
        if state is None:
            raise self._unknown()
        return state

    def info(self) -> JobInfo:
        """The job's record as it is now."""
        info = self._record().info
        if info.state == "queued" and not info.activity:
            with self._link.reaching():
                info.activity = self._if_unserved(info)
        return info

    def result(self, timeout: float | None = None) -> Outcome:
        """Wait for the result, also through a restart of Redis. Raises JobFailed, JobCancelled or WaitTimeout."""
        deadline, self._tell_at = _deadline(timeout), time.monotonic() + _PATIENCE_SECONDS

        def look() -> Record | None:
            if (state := self.state) in ENDED:
                return record if (record := self._record()).state in ENDED else None
            self._news.skip(self._link.redis, self._next_wait(deadline, timeout, state))
            return None

        while (record := self._patiently(look, deadline)) is None:
            pass
        if record.state != "succeeded" and (error := record.info.error):
            raise (JobCancelled if record.state == "cancelled" else JobFailed)(error.code, error.message)
        task = record.fields["task"]
        kind = REQUESTS[task].result if task in REQUESTS else Result
        return cast(Outcome, kind.model_validate(json.loads(record.fields["result"])))

    @overload
    def stream(self: "Job[Transcript]", timeout: float | None = None) -> Iterator[Segment]: ...

    @overload
    def stream(self: "Job[Speech]", timeout: float | None = None) -> Iterator[bytes]: ...

    @overload
    def stream(self: "Job[Generation]", timeout: float | None = None) -> Iterator[str]: ...

    @overload
    def stream(self, timeout: float | None = None) -> Iterator[Any]: ...

    def stream(self, timeout: float | None = None) -> Iterator[Any]:
        """A transcript's segments, turns, text, or a speech file's bytes, from the first on and as they are made.

        At the end it raises as `result` does.
        """
        deadline, self._tell_at = _deadline(timeout), time.monotonic() + _PATIENCE_SECONDS

        def whole() -> Speech | None:
            has_succeeded = self._patiently(lambda: self.state, deadline) == "succeeded"
            return cast(Speech, self.result()) if has_succeeded else None

        entries = self._entries(deadline, timeout)
        for first in entries:
            if (task := self._patiently(self._task, deadline)) == SpeakRequest.task:
                yield from stream_audio(map(Sentence.model_validate, chain([first], entries)), whole)
            elif task == GenerateRequest.task:
                yield from (Fragment.model_validate(each).text for each in chain([first], entries))
            else:
                yield from map(Segment.model_validate, chain([first], entries))
            return
        # Some kinds know nothing until they have heard it all.
        result = self.result()
        yield from result.turns if isinstance(result, Diarization) else getattr(result, "segments", ())

    def save(self, path: str | os.PathLike[str], timeout: float | None = None) -> Outcome:
        """Wait for a speech job's result, and copy its audio to a file."""
        if self._patiently(self._task, _deadline(timeout)) != SpeakRequest.task:
            raise FleetError(
                "invalid_request", f"Job {self.id} is no speech job, so it has no audio to save."
            )
        result = self.result(timeout)
        with whole_file(path) as file:
            file.writelines(read_audio(cast(Speech, result)))
        return result

    def cancel(self) -> bool:
        """End the job as cancelled. False if it had ended already."""
        if self.state in ENDED:
            return False
        with self._link.reaching():
            return self._records.cancel(self.id)

    def retry(self) -> None:
        """Queue a failed or cancelled job again, under the same id. What it had finished is kept."""
        record = self._record()
        if record.state in ("failed", "cancelled"):
            self._forget_result()
        with self._link.reaching():
            reply = self._records.retry(record)
        if reply is None:
            raise self._unknown()
        if reply != "retried":
            message = f"Job {self.id} is {reply}. Only one that failed or was cancelled can be retried."
            raise FleetError("invalid_request", message)

    def delete(self) -> None:
        """Erase the job's record, its result and its files. One that hasn't ended is stopped."""
        record = self._record()
        with self._link.reaching():
            self._records.delete(record)
            for url in filter(None, (record.order.upload, record.fields.get("outputs"))):
                Uploads(self._link.redis).delete_if_reachable(url)
        self._forget_result()

    def _entries(self, deadline: float, timeout: float | None) -> Iterator[Any]:
        log = LogReader(self.id)

        def look() -> tuple[State, list[Any] | None]:
            # The state comes first: once that has ended, the log is whole.
            state = self.state
            entries = log.read(self._link.redis, 0)
            if entries is None and state not in ENDED:
                entries = log.read(self._link.redis, self._next_wait(deadline, timeout, state))
            return state, entries

        while True:
            state, entries = self._patiently(look, deadline)
            yield from entries or ()
            if state in ENDED and entries is None:
                break
        if state != "succeeded":
            self.result()

    def _if_unserved(self, info: JobInfo) -> str | None:
        """A fleet with no worker at all may only be starting, and gets a moment."""
        if time.monotonic() > self._workers_read + _BLOCK_SECONDS:
            self._workers_read = time.monotonic()
            self._served = [worker.identity.units for worker in Presence(self._link.redis).workers()]
        if any(find_unit(info.unit, units) for units in self._served):
            return None
        if not self._served and time.time() < (info.created or 0) + _PATIENCE_SECONDS:
            return None
        return f"waiting: no worker serves {info.unit}. Start one: speechfleet worker --units {info.unit}"

    def _task(self) -> str:
        if (task := self._records.task(self.id)) is None:
            raise self._unknown()
        return task

    def _record(self) -> Record:
        with self._link.reaching():
            record = self._records.get(self.id)
        if record is None:
            raise self._unknown()
        return record

    def _forget_result(self) -> None:
        if url := self._link.result_url:
            with reaching(url), connect(url, retries=4) as results:
                results.delete(keys.result(self.id))
        else:
            with self._link.reaching():
                self._link.redis.delete(keys.result(self.id))

    def _next_wait(self, deadline: float, timeout: float | None, state: State) -> float:
        if (left := deadline - time.monotonic()) <= 0:
            self._lost_since = None
            # Not for a caller who only polls.
            reason = state == "queued" and (timeout or 0) >= 1 and self.info().activity
            message = f"Job {self.id} is still {state} after {timeout:g} s"
            raise WaitTimeout("wait_timeout", f"{message}, {reason}" if reason else f"{message}.")
        if state == "queued" and time.monotonic() > self._tell_at:
            self._tell_at = time.monotonic() + _PATIENCE_SECONDS
            if (reason := self._if_unserved(self._record().info)) and reason != self._told:
                logger.warning("Job %s is %s", self.id, reason)
                self._told = reason
        return min(left, _BLOCK_SECONDS)

    def _patiently(self, look: Callable[[], T], deadline: float) -> T:
        while True:
            check_wanted()
            try:
                with self._link.reaching():
                    found = look()
            except FleetUnreachable as error:
                now = time.monotonic()
                self._lost_since = self._lost_since or now
                if self._link.is_gone() or now > self._lost_since + OUTAGE_SECONDS:
                    raise
                if now >= deadline:
                    raise WaitTimeout(
                        "wait_timeout", f"Job {self.id} can't be seen. {error.message}"
                    ) from error
                time.sleep(_RETRY_SECONDS)
            else:
                self._lost_since = None
                return found

    def _unknown(self) -> UnknownJob:
        return UnknownJob(
            "unknown_job",
            f"There is no job {self.id!r}. Its id may be wrong, or it was deleted or has expired.",
        )


def _deadline(timeout: float | None) -> float:
    return math.inf if timeout is None else time.monotonic() + timeout
