"""Where each row's outputs go. No two rows share a name, and a row keeps its name from run to run."""

import itertools
import json
import os
import re
import sqlite3
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from speechfleet.client.batch.database import BatchDatabase, looks_of, pack, unpack
from speechfleet.contract.errors import FleetError
from speechfleet.store.files.transfer import is_http
from speechfleet.store.redis.client import without_secrets

#: File systems allow 255, and a number and an extension may follow.
_MAX_BYTES = 230
_ORIGIN = "plan.input || ' ' || plan.repeat"
#: A row's mirrored name, and whether another row's would clash with it once its extension is dropped.
_WANTED_NAME = """
    SELECT name, EXISTS (SELECT 1 FROM wanted WHERE short = own.short AND whole < own.whole)
        OR EXISTS (SELECT 1 FROM wanted WHERE short = own.short AND whole > own.whole)
        OR EXISTS (SELECT 1 FROM wanted WHERE whole = own.short AND whole != own.whole)
    FROM wanted AS own WHERE place = ?"""


def checked_output(cell: str) -> str:
    steps = [step for step in cell.replace("\\", "/").split("/") if step not in ("", ".")]
    if not steps or ".." in steps or cell.startswith("/") or re.search(r"[\x00-\x1f]", cell):
        raise FleetError(
            "invalid_request", "output must be a path inside the batch's folder, less its extension."
        )
    return "/".join(steps)


class Namer:
    def __init__(self, database: BatchDatabase, out: Path, base: str, source_id: str) -> None:
        """Inputs under `base` are mirrored from there, and the others from the folder that they all share."""
        self._database, self._out, self._source_id = database, out, source_id
        self._base = base.rstrip("/") + "/"

    def name_all(self) -> None:
        database = self._database
        for row in database.each("output IS NOT NULL"):
            self._grant(row, unpack(row["output"]))
        database.run(
            f"UPDATE OR IGNORE plan SET key = (SELECT key FROM outputs WHERE origin = {_ORIGIN}) WHERE output IS NULL"
        )
        unnamed = "key IS NULL AND output IS NULL"
        database.run(
            "CREATE TEMP TABLE wanted (place INTEGER PRIMARY KEY, name BLOB, whole BLOB, short BLOB)"
        )
        shared = self._shared_folder(unnamed)
        for row in database.each(f"{unnamed} AND location IS NOT NULL"):
            name = self._mirror(unpack(row["location"]), shared)
            database.run(
                "INSERT INTO wanted VALUES (?, ?, ?, ?)",
                [row["place"], pack(name), _key(name), _key(_stem(name))],
            )
        for column in ("whole", "short"):
            database.run(f"CREATE INDEX temp.wanted_{column} ON wanted ({column}, whole)")
        for row in database.each(unnamed):
            self._give(row, next(stem for stem in self._choices(row) if self._is_free(row, stem)))

    def _grant(self, row: sqlite3.Row, stem: str) -> None:
        database, key = self._database, _key(stem)
        owner = database.run("SELECT origin, source FROM outputs WHERE key = ?", [key]).fetchone()
        if rival := database.one("SELECT row FROM plan WHERE key = ?", key):
            reason = f"Row {json.loads(rival)[0]} has the same output."
        elif owner and owner["source"] != self._source_id and owner["origin"] != _origin(row):
            reason = "A row of another manifest or folder has that output."
        else:
            self._give(row, stem)
            return
        database.fail(row["place"], FleetError("invalid_request", reason))

    def _give(self, row: sqlite3.Row, stem: str) -> None:
        database, key, origin = self._database, _key(stem), _origin(row)
        database.run("UPDATE outputs SET origin = NULL WHERE origin = ?", [origin])
        database.run(
            "INSERT INTO outputs (key, stem, origin, source) VALUES (?, ?, ?, ?) "
            "ON CONFLICT DO UPDATE SET origin = excluded.origin",
            [key, pack(stem), origin, self._source_id],
        )
        database.run("UPDATE plan SET key = ? WHERE place = ?", [key, row["place"]])

    def _choices(self, row: sqlite3.Row) -> Iterator[str]:
        database, place = self._database, row["place"]
        if row["location"] is None:
            yield (name := f"{place:05}")
        else:
            name, has_rivals = database.run(_WANTED_NAME, [place]).fetchone()
            name = unpack(name)
            if not has_rivals:
                yield _stem(name)
            yield name
        yield from (f"{name}.{number}" for number in itertools.count(max(2, place)))

    def _is_free(self, row: sqlite3.Row, stem: str) -> bool:
        database, key = self._database, _key(stem)
        # Every key of the plan is in `outputs` too.
        if owner := database.run("SELECT source FROM outputs WHERE key = ?", [key]).fetchone():
            # A row with no file is known by its text, so one that was edited comes as a new row in its old place.
            is_edited = row["location"] is None and owner["source"] == self._source_id
            return is_edited and not database.one("SELECT 1 FROM plan WHERE key = ?", key)
        within = "SELECT 1 FROM wanted WHERE whole > ?1 AND whole < ?2"
        return not any(
            os.path.lexists(f"{self._out}/{stem}{extension}")
            or database.one(within, (name := _key(stem + extension)) + b"/", name + b"0")
            for extension in looks_of(row)
        )

    def _shared_folder(self, unnamed: str) -> int:
        """How many steps it has."""
        shared: list[str] | None = None
        if self._database.one(f"SELECT 1 FROM plan WHERE {unnamed} AND location IS NOT NULL"):
            for (location,) in self._database.run("SELECT location FROM plan WHERE location IS NOT NULL"):
                if not (location := unpack(location)).startswith(self._base):
                    steps = _steps(location)[:-1]
                    shared = steps if shared is None else list(os.path.commonprefix([shared, steps]))  # noqa: RUF071
        return len(shared or ())

    def _mirror(self, location: str, shared: int) -> str:
        is_inside = location.startswith(self._base)
        steps = _steps(location.removeprefix(self._base)) if is_inside else _steps(location)[shared:]
        return "/".join(map(_fitting, steps)) or "audio"


def _origin(row: sqlite3.Row) -> str:
    return f"{row['input']} {row['repeat']}"


def _steps(location: str) -> list[str]:
    path = unquote(without_secrets(location)) if is_http(location) else location
    return [step for step in re.sub(r"^\w[\w+.-]*://", "", path).split("/") if step]


def _fitting(step: str) -> str:
    step = re.sub(r"[\x00-\x1f]|^\.+$", "_", step)
    while len(pack(step)) > _MAX_BYTES:
        step = step[: min(_MAX_BYTES, len(step) - 1)]
    return step


def _stem(name: str) -> str:
    return os.path.splitext(name)[0]  # noqa: PTH122  (keeps the folders)


def _key(stem: str) -> bytes:
    return pack(unicodedata.normalize("NFC", stem).casefold())
