"""A batch's jobs in flight: sending them, picking up an earlier run's, and writing what they give."""

import itertools
import json
import sqlite3
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from speechfleet.client.batch.corrections import Corrections
from speechfleet.client.batch.database import BatchDatabase, unpack
from speechfleet.client.batch.export import keep_segments
from speechfleet.client.batch.items import Item, Items
from speechfleet.client.batch.planning import Planner, row_of
from speechfleet.client.batch.progress import BatchProgress
from speechfleet.client.batch.writing import OutputWriter
from speechfleet.client.formats import extension
from speechfleet.client.job import Job
from speechfleet.client.options import Options
from speechfleet.client.transports.base import OUTAGE_SECONDS, Transport
from speechfleet.contract.errors import (
    FleetBusy,
    FleetError,
    FleetUnreachable,
    JobFailed,
    UnknownJob,
    WaitTimeout,
)
from speechfleet.contract.results import Result, speech_in
from speechfleet.contract.status import ENDED
from speechfleet.store.files.input_roots import is_within

#: Looking more often would take a core from a worker on the same machine.
_POLL_SECONDS = 0.1
_SENDING_SECONDS = 0.25
_ADMISSION_SECONDS = 10
#: A quota may be raised, so it is tried again after at most this.
_QUOTA_SECONDS = 60
#: The codes with which a worker says that it can't read a file in place.
_UNREACHED = ("invalid_request", "input_missing", "storage_failed")


@dataclass
class _Entry:
    row: sqlite3.Row
    #: Whether a worker is to read its audio where it lies.
    in_place: bool = True
    item: Item | None = None
    #: It decides the job's id, which is saved before the job is sent.
    nonce: str | None = None
    #: The job is an earlier run's, and this run has not yet seen it unfinished.
    is_inherited: bool = False


@dataclass(frozen=True)
class BatchContext:
    transport: Transport
    #: The folders and prefixes that workers read.
    roots: Sequence[str]
    database: BatchDatabase
    items: Items
    planner: Planner
    corrections: Corrections
    writer: OutputWriter
    progress: BatchProgress


class BatchJobs:
    """Each step may be repeated, so a run that is killed or loses Redis goes on from wherever it was."""

    def __init__(self, context: BatchContext, most: int) -> None:
        self._context, self._most = context, most
        self._transport, self._database, self._progress = (
            context.transport,
            context.database,
            context.progress,
        )
        self._rows = itertools.chain(
            self._database.each("state = 'sent'"), self._database.each("state = 'new'")
        )
        self._unsent: list[_Entry] = []
        self._in_flight: dict[str, _Entry] = {}
        self._activity: str | None = None
        self._owner = self._transport.owner()
        #: A gateway's refusal, and until when it stands if no job ends. Each try would upload a file again.
        self._refusal: tuple[FleetBusy, float] | None = None

    def run(self) -> None:
        lost_since = None
        while True:
            try:
                self._fill()
                if not (self._in_flight or self._unsent):
                    return
                if not self._collect() and (
                    self._activity or len(self._in_flight) >= self._most or not self._peek()
                ):
                    time.sleep(_POLL_SECONDS)
                lost_since = None
            except FleetUnreachable as error:
                lost_since = lost_since or time.monotonic()
                is_hopeless = error.code == "storage_failed" or self._transport.is_gone()
                if is_hopeless or time.monotonic() > lost_since + OUTAGE_SECONDS:
                    raise
                self._progress.tell(f"waiting for {self._transport.peer} to come back")
                time.sleep(5 * _POLL_SECONDS)

    def _peek(self) -> _Entry | None:
        """The next to send. An earlier run's jobs go straight into flight."""
        while not self._unsent and len(self._in_flight) < self._most and (row := next(self._rows, None)):
            if row["state"] == "sent":
                self._in_flight[row["job"]] = _Entry(row, is_inherited=True)
            else:
                self._unsent.append(_Entry(row))
        return self._unsent[0] if self._unsent else None

    def _fill(self) -> None:
        deadline, self._activity = time.monotonic() + _SENDING_SECONDS, None
        while (entry := self._peek()) and time.monotonic() < deadline:
            try:
                if self._refusal and time.monotonic() < self._refusal[1]:
                    raise self._refusal[0].with_traceback(None)
                self._refusal = None
                self._send(entry)
            except FleetBusy as error:
                if error.quota == "max_priority":
                    self._fail(self._unsent.pop(0), error)
                    continue
                self._refusal = self._refusal or (
                    error,
                    time.monotonic() + min(error.retry_after, _QUOTA_SECONDS),
                )
                cause = f"the quota {error.quota}" if error.quota else "admission"
                self._activity = None if self._in_flight else f"waiting for {cause}"
                time.sleep(_POLL_SECONDS)
                return
            except FleetUnreachable as error:
                if error.code != "redis_full":
                    raise
                self._activity = "waiting for room in Redis"
                return
            except FleetError as error:
                self._fail(entry, error)
            del self._unsent[0]

    def _send(self, entry: _Entry) -> None:
        row, item = entry.row, self._item(entry)
        is_new, entry.nonce = entry.nonce is None, entry.nonce or str(uuid.uuid4())
        job_id = Options(nonce=entry.nonce).job_id(self._owner)
        if is_new:
            if row["job"]:
                with suppress(UnknownJob):
                    self._transport.cancel(row["job"])  # Its file or its options have changed since.
            self._context.corrections.note_request(row)
            self._database.run(
                "UPDATE outputs SET job = ?, essence = ? WHERE key = ?", [job_id, row["essence"], row["key"]]
            )
        entry.in_place &= (
            item.audio is not None and item.audio.isprintable() and is_within(item.audio, self._context.roots)
        )
        # While jobs are in flight, it collects them instead of waiting for admission.
        timeout = 0 if self._in_flight else _ADMISSION_SECONDS
        options = Options(
            item.priority,
            admission_timeout=timeout,
            nonce=entry.nonce,
            is_of_batch=True,
            in_place=entry.in_place,
        )
        self._transport.finish(self._transport.submit(item.request, options, item.audio))
        self._in_flight[job_id] = entry

    def _collect(self) -> bool:
        """Write the outputs of the jobs that have ended. Returns whether there were any."""
        seen = dict(zip(self._in_flight, self._transport.glance(list(self._in_flight)), strict=True))
        if self._progress.is_due:
            under_way = sum(
                self._in_flight[job_id].row["weight"] * share for job_id, (_, share) in seen.items()
            )
            self._progress.tell(self._activity or self._waiting_reason(), under_way)
        ended = [job_id for job_id, (state, _) in seen.items() if state is None or state in ENDED]
        for job_id in ended:
            self._collect_one(self._in_flight[job_id], Job(job_id, self._transport))
            del self._in_flight[job_id]
            if self._refusal and self._refusal[0].quota in (None, "max_active"):
                self._refusal = None
        for entry in self._in_flight.values():
            entry.is_inherited = False
        return bool(ended)

    def _waiting_reason(self) -> str | None:
        with suppress(UnknownJob, StopIteration):
            return Job(next(iter(self._in_flight)), self._transport).info().activity
        return None

    def _collect_one(self, entry: _Entry, job: Job[Any]) -> None:
        try:
            self._write(entry, job.id, result := job.result(0))
        except WaitTimeout as error:
            raise FleetUnreachable("unreachable", error.message) from error
        except FleetError as error:
            if isinstance(error, FleetUnreachable) and error.code != "storage_failed":
                raise
            is_unreached = entry.in_place and isinstance(error, JobFailed) and error.code in _UNREACHED
            # An earlier run's failure may have been fixed since, so the row is sent again.
            if entry.is_inherited and error.code != "output_failed":
                self._unsent.append(_Entry(entry.row))
            elif is_unreached and entry.row["location"]:
                self._unsent.append(_Entry(entry.row, in_place=False))
            else:
                self._fail(entry, error)
        else:
            self._progress.succeeded(entry.row, result)

    def _write(self, entry: _Entry, job_id: str, result: Result) -> None:
        row, request, writer = entry.row, self._item(entry).request, self._context.writer
        looks, lacking = json.loads(row["looks"]), self._context.planner.lacking(row)
        audio = self._transport.read_audio(job_id, speech) if (speech := speech_in(result)) else ()
        written = {
            name: [looks[name], writer.write(unpack(row["stem"]), request, result, audio, format)]
            for format in writer.formats_for(request)
            if (name := extension(format)) in lacking
        }
        keep_segments(
            self._database, row, self._context.items.name(unpack(row["location"] or row["stem"])), result
        )
        self._database.run(
            "UPDATE outputs SET written = json_patch(written, ?) WHERE key = ?",
            [json.dumps(written), row["key"]],
        )

    def _item(self, entry: _Entry) -> Item:
        if entry.item is None:
            row = row_of(entry.row)
            entry.item = self._context.items.item(row, self._context.items.kind(row))
        return entry.item

    def _fail(self, entry: _Entry, error: FleetError) -> None:
        if error.code == "invalid_api_key":
            raise error
        self._database.fail(entry.row["place"], error)
        self._progress.failed(entry.row, error)
