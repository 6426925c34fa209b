"""The report of a batch's failures, which is itself a manifest."""

import csv
import io
import itertools
import sqlite3
from pathlib import Path

from speechfleet.client.batch.items import Items
from speechfleet.client.batch.ledger import Ledger, unpack
from speechfleet.client.batch.planning import row_of
from speechfleet.client.batch.rows import REPORTED, as_text
from speechfleet.client.saving import whole_file

_FAILED = "state = 'failed'"


def write_report(ledger: Ledger, items: Items, out: Path, source: str) -> Path | None:
    """With no failures, an earlier report goes. One that is the batch's own source keeps its header."""
    path = next(each for each in map(out.joinpath, _names()) if not each.exists() or is_report(each))
    has_failures = ledger.one(f"SELECT 1 FROM plan WHERE {_FAILED}")
    if not has_failures and str(path) != source:
        path.unlink(missing_ok=True)
        return None
    own = dict.fromkeys(name for row in ledger.each(_FAILED) for name in _cells(row, items))
    # A reader that doesn't expect the byte order mark, which Excel needs, misreads only the first heading.
    names = [REPORTED[0], *(own or ["audio"]), *REPORTED[1:]]
    with whole_file(path, alone=True) as file:
        text = io.TextIOWrapper(file, "utf-8-sig", "backslashreplace", newline="")
        writer = csv.writer(text)
        writer.writerow(map(as_text, names))
        for planned in ledger.each(_FAILED):
            row = row_of(planned)
            told = zip(REPORTED, (str(row.number or ""), planned["code"], planned["message"]), strict=True)
            cells = _cells(planned, items) | dict(told)
            # What was under no heading stays so, and the row fails again until it is mended.
            writer.writerow(map(as_text, [*(cells.get(name, "") for name in names), *row.rest]))
        text.detach()
    return path if has_failures else None


def is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return REPORTED[1].encode() in file.readline(2**20).replace(b"\0", b"")


def _names() -> "itertools.chain[str]":
    return itertools.chain(["failures.csv"], (f"failures.{number}.csv" for number in itertools.count(2)))


def _cells(planned: sqlite3.Row, items: Items) -> dict[str, str]:
    """Full paths and the outputs' name make it the same row, wherever the report lies."""
    cells = row_of(planned).cells
    cells |= {name: items.locate(cells[name]) for name in ("audio", "text_file") if name in cells}
    return cells | ({"output": unpack(planned["stem"])} if planned["stem"] else {})
