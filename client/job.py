"""A handle on one accepted job."""

import json
import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar, cast

from speechfleet.contract.errors import (
    FleetError,
    FleetUnreachable,
    JobCancelled,
    JobFailed,
    UnknownJob,
    WaitTimeout,
)
from speechfleet.contract.requests import REQUESTS
from speechfleet.contract.results import Result, Segment
from speechfleet.contract.status import ENDED, JobInfo, State
from speechfleet.store import keys
from speechfleet.store.connection import Redis, connect, reaching
from speechfleet.store.log import LogReader
from speechfleet.store.records import Record, Records
from speechfleet.store.storage import Uploads

Outcome = TypeVar("Outcome", bound=Result)
T = TypeVar("T")

#: A wait is made of short ones, so that it notices a record that has gone.
_BLOCK_SECONDS = 2.0
_OUTAGE_SECONDS = 600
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
        return self._record().info

    def result(self, timeout: float | None = None) -> Outcome:
        """Wait for the result, also through a restart of Redis. Raises JobFailed, JobCancelled or WaitTimeout."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout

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

    def stream(self, timeout: float | None = None) -> Iterator[Segment]:
        """The segments from the first on, in order, as they are made. At the end it raises as `result` does."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        log = LogReader(self.id)

        def look() -> tuple[State, list[Segment] | None]:
            # The state comes first: once that has ended, the log is whole.
            state = self.state
            segments = log.read(self._link.redis, 0)
            if segments is None and state not in ENDED:
                segments = log.read(self._link.redis, self._next_wait(deadline, timeout, state))
            return state, segments

        while True:
            state, segments = self._patiently(look, deadline)
            yield from segments or ()
            if state in ENDED and segments is None:
                break
        if state != "succeeded":
            self.result()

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
        """Erase the job's record, its result and its copy of the audio. One that hasn't ended is stopped."""
        record = self._record()
        with self._link.reaching():
            self._records.delete(record)
            # A folder that isn't on this machine is left to the workers.
            if (url := record.order.upload) and ("://" in url or Path(url).parents[1].is_dir()):
                Uploads(self._link.redis).delete(url)
        self._forget_result()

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
            raise WaitTimeout("wait_timeout", f"Job {self.id} is still {state} after {timeout:g} s.")
        return min(left, _BLOCK_SECONDS)

    def _patiently(self, look: Callable[[], T], deadline: float) -> T:
        while True:
            try:
                with self._link.reaching():
                    found = look()
            except FleetUnreachable as error:
                now = time.monotonic()
                self._lost_since = self._lost_since or now
                if self._link.is_gone() or now > self._lost_since + _OUTAGE_SECONDS:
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
