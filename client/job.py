"""A handle on one accepted job."""

import json
import logging
import math
import os
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast, overload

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
from speechfleet.store.files.storage import Uploads
from speechfleet.store.fleet.presence import Presence
from speechfleet.store.jobs.output_log import LogReader
from speechfleet.store.jobs.records import Record, Records
from speechfleet.store.jobs.results import forget_results
from speechfleet.store.redis.client import Redis, connect, redis_errors
from speechfleet.store.redis.waits import RETRY_SECONDS, Operation, Wait, finish

logger = logging.getLogger(__name__)

Outcome = TypeVar("Outcome", bound=Result)
T = TypeVar("T")

#: A wait is made of short ones, so that it notices a record that has gone.
_BLOCK_SECONDS = 2.0
OUTAGE_SECONDS = 600
_UNSERVED_SECONDS = 10


@dataclass(frozen=True)
class Link:
    """What a `Job` needs of its `Fleet`."""

    redis: Redis
    result_url: str | None
    redis_errors: Callable[[], AbstractContextManager[None]]
    #: Whether waiting for Redis to come back is pointless.
    is_gone: Callable[[], bool]


class Job(Generic[Outcome]):
    def __init__(self, job_id: str, link: Link) -> None:
        self.id = job_id
        self._link = link
        self._records, self._log = Records(link.redis), LogReader(job_id)
        self._lost_since: float | None = None
        #: Each worker's units, and when they were read.
        self._served: list[list[str]] = []
        self._workers_read = -math.inf
        #: When a wait next checks whether any worker serves the unit, and the last warning that it logged.
        self._tell_at = math.inf
        self._told: str | None = None

    def __repr__(self) -> str:
        return f"Job({self.id!r})"

    @property
    def state(self) -> State:
        with self._link.redis_errors():
            state = self._records.state(self.id)
        if state is None:
            raise self._unknown()
        return state

    def info(self) -> JobInfo:
        """The job's record as it is now."""
        info = self._record().info
        if info.state == "queued" and not info.activity:
            with self._link.redis_errors():
                info.activity = self._if_unserved(info)
        return info

    def result(self, timeout: float | None = None) -> Outcome:
        """Wait for the result, also through a restart of Redis. Raises JobFailed, JobCancelled or WaitTimeout."""
        return finish(self._link.redis, self._result(timeout))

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
        for step in self._stream(timeout):
            if isinstance(step, Wait):
                step.block(self._link.redis)
            else:
                yield step

    def save(self, path: str | os.PathLike[str], timeout: float | None = None) -> Outcome:
        """Wait for a speech job's result, and copy its audio to a file."""
        if finish(self._link.redis, self._task(timeout)) != SpeakRequest.task:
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
        with self._link.redis_errors():
            return self._records.cancel(self.id)

    def retry(self) -> None:
        """Queue a failed or cancelled job again, under the same id. What it had finished is kept."""
        record = self._record()
        with self._link.redis_errors():
            reply = self._records.retry(record)
        if reply is None:
            raise self._unknown()
        if reply != "retried":
            message = f"Job {self.id} is {reply}. Only one that failed or was cancelled can be retried."
            raise FleetError("invalid_request", message)
        self._forget_result()

    def delete(self) -> None:
        """Erase the job's record, its result and its files. One that hasn't ended is stopped."""
        record = self._record()
        with self._link.redis_errors():
            self._records.delete(record)
            for url in filter(None, (record.spec.upload, record.fields.get("outputs"))):
                Uploads(self._link.redis).delete_if_reachable(url)
        self._forget_result()

    def _result(self, timeout: float | None) -> Operation[Outcome]:
        deadline, self._tell_at = _deadline(timeout), time.monotonic() + _UNSERVED_SECONDS

        def look() -> Record | Wait:
            if (state := self.state) in ENDED and (state := (record := self._record()).state) in ENDED:
                return record
            return self._log.wait(self._next_wait(deadline, timeout, state))

        while isinstance(found := (yield from self._despite_outage(look, deadline)), Wait):
            yield found
            self._log.skip(found.reply)
        if found.state != "succeeded" and (error := found.info.error):
            raise (JobCancelled if found.state == "cancelled" else JobFailed)(error.code, error.message)
        task = found.fields["task"]
        kind = REQUESTS[task].result if task in REQUESTS else Result
        return cast(Outcome, kind.model_validate(json.loads(found.fields["result"])))

    def _stream(self, timeout: float | None) -> Generator[Any, None, None]:
        """The job's outputs, with a `Wait` between them wherever it must wait."""
        deadline, self._tell_at = _deadline(timeout), time.monotonic() + _UNSERVED_SECONDS

        def finished_speech() -> Operation[Speech | None]:
            state = yield from self._despite_outage(lambda: self.state, deadline)
            return cast(Speech, (yield from self._result(None))) if state == "succeeded" else None

        task, is_empty = (yield from self._task(timeout)), True
        if task == SpeakRequest.task:
            yield from stream_audio(
                self._outputs(Sentence.model_validate, deadline, timeout), finished_speech
            )
            return
        parse = (
            (lambda each: Fragment(**each).text) if task == GenerateRequest.task else Segment.model_validate
        )
        for step in self._outputs(parse, deadline, timeout):
            is_empty &= isinstance(step, Wait)
            yield step
        if is_empty:  # Aligners and diarizers have no output until their result.
            result = yield from self._result(None)
            yield from result.turns if isinstance(result, Diarization) else getattr(result, "segments", ())

    def _outputs(
        self, parse: Callable[[Any], T], deadline: float, timeout: float | None
    ) -> Iterator[T | Wait]:
        log = LogReader(self.id)

        def look() -> list[Any] | Wait | State:
            # The state is read first, because the log is complete once the job has ended.
            state = self.state
            if (outputs := log.read(self._link.redis)) is not None:
                return outputs
            return state if state in ENDED else log.wait(self._next_wait(deadline, timeout, state))

        while not isinstance(found := (yield from self._despite_outage(look, deadline)), str):
            if isinstance(found, Wait):
                yield found
                found = log.take(found.reply) or []
            yield from map(parse, found)
        if found != "succeeded":
            yield from self._result(None)

    def _if_unserved(self, info: JobInfo) -> str | None:
        """A message if no worker serves the job's unit. A fleet with no workers at all first gets time to start."""
        if time.monotonic() > self._workers_read + _BLOCK_SECONDS:
            self._workers_read = time.monotonic()
            self._served = [worker.identity.units for worker in Presence(self._link.redis).workers()]
        if any(find_unit(info.unit, units) for units in self._served):
            return None
        if not self._served and time.time() < (info.created or 0) + _UNSERVED_SECONDS:
            return None
        return f"waiting: no worker serves {info.unit}. Start one: speechfleet worker --units {info.unit}"

    def _task(self, timeout: float | None) -> Operation[str]:
        task = yield from self._despite_outage(lambda: self._records.task(self.id), _deadline(timeout))
        if task is None:
            raise self._unknown()
        return task

    def _record(self) -> Record:
        with self._link.redis_errors():
            record = self._records.get(self.id)
        if record is None:
            raise self._unknown()
        return record

    def _forget_result(self) -> None:
        """The scripts have seen to a result in the fleet's own Redis."""
        if url := self._link.result_url:
            with redis_errors(url), connect(url, retries=4) as results:
                forget_results(self._link.redis, results, [self.id])

    def _next_wait(self, deadline: float, timeout: float | None, state: State) -> float:
        if (left := deadline - time.monotonic()) <= 0:
            self._lost_since = None
            # A caller that only polls is spared this lookup.
            reason = state == "queued" and (timeout or 0) >= 1 and self.info().activity
            message = f"Job {self.id} is still {state} after {timeout:g} s"
            raise WaitTimeout("wait_timeout", f"{message}, {reason}" if reason else f"{message}.")
        if state == "queued" and time.monotonic() > self._tell_at:
            self._tell_at = time.monotonic() + _UNSERVED_SECONDS
            if (reason := self._if_unserved(self._record().info)) and reason != self._told:
                logger.warning("Job %s is %s", self.id, reason)
                self._told = reason
        return min(left, _BLOCK_SECONDS)

    def _despite_outage(self, look: Callable[[], T], deadline: float) -> Operation[T]:
        while True:
            try:
                with self._link.redis_errors():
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
                yield Wait(RETRY_SECONDS)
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
