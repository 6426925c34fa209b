"""What sending and collecting share: the rows that a batch has taken from its plan, and has not yet finished."""

import itertools
import sqlite3
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from speechfleet.client.batch.corrections import Corrections
from speechfleet.client.batch.database import BatchDatabase
from speechfleet.client.batch.items import Item, Items
from speechfleet.client.batch.planning import Planner, row_of
from speechfleet.client.batch.progress import BatchProgress
from speechfleet.client.batch.window import Window
from speechfleet.client.batch.writing import OutputWriter
from speechfleet.client.transports.base import Transport
from speechfleet.contract.errors import FleetError
from speechfleet.contract.results import Result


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


@dataclass(slots=True)
class Entry:
    row: sqlite3.Row
    #: Whether a worker is to read its audio where it lies.
    in_place: bool = True
    item: Item | None = None
    #: It decides the job's id, which is saved before the job is sent.
    nonce: str | None = None
    #: The job is an earlier run's, and this run has not yet seen it unfinished.
    is_inherited: bool = False


class Flight:
    def __init__(self, context: BatchContext, window: Window) -> None:
        self._context, self.window = context, window
        self._rows = itertools.chain(
            context.database.each("state = 'sent'"), context.database.each("state = 'new'")
        )
        self.unsent: deque[Entry] = deque()
        #: By their jobs' ids, the oldest first.
        self.sent: dict[str, Entry] = {}

    def take_row(self) -> bool:
        """Take the plan's next row, if the window has room. An earlier run's job counts as sent."""
        if not (self.window.has_room and (row := next(self._rows, None))):
            return False
        self.window.add(row["place"], row["weight"] + len(row["row"]))
        if row["state"] == "sent":
            self.sent[row["job"]] = Entry(row, is_inherited=True)
        else:
            self.unsent.append(Entry(row))
        return True

    def item(self, entry: Entry) -> Item:
        if entry.item is None:
            row, items = row_of(entry.row), self._context.items
            entry.item = items.item(row, items.kind(row))
        return entry.item

    def succeed(self, entry: Entry, result: Result) -> None:
        self.window.remove(entry.row["place"])
        self._context.progress.succeeded(entry.row, result)

    def fail(self, entry: Entry, error: FleetError) -> None:
        if error.code == "invalid_api_key":
            raise error
        self.window.remove(entry.row["place"])
        self._context.database.fail(entry.row["place"], error)
        self._context.progress.failed(entry.row, error)
