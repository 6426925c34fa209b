"""The report of a batch's failures, which is itself a manifest."""

import csv
import io
import itertools
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from speechfleet.client.batch.database import BatchDatabase
from speechfleet.client.batch.items import Items
from speechfleet.client.batch.planning import row_of
from speechfleet.client.batch.rows import INPUTS, REPORTED, as_text
from speechfleet.client.saving import whole_file

_FAILED = "state = 'failed'"


def write_report(
    database: BatchDatabase, items: Items, out: Path, source: str, source_id: str
) -> Path | None:
    """With no failures, the source's earlier report goes. One that is itself the source keeps its header."""
    has_failures = database.one(f"SELECT 1 FROM plan WHERE {_FAILED}")
    owners = dict(database.run("SELECT name, source FROM reports").fetchall())
    name = next(
        (name for name, owner in owners.items() if owner == source_id or str(out / name) == source), None
    )
    if not has_failures and (name is None or str(out / name) != source):
        if name:
            (out / name).unlink(missing_ok=True)
            database.run("DELETE FROM reports WHERE name = ?", [name])
        return None
    name = name or next(each for each in _names() if each not in owners and not (out / each).exists())
    database.run("INSERT OR IGNORE INTO reports VALUES (?, ?)", [name, source_id])
    path = out / name
    own = dict.fromkeys(name for row in database.each(_FAILED) for name in _cells(row, items))
    # A reader that doesn't expect the byte order mark, which Excel needs, misreads only the first heading.
    names = [REPORTED[0], *own, *([] if own.keys() & INPUTS else ["audio"]), *REPORTED[1:]]
    with whole_file(path, alone=True) as file:
        text = io.TextIOWrapper(file, "utf-8-sig", "backslashreplace", newline="")
        writer = csv.writer(text)
        writer.writerow(map(as_text, names))
        for planned in database.each(_FAILED):
            row = row_of(planned)
            told = (
                str(row.number or ""),
                planned["code"],
                planned["message"],
                f"id-{planned['input']}-{planned['repeat']}",
            )
            cells = _cells(planned, items) | dict(zip(REPORTED, told, strict=True))
            # What was under no heading stays so, and the row fails again until it is mended.
            writer.writerow(map(as_text, [*(cells.get(name, "") for name in names), *row.rest]))
        text.detach()
    return path if has_failures else None


def is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return REPORTED[-1].encode() in file.readline(2**20).replace(b"\0", b"")


def _names() -> Iterator[str]:
    return itertools.chain(["failures.csv"], (f"failures.{number}.csv" for number in itertools.count(2)))


def _cells(planned: sqlite3.Row, items: Items) -> dict[str, str]:
    """With full paths, since the report lies in another folder. A column of the user's may have a report's name."""
    cells = {
        f"{name} (own)" if name in REPORTED else name: cell for name, cell in row_of(planned).cells.items()
    }
    return cells | {name: items.locate(cells[name]) for name in ("audio", "text_file") if name in cells}
