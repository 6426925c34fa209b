"""Finding which of a batch's jobs have ended, and writing their outputs."""

import time
from collections.abc import Sequence
from contextlib import suppress

from speechfleet.client.batch.in_flight import BatchContext, InFlightRows, RowJob
from speechfleet.client.batch.outputs import write_outputs
from speechfleet.client.batch.saved import SavedResult
from speechfleet.client.transports.base import result_of, unknown_job
from speechfleet.contract.errors import FleetError, FleetUnreachable, JobFailed, UnknownJob
from speechfleet.contract.limits import MAX_POLLED_JOBS
from speechfleet.contract.results import Result, audio_in
from speechfleet.contract.status import ENDED
from speechfleet.store.jobs.records import JobOutcome

#: Polls of all the jobs in flight are spaced out, so that they read at most this many job records a second.
_MAX_POLLED_PER_SECOND = 4000
#: The error codes of a job whose worker can't read the audio from its original location.
_UNREADABLE_CODES = ("invalid_request", "input_missing", "storage_failed")


class Collector:
    def __init__(self, context: BatchContext, in_flight: InFlightRows) -> None:
        self._context = context
        self._transport = context.transport
        self._in_flight = in_flight
        self._polled_all_at = time.monotonic()
        #: The work done so far by each unfinished job, in bytes of audio or characters of text, by job id.
        self._partial_weights: dict[str, float] = {}

    def collect(self, activity: str | None) -> bool:
        """Write the outputs of the jobs that have ended, and update the progress. Returns whether any had ended.

        Jobs end in about the order that they were sent, so polling goes page by page from the oldest, and stops at
        a page where none has ended. An occasional full poll finds the jobs that overtook others.
        """
        job_ids = list(self._in_flight.sent)
        now = time.monotonic()
        polls_all = now >= self._polled_all_at + len(job_ids) / _MAX_POLLED_PER_SECOND
        any_ended = False
        for first in range(0, len(job_ids), MAX_POLLED_JOBS):
            ended = self._poll(job_ids[first : first + MAX_POLLED_JOBS])
            if not (ended or polls_all):
                break
            while ended:
                any_ended = True
                count = self._collect_first(ended)
                ended = ended[count:]
                self._update_progress(activity)
        if polls_all:
            self._polled_all_at = now
        self._update_progress(activity)
        return any_ended

    def _poll(self, job_ids: Sequence[str]) -> list[str]:
        """Returns the ids of the jobs that have ended or no longer exist."""
        ended = []
        for job_id, (state, progress) in zip(job_ids, self._transport.read_states(job_ids), strict=True):
            if state is None or state in ENDED:
                ended.append(job_id)
                continue
            job = self._in_flight.sent[job_id]
            job.is_inherited = False
            self._in_flight.limiter.set_running(job.row.position, is_running=state == "running")
            if progress:
                self._partial_weights[job_id] = job.row.weight * progress
        return ended

    def _collect_first(self, job_ids: Sequence[str]) -> int:
        """Collect as many of the ended jobs as fit in one reply from the fleet, and return their number."""
        outcomes = self._transport.outcomes(job_ids)
        with self._context.database.single_commit():
            for job_id, outcome in zip(job_ids, outcomes, strict=False):
                # A job that someone has retried since the poll is open again, and stays in flight.
                if outcome is None or outcome.state in ENDED:
                    self._collect_one(job_id, outcome)
        return len(outcomes)

    def _collect_one(self, job_id: str, outcome: JobOutcome | None) -> None:
        in_flight = self._in_flight
        job = in_flight.sent[job_id]
        result: Result | FleetError
        try:
            if outcome is None:
                raise unknown_job(job_id)
            result = result_of(outcome)
            self._write_outputs(job, job_id, result)
        except FleetError as error:
            if isinstance(error, FleetUnreachable) and error.code != "storage_failed":
                raise
            result = error
        del in_flight.sent[job_id]
        self._partial_weights.pop(job_id, None)
        in_flight.limiter.record_end(job.row.position, time.monotonic())
        if not isinstance(result, FleetError):
            in_flight.succeed(job, result)
        elif retry := _retry_for(job, result):
            in_flight.unsent.append(retry)
        else:
            if isinstance(result, JobFailed) and result.result:
                # The row's error is the step's. One in writing would come again when the row is retried.
                with suppress(FleetError):
                    self._write_outputs(job, job_id, result.result, is_complete=False)
            in_flight.fail(job, result)

    def _write_outputs(self, job: RowJob, job_id: str, result: Result, *, is_complete: bool = True) -> None:
        request = self._in_flight.request_of(job).request
        stored = audio_in(result)
        audio = self._transport.read_audio(job_id, stored) if stored else None
        saved = self._context.corrections.carry_over(job.row, request, SavedResult.of(result))
        write_outputs(self._context, job.row, request, saved, audio, is_complete=is_complete)

    def _update_progress(self, activity: str | None) -> None:
        progress = self._context.progress
        if progress.is_due:
            progress.notify(activity or self._oldest_jobs_activity(), sum(self._partial_weights.values()))

    def _oldest_jobs_activity(self) -> str | None:
        with suppress(UnknownJob, StopIteration):
            return self._transport.info(next(iter(self._in_flight.sent))).activity
        return None


def _retry_for(job: RowJob, error: FleetError) -> RowJob | None:
    """A new job for a failed row, or None if a second attempt would fail in the same way."""
    if job.is_inherited and error.code != "output_failed":
        return RowJob(job.row)  # The cause of an earlier run's failure may have been fixed since.
    is_unreadable = isinstance(error, JobFailed) and error.code in _UNREADABLE_CODES
    if is_unreadable and job.in_place and job.row.location:
        return RowJob(job.row, in_place=False)
    return None
