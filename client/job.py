"""A handle on one accepted job."""

import logging
import math
import os
import time
import uuid
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar, cast, overload

from speechfleet.client.saving import whole_file
from speechfleet.client.speech import stream_audio
from speechfleet.client.transports.base import OUTAGE_SECONDS, UNSERVED, Transport, result_of, unknown_job
from speechfleet.contract.errors import FleetError, FleetUnreachable, WaitTimeout
from speechfleet.contract.generation import Fragment
from speechfleet.contract.requests import GenerateRequest, SpeakRequest
from speechfleet.contract.results import (
    Diarization,
    Generation,
    Result,
    Segment,
    Speech,
    Transcript,
    speech_in,
)
from speechfleet.contract.speech import Sentence
from speechfleet.contract.status import ENDED, JobInfo, State
from speechfleet.store.jobs.output_log import LogReader
from speechfleet.store.redis.waits import RETRY_SECONDS, Operation, Wait

logger = logging.getLogger(__name__)

Outcome = TypeVar("Outcome", bound=Result)
T = TypeVar("T")

#: A wait is made of short ones, so that it notices a record that has gone.
_BLOCK_SECONDS = 2.0
_UNSERVED_SECONDS = 10


class Job(Generic[Outcome]):
    def __init__(self, job_id: str, transport: Transport, task: str | None = None) -> None:
        self.id, self._transport, self._task = job_id, transport, task
        self._log = LogReader()
        self._lost_since: float | None = None
        #: When a wait next checks whether any worker serves the unit, and the last warning that it logged.
        self._tell_at = math.inf
        self._told: str | None = None

    def __repr__(self) -> str:
        return f"Job({self.id!r})"

    @property
    def state(self) -> State:
        ((state, _),) = self._transport.glance([self.id])
        if state is None:
            raise unknown_job(self.id)
        return state

    def info(self) -> JobInfo:
        """The job's record as it is now."""
        return self._transport.info(self.id)

    def result(self, timeout: float | None = None) -> Outcome:
        """Wait for the result, also through a restart. Raises JobFailed, JobCancelled or WaitTimeout."""
        return self._transport.finish(self._result(timeout))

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
                self._transport.block(step)
            else:
                yield step

    def save(self, path: str | os.PathLike[str], timeout: float | None = None) -> Outcome:
        """Wait for the result of a job that speaks, itself or in a step, and copy its audio to a file."""
        task = self._transport.finish(self._find_task(timeout))
        if task != SpeakRequest.task and SpeakRequest.task not in self.info().steps:
            raise FleetError(
                "invalid_request", f"Job {self.id} is no speech job, so it has no audio to save."
            )
        speech = speech_in(result := self.result(timeout))
        assert speech
        with whole_file(path) as file:
            file.writelines(self._transport.read_audio(self.id, speech))
        return result

    def cancel(self) -> bool:
        """End the job as cancelled. False if it had ended already."""
        return self._transport.cancel(self.id)

    def retry(self) -> None:
        """Queue a failed or cancelled job again, under the same id. What it had finished is kept."""
        self._transport.retry(self.id, str(uuid.uuid4()))

    def delete(self) -> None:
        """Erase the job's record, its result and its files. One that hasn't ended is stopped."""
        self._transport.delete(self.id)

    def _result(self, timeout: float | None) -> Operation[Outcome]:
        deadline, self._tell_at = _deadline(timeout), time.monotonic() + _UNSERVED_SECONDS
        look = partial(self._transport.await_end, self.id, self._log)
        while not isinstance(found := (yield from self._despite_outage(look, deadline)), JobInfo):
            self._go_on_waiting(found, deadline, timeout)
        return cast(Outcome, result_of(found))

    def _stream(self, timeout: float | None) -> Generator[Any, None, None]:
        """The job's outputs, with a `Wait` between them wherever it must wait."""
        deadline, self._tell_at = _deadline(timeout), time.monotonic() + _UNSERVED_SECONDS

        def finished_speech() -> Operation[Speech | None]:
            state = yield from self._despite_outage(_at_once(lambda: self.state), deadline)
            return cast(Speech, (yield from self._result(None))) if state == "succeeded" else None

        task, is_empty = (yield from self._find_task(timeout)), True
        if task == SpeakRequest.task:
            yield from stream_audio(
                self._transport,
                self.id,
                self._outputs(Sentence.model_validate, deadline, timeout),
                finished_speech,
            )
            return
        parse = (
            (lambda each: Fragment(**each).text) if task == GenerateRequest.task else Segment.model_validate
        )
        for step in self._outputs(parse, deadline, timeout):
            is_empty &= isinstance(step, Wait)
            yield step
        if is_empty:  # Aligners, diarizers and jobs that redact have no output until their result.
            result = yield from self._result(None)
            yield from result.turns if isinstance(result, Diarization) else getattr(result, "segments", ())

    def _outputs(
        self, parse: Callable[[Any], T], deadline: float, timeout: float | None
    ) -> Iterator[T | Wait]:
        log = LogReader()
        while True:
            page = yield from self._despite_outage(
                partial(self._transport.read_log, self.id, log.place), deadline
            )
            if page.entries:
                yield from map(parse, log.take(page.entries))
            elif page.state in ENDED:
                break
            else:
                self._go_on_waiting(page.state, deadline, timeout)
        if page.state != "succeeded":
            yield from self._result(None)

    def _find_task(self, timeout: float | None) -> Operation[str]:
        look = _at_once(partial(self._transport.task, self.id))
        self._task = self._task or (yield from self._despite_outage(look, _deadline(timeout)))
        return self._task

    def _go_on_waiting(self, state: State, deadline: float, timeout: float | None) -> None:
        """Raises WaitTimeout at the deadline, and logs a warning if no worker serves the job's unit."""
        if time.monotonic() >= deadline:
            # A caller that only polls is spared this lookup.
            reason = state == "queued" and (timeout or 0) >= 1 and self._activity()
            message = f"Job {self.id} is still {state} after {timeout:g} s"
            raise WaitTimeout("wait_timeout", f"{message}, {reason}" if reason else f"{message}.")
        if state == "queued" and time.monotonic() > self._tell_at:
            self._tell_at = time.monotonic() + _UNSERVED_SECONDS
            if (reason := self._activity()).startswith(UNSERVED) and reason != self._told:
                logger.warning("Job %s is %s", self.id, reason)
                self._told = reason

    def _activity(self) -> str:
        with suppress(FleetUnreachable):
            return self.info().activity or ""
        return ""

    def _despite_outage(self, look: Callable[[float], Operation[T]], deadline: float) -> Operation[T]:
        """`look` is given the seconds that it may wait."""
        while True:
            try:
                found = yield from look(max(0, min(deadline - time.monotonic(), _BLOCK_SECONDS)))
            except FleetUnreachable as error:
                now = time.monotonic()
                self._lost_since = self._lost_since or now
                if self._transport.is_gone() or now > self._lost_since + OUTAGE_SECONDS:
                    raise
                if now >= deadline:
                    raise WaitTimeout(
                        "wait_timeout", f"Job {self.id} can't be seen. {error.message}"
                    ) from error
                yield Wait(RETRY_SECONDS)
            else:
                self._lost_since = None
                return found


def _at_once(look: Callable[[], T]) -> Callable[[float], Operation[T]]:
    def operation(_: float) -> Operation[T]:
        yield from ()
        return look()

    return operation


def _deadline(timeout: float | None) -> float:
    return math.inf if timeout is None else time.monotonic() + timeout
