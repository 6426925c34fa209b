"""The state that the sender and the collector share: the rows taken from the plan that are not yet finished."""

import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from speechfleet.client.batch.corrections import Corrections
from speechfleet.client.batch.database import BatchDatabase, PlannedRow
from speechfleet.client.batch.limiter import InFlightLimiter
from speechfleet.client.batch.progress import BatchProgress
from speechfleet.client.batch.reruns import Reruns
from speechfleet.client.batch.row_requests import RequestBuilder, RowRequest
from speechfleet.client.batch.writing import BatchWriter
from speechfleet.client.transports.base import Transport
from speechfleet.contract.errors import FleetError
from speechfleet.contract.results import Result


@dataclass(frozen=True)
class BatchContext:
    transport: Transport
    #: The folders and prefixes from which workers can read audio without a copy.
    input_roots: Sequence[str]
    database: BatchDatabase
    builder: RequestBuilder
    reruns: Reruns
    corrections: Corrections
    writer: BatchWriter
    progress: BatchProgress


@dataclass(slots=True)
class RowJob:
    """A row's job, from before it is sent until its outputs are written."""

    row: PlannedRow
    #: Whether the worker reads the audio from its original location, with no copy in storage.
    in_place: bool = True
    #: The row's request, built on first use.
    prepared: RowRequest | None = None
    #: The UUID from which the job's id is derived, so that the id can be saved before the job is sent.
    nonce: str | None = None
    #: True for an earlier run's job, until this run has seen it queued or running. If such a job turns out to have
    #: failed, its row is sent again.
    is_inherited: bool = False


class InFlightRows:
    def __init__(self, context: BatchContext, limiter: InFlightLimiter) -> None:
        self._context = context
        self._rows = itertools.chain(
            context.database.planned_rows("state = 'sent'"), context.database.planned_rows("state = 'new'")
        )
        self.limiter = limiter
        self.unsent: deque[RowJob] = deque()
        #: The jobs that the fleet has accepted, by id and oldest first.
        self.sent: dict[str, RowJob] = {}

    def take_row(self) -> bool:
        """Take the plan's next row, if the limiter has room. A row with an earlier run's job goes into `sent`."""
        row = next(self._rows, None) if self.limiter.has_room else None
        if row is None:
            return False
        self.limiter.add(row.position, row.weight + len(row.source_json))
        if row.state == "sent":
            assert row.last_job_id
            self.sent[row.last_job_id] = RowJob(row, is_inherited=True)
        else:
            self.unsent.append(RowJob(row))
        return True

    def request_of(self, job: RowJob) -> RowRequest:
        if job.prepared is None:
            job.prepared = self._context.builder.request_of(job.row.source_row)
        return job.prepared

    def succeed(self, job: RowJob, result: Result) -> None:
        self.limiter.remove(job.row.position)
        self._context.progress.succeeded(job.row, result)

    def fail(self, job: RowJob, error: FleetError) -> None:
        if error.code == "invalid_api_key":
            raise error  # A rejected API key would fail every remaining row.
        self.limiter.remove(job.row.position)
        self._context.database.mark_failed(job.row.position, error)
        self._context.progress.failed(job.row, error)
