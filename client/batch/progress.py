"""Counting a batch's rows as they end, logging their failures, and calling the caller's progress callback."""

import logging
import time
from collections.abc import Callable, Iterable

from speechfleet.client.batch.database import BatchDatabase, PlannedRow
from speechfleet.contract.results import Result, all_warnings
from speechfleet.contract.status import BatchStatus
from speechfleet.contract.urls import without_secrets

logger = logging.getLogger(__name__)

_NOTIFY_INTERVAL_SECONDS = 0.25


class BatchProgress:
    def __init__(self, callback: Callable[[BatchStatus], object] | None) -> None:
        self.status = BatchStatus()
        self._callback = callback
        self._began_at = self._notified_at = self._sending_since = time.monotonic()
        #: The run's work, in bytes of audio or characters of text, from which the time left is estimated.
        self._total_weight = 0
        self._done_weight = 0

    def count_rows_read(self, rows: int) -> None:
        if self.is_due:
            self.status.total = rows
            self.notify("reading the inputs")

    def begin(self, database: BatchDatabase) -> None:
        """Take the counts from the finished plan, and log rows that failed or keep another manifest's outputs."""
        self.status.total = database.scalar("SELECT count(*) FROM plan")
        self.status.skipped = database.scalar(
            "SELECT count(*) FROM plan WHERE state IN ('done', 'kept', 'corrected')"
        )
        self.status.kept = database.scalar("SELECT count(*) FROM plan WHERE state IN ('kept', 'corrected')")
        for row in database.planned_rows("state = 'kept'"):
            logger.warning(
                "%s: the outputs of another manifest's rerun are kept. --redo would replace them.",
                _label(row),
            )
        self._total_weight = database.scalar(
            "SELECT total(weight) FROM plan WHERE state IN ('new', 'sent', 'render')"
        )
        for row in database.planned_rows("state = 'failed'"):
            self.status.failed += 1
            logger.error("%s: %s: %s", _label(row), row.error_code, row.error_message)
        self._sending_since = time.monotonic()
        self.notify()

    def succeeded(self, row: PlannedRow, result: Result) -> None:
        warnings = all_warnings(result)
        self.status.succeeded += 1
        if warnings:
            self.status.warned += 1
        self.status.audio_seconds += vars(result).get("duration", 0)
        self._done_weight += row.weight
        for warning in warnings:
            logger.warning("%s: %s: %s", _label(row), warning.code, warning.message)

    def failed(self, row: PlannedRow, error: Exception) -> None:
        self.status.failed += 1
        self._total_weight -= row.weight
        logger.error("%s: %s", _label(row), error)

    def count_stale(self, files: Iterable[tuple[str, str]]) -> None:
        for name, reason in files:
            self.status.stale += 1
            logger.warning("%s is stale: %s.", name, reason)

    @property
    def is_due(self) -> bool:
        return self._callback is not None and time.monotonic() > self._notified_at + _NOTIFY_INTERVAL_SECONDS

    def notify(self, activity: str | None = None, partial_weight: float = 0) -> BatchStatus:
        """Update the status and pass it to the callback. `partial_weight` is the work done by unfinished jobs."""
        now = self._notified_at = time.monotonic()
        done = self._done_weight + partial_weight
        status = self.status
        status.seconds = now - self._began_at
        status.activity = activity
        status.seconds_left = (
            (now - self._sending_since) * (self._total_weight - done) / done if done else None
        )
        if self._callback:
            self._callback(status.model_copy())
        return status


def _label(planned: PlannedRow) -> str:
    row = planned.source_row
    number = f"row {row.number}" if row.number else ""
    file = without_secrets(row.cells.get("audio") or row.cells.get("text_file") or "")[:300]
    return ", ".join(filter(None, [number, file]))
