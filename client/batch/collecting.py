"""Finding which of a batch's jobs have ended, and writing what they give."""

import json
import time
from collections.abc import Sequence
from contextlib import suppress

from speechfleet.client.batch.database import looks_of, unpack
from speechfleet.client.batch.export import keep_segments
from speechfleet.client.batch.flight import BatchContext, Entry, Flight
from speechfleet.client.formats.rendering import extension
from speechfleet.client.transports.base import result_of, unknown_job
from speechfleet.contract.errors import FleetError, FleetUnreachable, JobFailed, UnknownJob
from speechfleet.contract.limits import MAX_GLANCED_JOBS
from speechfleet.contract.results import Result, speech_in
from speechfleet.contract.status import ENDED
from speechfleet.store.jobs.records import JobOutcome

#: Polling every job in flight is spaced so that it reads at most this many records a second.
_POLLED_PER_SECOND = 4000
#: The codes with which a worker says that it can't read a file in place.
_UNREACHED = ("invalid_request", "input_missing", "storage_failed")


class Collector:
    def __init__(self, context: BatchContext, flight: Flight) -> None:
        self._context, self._flight, self._transport = context, flight, context.transport
        self._polled_all_at = time.monotonic()
        #: The weight that is done of each job that has made progress.
        self._under_way: dict[str, float] = {}

    def collect(self, activity: str | None) -> bool:
        """Write the outputs of the jobs that have ended, and tell the progress. Returns whether there were any.

        Jobs end in about the order that they were sent. So it polls a page at a time from the oldest, and stops at a
        page in which none has ended. Now and then it goes on to the last.
        """
        job_ids, now, has_any = list(self._flight.sent), time.monotonic(), False
        polls_all = now >= self._polled_all_at + len(job_ids) / _POLLED_PER_SECOND
        for first in range(0, len(job_ids), MAX_GLANCED_JOBS):
            ended = self._poll(job_ids[first : first + MAX_GLANCED_JOBS])
            if not (ended or polls_all):
                break
            has_any |= bool(ended)
            while ended:
                ended = ended[self._collect_first(ended) :]
                self._tell(activity)
        if polls_all:
            self._polled_all_at = now
        self._tell(activity)
        return has_any

    def _poll(self, job_ids: Sequence[str]) -> list[str]:
        """Returns the jobs that have ended or are gone."""
        ended, flight = [], self._flight
        for job_id, (state, share) in zip(job_ids, self._transport.glance(job_ids), strict=True):
            if state is None or state in ENDED:
                ended.append(job_id)
                continue
            entry = flight.sent[job_id]
            entry.is_inherited = False
            flight.window.note_state(entry.row["place"], is_running=state == "running")
            if share:
                self._under_way[job_id] = entry.row["weight"] * share
        return ended

    def _collect_first(self, job_ids: Sequence[str]) -> int:
        """Collect as many as one reply holds, and return their number."""
        outcomes = self._transport.outcomes(job_ids)
        with self._context.database.one_commit():
            for job_id, outcome in zip(job_ids, outcomes, strict=False):
                if outcome is None or outcome.state in ENDED:  # Else someone has retried it since the poll.
                    self._collect_one(job_id, outcome)
        return len(outcomes)

    def _collect_one(self, job_id: str, outcome: JobOutcome | None) -> None:
        flight, entry = self._flight, self._flight.sent[job_id]
        ending: Result | FleetError
        try:
            ending = self._write(entry, job_id, result_of(outcome)) if outcome else unknown_job(job_id)
        except FleetError as error:
            if isinstance(error, FleetUnreachable) and error.code != "storage_failed":
                raise
            ending = error
        del flight.sent[job_id]
        self._under_way.pop(job_id, None)
        flight.window.note_end(entry.row["place"], time.monotonic())
        if not isinstance(ending, FleetError):
            flight.succeed(entry, ending)
        elif again := _second_try(entry, ending):
            flight.unsent.append(again)
        else:
            flight.fail(entry, ending)

    def _write(self, entry: Entry, job_id: str, result: Result) -> Result:
        context, row, request = self._context, entry.row, self._flight.item(entry).request
        looks, lacking = looks_of(row), context.planner.lacking(row)
        audio = self._transport.read_audio(job_id, speech) if (speech := speech_in(result)) else ()
        written = {
            name: [looks[name], context.writer.write(unpack(row["stem"]), request, result, audio, format)]
            for format in context.writer.formats_for(request)
            if (name := extension(format)) in lacking
        }
        keep_segments(
            context.database, row, context.items.name(unpack(row["location"] or row["stem"])), result
        )
        context.database.run(
            "UPDATE outputs SET written = json_patch(written, ?) WHERE key = ?",
            [json.dumps(written), row["key"]],
        )
        return result

    def _tell(self, activity: str | None) -> None:
        if self._context.progress.is_due:
            self._context.progress.tell(activity or self._waiting_reason(), sum(self._under_way.values()))

    def _waiting_reason(self) -> str | None:
        with suppress(UnknownJob, StopIteration):
            return self._transport.info(next(iter(self._flight.sent))).activity
        return None


def _second_try(entry: Entry, error: FleetError) -> Entry | None:
    # An earlier run's failure may have been fixed since.
    if entry.is_inherited and error.code != "output_failed":
        return Entry(entry.row)
    is_unreached = entry.in_place and isinstance(error, JobFailed) and error.code in _UNREACHED
    return Entry(entry.row, in_place=False) if is_unreached and entry.row["location"] else None
