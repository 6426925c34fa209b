"""Reading a batch's whole source before a job is sent, and finding what is left to do."""

import hashlib
import json
import logging
import os
import sqlite3
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from speechfleet.client.batch.folders import stamp_of
from speechfleet.client.batch.items import Item, Items
from speechfleet.client.batch.ledger import Ledger, pack, unpack
from speechfleet.client.batch.naming import checked_output
from speechfleet.client.batch.rows import KNOWN, Row
from speechfleet.client.batch.writing import Writing
from speechfleet.contract.errors import FleetError
from speechfleet.contract.names import fold, nearest
from speechfleet.contract.requests import Request

logger = logging.getLogger(__name__)

_MOST_COLUMNS_CHECKED = 200


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def identity(location: str, out: Path) -> str:
    """It holds when the inputs and the outputs are moved together, and gives away no secret in a URL."""
    return digest(location if "://" in location else os.path.relpath(location, out))


def row_of(planned: sqlite3.Row) -> Row:
    return Row(*json.loads(planned["row"]))


class Planner:
    def __init__(
        self, ledger: Ledger, items: Items, writing: Writing, check: Callable[[Request], object]
    ) -> None:
        """`check` refuses a request that the fleet would."""
        self._ledger, self._items, self._writing, self._check = ledger, items, writing, check
        self._kinds: set[type[Request]] = set()
        self._columns: set[str] = set()

    def read(self, rows: Iterable[Row], count: Callable[[int], None]) -> None:
        for place, row in enumerate(rows, start=1):
            self._add(place, row)
            count(place)

    def compare(self, *, redo: bool) -> None:
        """Mark the rows that an earlier run has finished or sent."""
        ledger = self._ledger
        if redo:
            # For good, so that a run which is cut off goes on without the option.
            ledger.run("UPDATE outputs SET essence = NULL WHERE key IN (SELECT key FROM plan)")
        for row in ledger.each("state = 'new' AND outputs.essence = plan.essence"):
            if state := "done" if not self.lacking(row) else "sent" if row["job"] else None:
                ledger.run("UPDATE plan SET state = ? WHERE place = ?", [state, row["place"]])

    def lacking(self, row: sqlite3.Row) -> list[str]:
        """The extensions of the files to write. One that its user has edited since is left alone."""
        written = json.loads(row["written"] or "{}") if row["last_essence"] == row["essence"] else {}

        def is_there(extension: str, look: str) -> bool:
            last_look, size = written.get(extension, (None, 0))
            try:
                # A power cut leaves a new file empty.
                path = f"{self._writing.out}/{unpack(row['stem'])}{extension}"
                return bool(last_look == look and (os.path.getsize(path) or not size))  # noqa: PTH202  (faster)
            except OSError:
                return False

        return [
            extension for extension, look in json.loads(row["looks"]).items() if not is_there(extension, look)
        ]

    def _add(self, place: int, row: Row) -> None:
        cells = row.cells
        file = next((name for name in ("audio", "text_file") if name in cells), None)
        location = self._items.locate(cells[file]) if file else None
        output = essence = looks = weight = error = None
        self._question_columns(row)
        try:
            output = checked_output(cells["output"]) if "output" in cells else None
            kind = self._items.kind(row)
        except FleetError as raised:
            error = raised
        else:
            self._check_options(kind)
            try:
                essence, looks, weight = self._describe(row, self._items.item(row, kind))
            except FleetError as raised:
                error = raised
        content = [cells.get(name) for name in ("text", "prompt", "payload")]
        input = identity(location, self._writing.out) if location else digest(content)
        self._ledger.run(
            "INSERT INTO plan (place, row, input, repeat, location, output, essence, looks, weight) VALUES "
            "(?1, ?2, ?3, (SELECT coalesce(max(repeat), 0) + 1 FROM plan WHERE input = ?3), ?4, ?5, ?6, ?7, ?8)",
            [
                *(place, json.dumps([row.number, cells, row.rest]), input),
                *(location and pack(location), output and pack(output), essence, looks, weight),
            ],
        )
        if error:
            self._ledger.fail(place, error)

    def _describe(self, row: Row, item: Item) -> tuple[str, str, int]:
        request = item.request
        stamp = (row.stamp or stamp_of(item.audio)) if item.audio else None
        # Defaults are left out, so that a field which a later release adds changes no digest.
        fields = request.model_dump(exclude_defaults=True, exclude={"audio", "metadata", "unit"})
        unit = fold(request.unit or request.default_unit or "")
        file = (
            [identity(item.audio, self._writing.out), stamp.size, stamp.mark]
            if item.audio and stamp
            else None
        )
        looks = {extension: digest(shape)[:12] for extension, shape in self._writing.looks(request).items()}
        weight = stamp.size if stamp else len(fields.get("text") or "")
        return digest([request.task, unit, fields, file]), json.dumps(looks), max(1, weight)

    def _check_options(self, kind: type[Request]) -> None:
        if kind not in self._kinds:
            self._check(self._items.shared_request(kind))
            self._kinds.add(kind)

    def _question_columns(self, row: Row) -> None:
        for name in row.cells.keys() - self._columns if len(self._columns) < _MOST_COLUMNS_CHECKED else ():
            self._columns.add(name)
            if name not in KNOWN and (meant := nearest(name, KNOWN, 0.8)):
                logger.warning("The column %r is kept as metadata. Did you mean %r?", name, meant)
