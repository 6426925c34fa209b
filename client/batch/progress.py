"""Counting what a batch has done, and telling its caller."""

import logging
import sqlite3
import time
from collections.abc import Callable, Iterable

from speechfleet.client.batch.database import BatchDatabase
from speechfleet.client.batch.planning import row_of
from speechfleet.contract.results import Result, all_warnings
from speechfleet.contract.status import BatchStatus
from speechfleet.store.redis.client import without_secrets

logger = logging.getLogger(__name__)

_TELL_SECONDS = 0.25


class BatchProgress:
    def __init__(self, listener: Callable[[BatchStatus], object] | None) -> None:
        self.status, self._listener = BatchStatus(), listener
        self._began = self._told = time.monotonic()
        #: The work to do, in bytes of audio or characters of text, and how much of it has ended.
        self._weight = self._ended = 0
        self._sending_since = self._began

    def count(self, rows: int) -> None:
        if self.is_due:
            self.status.total = rows
            self.tell("reading the inputs")

    def begin(self, database: BatchDatabase) -> None:
        self.status.total = database.one("SELECT count(*) FROM plan")
        self.status.skipped = database.one("SELECT count(*) FROM plan WHERE state IN ('done', 'kept')")
        for row in database.each("state = 'kept'"):
            self.status.kept += 1
            logger.warning("%s: another manifest's correction is kept. --redo would replace it.", _label(row))
        self._weight = database.one("SELECT total(weight) FROM plan WHERE state IN ('new', 'sent')")
        for row in database.each("state = 'failed'"):
            self.status.failed += 1
            logger.error("%s: %s: %s", _label(row), row["code"], row["message"])
        self._sending_since = time.monotonic()
        self.tell()

    def succeeded(self, row: sqlite3.Row, result: Result) -> None:
        self.status.succeeded += 1
        self.status.warned += bool(warnings := all_warnings(result))
        self.status.audio_seconds += vars(result).get("duration", 0)
        self._ended += row["weight"]
        for warning in warnings:
            logger.warning("%s: %s: %s", _label(row), warning.code, warning.message)

    def failed(self, row: sqlite3.Row, error: Exception) -> None:
        self.status.failed += 1
        self._weight -= row["weight"]
        logger.error("%s: %s", _label(row), error)

    def note_stale(self, files: Iterable[tuple[str, str]]) -> None:
        for name, reason in files:
            self.status.stale += 1
            logger.warning("%s is stale: %s.", name, reason)

    @property
    def is_due(self) -> bool:
        return self._listener is not None and time.monotonic() > self._told + _TELL_SECONDS

    def tell(self, activity: str | None = None, under_way: float = 0) -> BatchStatus:
        """`under_way` is the weight that is done of the jobs in flight."""
        status, done, self._told = self.status, self._ended + under_way, time.monotonic()
        status.seconds, status.activity = self._told - self._began, activity
        status.seconds_left = (
            (self._told - self._sending_since) * (self._weight - done) / done if done else None
        )
        if self._listener:
            self._listener(status.model_copy())
        return status


def _label(planned: sqlite3.Row) -> str:
    row = row_of(planned)
    file = without_secrets(row.cells.get("audio") or row.cells.get("text_file") or "")[:300]
    return ", ".join(filter(None, [f"row {row.number}" if row.number else "", file]))
