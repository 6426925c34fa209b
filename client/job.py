"""A handle on one accepted job."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Generic, TypeVar, cast

from speechfleet.contract.errors import JobCancelled, JobFailed, UnknownJob, WaitTimeout
from speechfleet.contract.requests import REQUESTS
from speechfleet.contract.results import Result, Segment
from speechfleet.contract.status import ENDED, JobInfo, State
from speechfleet.store.records import LOG_START, Records

Outcome = TypeVar("Outcome", bound=Result)

#: A wait is made of short ones, so that it notices a record that has gone.
_BLOCK_SECONDS = 2.0


class Job(Generic[Outcome]):
    def __init__(self, job_id: str, records: Callable[[], AbstractContextManager[Records]]) -> None:
        self.id = job_id
        self._records = records
        self._read_to = LOG_START

    def __repr__(self) -> str:
        return f"Job({self.id!r})"

    @property
    def state(self) -> State:
        with self._records() as records:
            state = records.state(self.id)
        if state is None:
            raise self._unknown()
        return state

    def info(self) -> JobInfo:
        """The job's record as it is now."""
        with self._records() as records:
            record = records.get(self.id)
        if record is None:
            raise self._unknown()
        return record.info

    def result(self, timeout: float | None = None) -> Outcome:
        """Wait for the result. Raises JobFailed, JobCancelled or WaitTimeout."""
        for place, _ in self._follow(self._read_to, timeout):
            self._read_to = place
        info = self.info()
        if info.error:
            raise (JobCancelled if info.state == "cancelled" else JobFailed)(
                info.error.code, info.error.message
            )
        return cast(Outcome, REQUESTS[info.task].result.model_validate(info.result))

    def stream(self, timeout: float | None = None) -> Iterator[Segment]:
        """The segments from the first on, as they are made. At the end it raises as `result` does."""
        for _, segments in self._follow(LOG_START, timeout):
            yield from segments
        if self.state != "succeeded":
            self.result()

    def cancel(self) -> bool:
        """End the job as cancelled. False if it had ended already."""
        if self.state in ENDED:
            return False
        with self._records() as records:
            return records.cancel(self.id)

    def _follow(self, place: str, timeout: float | None) -> Iterator[tuple[str, list[Segment]]]:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while True:
            # The state comes first: once that has ended, the log is whole.
            state = self.state
            left = deadline - time.monotonic()
            with self._records() as records:
                place, segments = records.read_log(
                    self.id, place, 0 if state in ENDED else min(left, _BLOCK_SECONDS)
                )
            yield place, segments
            if state in ENDED:
                return
            if left <= 0 and self.state not in ENDED:
                raise WaitTimeout("wait_timeout", f"Job {self.id} is still {state} after {timeout:g} s.")

    def _unknown(self) -> UnknownJob:
        return UnknownJob(
            "unknown_job", f"There is no job {self.id!r}. Its id may be wrong, or its retention over."
        )
