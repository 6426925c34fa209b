"""Reading a batch's whole source before a job is sent, and finding what is left to do."""

import hashlib
import json
import logging
import os
import re
import sqlite3
from collections.abc import Callable, Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

from speechfleet.client.batch.corrections import Corrections
from speechfleet.client.batch.database import BatchDatabase, looks_of, pack, unpack
from speechfleet.client.batch.items import Item, Items
from speechfleet.client.batch.naming import checked_output
from speechfleet.client.batch.rows import KNOWN, Row
from speechfleet.client.batch.stamps import Stamps
from speechfleet.client.batch.writing import OutputWriter
from speechfleet.contract.errors import FleetError
from speechfleet.contract.names import fold, nearest
from speechfleet.contract.requests import Request, TranscribeRequest

logger = logging.getLogger(__name__)

_MAX_COLUMNS_CHECKED = 200
_INCIDENTAL = ("metadata", "output", "priority")
_sorted_json = json.JSONEncoder(sort_keys=True).encode


def digest(value: Any) -> str:
    return hashlib.sha256(_sorted_json(value).encode()).hexdigest()[:32]


@lru_cache(maxsize=1)  # A row asks twice.
def identity(location: str, out: Path) -> str:
    """A file's identity. It survives moving inputs and outputs together, and reveals no secret of a URL."""
    return digest(location if "://" in location else os.path.relpath(location, out))


def row_of(planned: sqlite3.Row) -> Row:
    return Row(*json.loads(planned["row"]))


def _is_same(planned: sqlite3.Row) -> bool:
    return bool(planned["last_essence"] == planned["essence"])


class Planner:
    def __init__(
        self,
        database: BatchDatabase,
        items: Items,
        writer: OutputWriter,
        source_id: str,
        check: Callable[[Request], object],
    ) -> None:
        """`check` refuses a request that the fleet would."""
        self._database, self._items, self._writer, self._check = database, items, writer, check
        self._kinds: set[type[Request]] = set()
        self._source_id, self._stamps = source_id, Stamps(database)
        self._columns: set[str] = set()
        #: The inputs that mean something else in a manifest of recordings.
        self._beside_audio: set[str] = set()

    def read(self, rows: Iterable[Row], count: Callable[[int], None]) -> None:
        for place, row in enumerate(rows, start=1):
            self._add(place, row)
            count(place)
        for planned in self._database.each("guessed IS NOT NULL") if self._beside_audio else ():
            if planned["guessed"] in self._beside_audio:
                # With a unit, it stays a recording's row in the report too.
                row = row_of(planned)
                text = json.dumps(
                    [row.number, row.cells | {"unit": TranscribeRequest.default_unit}, row.rest]
                )
                self._database.run("UPDATE plan SET row = ? WHERE place = ?", [text, planned["place"]])
                self._database.fail(planned["place"], FleetError("invalid_request", "The row has no audio."))
        if self._kinds and (unused := self._items.unused(self._kinds) + self._writer.unused(self._kinds)):
            tasks = " or ".join(sorted(kind.task.partition(".")[2] for kind in self._kinds))
            logger.warning("The batch's task is %s, so these have no effect: %s.", tasks, ", ".join(unused))

    def compare(self, corrections: Corrections, *, redo: bool) -> None:
        """Mark the rows that an earlier run has finished or sent."""
        database = self._database
        if redo:
            # This is saved, so that an interrupted run resumes without `--redo`.
            database.run("UPDATE outputs SET essence = NULL WHERE key IN (SELECT key FROM plan)")
        for row in database.each("state = 'new'"):
            if corrections.is_kept(row):
                database.run("UPDATE plan SET state = 'kept' WHERE place = ?", [row["place"]])
            elif not (lacking := self.lacking(row)) or (
                self._claim(row, lacking) and row["job"] and _is_same(row)
            ):
                database.run(
                    "UPDATE plan SET state = ? WHERE place = ?", ["sent" if lacking else "done", row["place"]]
                )

    def _claim(self, row: sqlite3.Row, extensions: list[str]) -> bool:
        """Note these files as the row's own and unwritten. It fails if one is there that no batch wrote."""
        written = json.loads(row["written"]) if row["written"] else {}
        for name in (unpack(row["stem"]) + each for each in extensions if each not in written):
            if os.path.lexists(f"{self._writer.out}/{name}"):
                message = f"{name} is there already, and no batch wrote it. Move it, or give the row another output."
                self._database.fail(row["place"], FleetError("output_failed", message))
                return False
        stale = dict.fromkeys([*extensions, *(() if _is_same(row) else written)], (None, 0))
        self._database.run(
            "UPDATE outputs SET written = ? WHERE key = ?", [json.dumps(written | stale), row["key"]]
        )
        return True

    def lacking(self, row: sqlite3.Row) -> list[str]:
        """The extensions of the files to write. One that its user has edited since is left alone."""
        if not (row["written"] and _is_same(row)):
            return list(looks_of(row))
        written = json.loads(row["written"])

        def is_there(extension: str, look: str) -> bool:
            last_look, size = written.get(extension, (None, 0))
            try:
                # A power cut leaves a new file empty.
                path = f"{self._writer.out}/{unpack(row['stem'])}{extension}"
                return bool(last_look == look and (os.path.getsize(path) or not size))  # noqa: PTH202  (faster)
            except OSError:
                return False

        return [extension for extension, look in looks_of(row).items() if not is_there(extension, look)]

    def _add(self, place: int, row: Row) -> None:
        cells = row.cells
        file = next((name for name in ("audio", "text_file") if name in cells), None)
        location = self._items.locate(cells[file]) if file else None
        output = essence = stamp = looks = weight = error = None
        self._question_columns(row)
        try:
            output = checked_output(cells["output"]) if "output" in cells else None
            kind = self._items.kind(row)
        except FleetError as raised:
            error = raised
        else:
            self._check_options(kind)
            try:
                essence, stamp, looks, weight = self._describe(row, self._items.item(row, kind))
            except FleetError as raised:
                error = raised
        texts = [name for name in ("text", "text_file", "prompt") if name in cells]
        self._beside_audio.update([*texts, "prompt"] if "audio" in cells else ())
        self._database.run(
            "INSERT INTO plan (place, row, input, repeat, location, output, essence, file, looks, weight, guessed) "
            "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            [
                *(place, json.dumps([row.number, cells, row.rest]), *self._origin(row, location)),
                *(location and pack(location), output and pack(output), essence, stamp, looks, weight),
                texts[0] if texts and not error and self._items.is_guessed(row) else None,
            ],
        )
        if error:
            self._database.fail(place, error)

    def _origin(self, row: Row, location: str | None) -> tuple[str, int]:
        """The row's identity from run to run, and its number among the rows with the same identity."""
        asked = {name: cell for name, cell in row.cells.items() if name in KNOWN and name not in _INCIDENTAL}
        input = identity(location, self._writer.out) if location else digest([self._source_id, asked])
        told = re.fullmatch(r"id-(\w+)-(\d{1,9})", row.origin)
        if told and (told[1] == input or not location):
            origin = told[1], int(told[2])
            if not self._database.one("SELECT 1 FROM plan WHERE input = ? AND repeat = ?", *origin):
                return origin
        return input, 1 + (self._database.one("SELECT max(repeat) FROM plan WHERE input = ?", input) or 0)

    def _describe(self, row: Row, item: Item) -> tuple[str, str, str, int]:
        request = item.request
        stamp = (row.stamp or self._stamps.of(item.audio)) if item.audio else None
        # Defaults are left out, so that a field which a later release adds changes no digest.
        fields = request.model_dump(exclude_defaults=True, exclude={"audio", "metadata", "unit"})
        unit = fold(request.unit or request.default_unit or "")
        file = (
            [identity(item.audio, self._writer.out), stamp.size, stamp.mark] if item.audio and stamp else None
        )
        looks = {extension: digest(shape)[:12] for extension, shape in self._writer.looks(request).items()}
        weight = stamp.size if stamp else len(fields.get("text") or item.text or "")
        return (
            digest([request.task, unit, fields, file]),
            digest(file or item.text),
            json.dumps(looks),
            max(1, weight),
        )

    def _check_options(self, kind: type[Request]) -> None:
        if kind not in self._kinds:
            self._check(self._items.shared_request(kind))
            self._kinds.add(kind)

    def _question_columns(self, row: Row) -> None:
        for name in row.cells.keys() - self._columns if len(self._columns) < _MAX_COLUMNS_CHECKED else ():
            self._columns.add(name)
            if name not in KNOWN and (meant := nearest(name, KNOWN, 0.8)):
                logger.warning("The column %r is kept as metadata. Did you mean %r?", name, meant)
