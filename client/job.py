"""A handle on one accepted job."""

import logging
import math
import os
import time
import uuid
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar, cast, overload

from speechfleet.client.saving import atomic_write
from speechfleet.client.speech import stream_audio
from speechfleet.client.transports.base import (
    MAX_OUTAGE_SECONDS,
    UNSERVED_PREFIX,
    Transport,
    no_audio_error,
    result_of,
    unknown_job,
)
from speechfleet.contract.edits import Edit
from speechfleet.contract.errors import FleetUnreachable, JobFailed, WaitTimeout
from speechfleet.contract.generation import Fragment
from speechfleet.contract.requests import GenerateRequest, SpeakRequest, TranscribeRequest
from speechfleet.contract.results import (
    Diarization,
    Generation,
    Result,
    Segment,
    Speech,
    Transcript,
    audio_in,
)
from speechfleet.contract.speech import Sentence
from speechfleet.contract.status import ENDED, JobInfo, State
from speechfleet.store.jobs.output_log import LogReader
from speechfleet.store.redis.waits import RETRY_SECONDS, Operation, Wait

logger = logging.getLogger(__name__)

Outcome = TypeVar("Outcome", bound=Result)
T = TypeVar("T")

#: A long wait is split into blocking reads of this length, so that it notices when the job's record is deleted.
_MAX_BLOCK_SECONDS = 2.0
#: How often a wait for a queued job checks whether any worker serves the job's unit.
_UNSERVED_CHECK_SECONDS = 10
_TASKS_WITH_AUDIO = (SpeakRequest.task, TranscribeRequest.task)


class Job(Generic[Outcome]):
    def __init__(self, job_id: str, transport: Transport, task: str | None = None) -> None:
        self.id = job_id
        self._transport = transport
        self._task = task
        self._log = LogReader()
        self._outage_began: float | None = None
        self._unserved_check_at = math.inf
        self._last_warning: str | None = None

    def __repr__(self) -> str:
        return f"Job({self.id!r})"

    @property
    def state(self) -> State:
        ((state, _),) = self._transport.read_states([self.id])
        if state is None:
            raise unknown_job(self.id)
        return state

    def info(self) -> JobInfo:
        """The job's record as it is now."""
        return self._transport.info(self.id)

    def result(self, timeout: float | None = None) -> Outcome:
        """Wait for the result, even through a restart of the fleet. Raises JobFailed, JobCancelled or WaitTimeout."""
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
        """Yield the job's output from its start, as it is made: segments, turns, text, or a speech file's bytes.

        If the job fails, the iterator raises as `result` does.
        """
        for item in self._stream(timeout):
            if isinstance(item, Wait):
                self._transport.block(item)
            else:
                yield item

    def save(self, path: str | os.PathLike[str], timeout: float | None = None) -> Outcome:
        """Wait for the result, and copy the job's audio to a file: its speech, or its redacted recording."""
        task = self._transport.finish(self._find_task(timeout))
        if task not in _TASKS_WITH_AUDIO and SpeakRequest.task not in self.info().steps:
            raise no_audio_error(self.id)
        try:
            result = self.result(timeout)
        except JobFailed as error:
            if error.result and audio_in(error.result):
                self._save_audio(error.result, path)
            raise
        self._save_audio(result, path)
        return result

    def _save_audio(self, result: Result, path: str | os.PathLike[str]) -> None:
        if (audio := audio_in(result)) is None:
            raise no_audio_error(self.id)
        with atomic_write(path) as file:
            file.writelines(self._transport.read_audio(self.id, audio))

    def edit(
        self,
        replace: Mapping[str, str] | None = None,
        speakers: Mapping[str, str] | None = None,
        segments: Mapping[int, str] | None = None,
    ) -> Transcript:
        """Correct a succeeded job's transcript for every later reader, and return it. Times are kept.

        `replace` maps old words or phrases to new ones, `speakers` old names to new ones, and `segments` a segment's
        index to its new text.
        """
        edit = Edit.parse({"replace": replace, "speakers": speakers, "segments": segments})
        info, unmatched = self._transport.edit(self.id, edit, str(uuid.uuid4()))
        if unmatched:
            logger.warning("The transcript of job %s has no %s.", self.id, ", ".join(map(repr, unmatched)))
        return Transcript.model_validate(info.result)

    def cancel(self) -> bool:
        """Cancel the job. Returns False if it had already ended."""
        return self._transport.cancel(self.id)

    def retry(self) -> None:
        """Queue a failed or cancelled job again, under the same id. Its finished parts are kept."""
        self._transport.retry(self.id, str(uuid.uuid4()))

    def delete(self) -> None:
        """Erase the job's record, its result and its files. A job that hasn't ended is stopped."""
        self._transport.delete(self.id)

    def _result(self, timeout: float | None) -> Operation[Outcome]:
        deadline = self._begin_wait(timeout)
        read = partial(self._transport.await_end, self.id, self._log)
        while True:
            info_or_state = yield from self._retry_through_outage(read, deadline)
            if isinstance(info_or_state, JobInfo):
                return cast(Outcome, result_of(info_or_state))
            self._check_wait(info_or_state, deadline, timeout)

    def _stream(self, timeout: float | None) -> Generator[Any, None, None]:
        """Yields the job's outputs, and a `Wait` wherever the caller must block for more."""
        deadline = self._begin_wait(timeout)
        task = yield from self._find_task(timeout)
        if task == SpeakRequest.task:
            sentences = self._outputs(Sentence.model_validate, deadline, timeout)
            yield from stream_audio(
                self._transport, self.id, sentences, partial(self._finished_speech, deadline)
            )
            return
        parse = _fragment_text if task == GenerateRequest.task else Segment.model_validate
        has_output = False
        for item in self._outputs(parse, deadline, timeout):
            if not isinstance(item, Wait):
                has_output = True
            yield item
        # Aligners, diarizers and jobs that redact or were edited have no log to read, so the result is used.
        if not has_output:
            result = yield from self._result(None)
            yield from result.turns if isinstance(result, Diarization) else getattr(result, "segments", ())

    def _finished_speech(self, deadline: float) -> Operation[Speech | None]:
        state = yield from self._retry_through_outage(_without_waiting(lambda: self.state), deadline)
        if state != "succeeded":
            return None
        result = yield from self._result(None)
        return cast(Speech, result)

    def _outputs(
        self, parse: Callable[[Any], T], deadline: float, timeout: float | None
    ) -> Iterator[T | Wait]:
        log = LogReader()
        while True:
            page = yield from self._retry_through_outage(
                partial(self._transport.read_log, self.id, log.place), deadline
            )
            if page.entries:
                yield from map(parse, log.take(page.entries))
            elif page.state in ENDED:
                break
            else:
                self._check_wait(page.state, deadline, timeout)
        if page.state != "succeeded":
            yield from self._result(None)

    def _find_task(self, timeout: float | None) -> Operation[str]:
        if not self._task:
            read = _without_waiting(partial(self._transport.task, self.id))
            self._task = yield from self._retry_through_outage(read, _deadline(timeout))
        return self._task

    def _begin_wait(self, timeout: float | None) -> float:
        """Schedule the check that some worker serves the job's unit, and return the wait's deadline."""
        self._unserved_check_at = time.monotonic() + _UNSERVED_CHECK_SECONDS
        return _deadline(timeout)

    def _check_wait(self, state: State, deadline: float, timeout: float | None) -> None:
        """Raises WaitTimeout at the deadline, and logs a warning if no worker serves the job's unit."""
        if time.monotonic() >= deadline:
            # A caller with a timeout under a second is polling, so it isn't worth looking up why the job is queued.
            reason = self._activity() if state == "queued" and (timeout or 0) >= 1 else ""
            message = f"Job {self.id} is still {state} after {timeout:g} s"
            raise WaitTimeout("wait_timeout", f"{message}, {reason}" if reason else f"{message}.")
        if state == "queued" and time.monotonic() > self._unserved_check_at:
            self._unserved_check_at = time.monotonic() + _UNSERVED_CHECK_SECONDS
            reason = self._activity()
            if reason.startswith(UNSERVED_PREFIX) and reason != self._last_warning:
                logger.warning("Job %s is %s", self.id, reason)
                self._last_warning = reason

    def _activity(self) -> str:
        with suppress(FleetUnreachable):
            return self.info().activity or ""
        return ""

    def _retry_through_outage(self, read: Callable[[float], Operation[T]], deadline: float) -> Operation[T]:
        """Repeat `read` until the fleet answers. `read` is passed the seconds for which it may block."""
        while True:
            try:
                found = yield from read(max(0, min(deadline - time.monotonic(), _MAX_BLOCK_SECONDS)))
            except FleetUnreachable as error:
                now = time.monotonic()
                self._outage_began = self._outage_began or now
                if self._transport.is_gone() or now > self._outage_began + MAX_OUTAGE_SECONDS:
                    raise
                if now >= deadline:
                    raise WaitTimeout(
                        "wait_timeout", f"Job {self.id} can't be seen. {error.message}"
                    ) from error
                yield Wait(RETRY_SECONDS)
            else:
                self._outage_began = None
                return found


def _without_waiting(read: Callable[[], T]) -> Callable[[float], Operation[T]]:
    def operation(_: float) -> Operation[T]:
        yield from ()  # Makes the function a generator.
        return read()

    return operation


def _fragment_text(entry: Any) -> str:
    return Fragment(**entry).text


def _deadline(timeout: float | None) -> float:
    return math.inf if timeout is None else time.monotonic() + timeout
