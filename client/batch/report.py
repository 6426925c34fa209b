"""The report of a batch's failures: a CSV file that can itself be run as a manifest."""

import csv
import io
import itertools
from collections.abc import Iterator
from pathlib import Path

from speechfleet.client.batch.database import BatchDatabase, PlannedRow
from speechfleet.client.batch.row_requests import RequestBuilder
from speechfleet.client.batch.rows import FILE_COLUMNS, INPUT_COLUMNS, REPORT_COLUMNS, escape_cell
from speechfleet.client.saving import atomic_write

_FAILED = "state = 'failed'"


def write_report(
    database: BatchDatabase, builder: RequestBuilder, out: Path, source: str, source_id: str
) -> Path | None:
    """Write the failed rows, and return the report's path if there are any.

    With no failures, an earlier report for this folder or manifest is deleted. If that report is the manifest being
    run, it is emptied down to its header instead.
    """
    has_failures = database.scalar(f"SELECT 1 FROM plan WHERE {_FAILED}")
    owners = dict(database.execute("SELECT name, source FROM reports").fetchall())
    name = next(
        (name for name, owner in owners.items() if owner == source_id or str(out / name) == source), None
    )
    is_source = name is not None and str(out / name) == source
    if not has_failures and not is_source:
        if name:
            (out / name).unlink(missing_ok=True)
            database.execute("DELETE FROM reports WHERE name = ?", [name])
        return None
    if name is None:
        name = next(each for each in _report_names() if each not in owners and not (out / each).exists())
    database.execute("INSERT OR IGNORE INTO reports VALUES (?, ?)", [name, source_id])
    _write_failures(database, builder, out / name)
    return out / name if has_failures else None


def is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        # Dropping the NUL bytes finds the heading in a report that was saved as UTF-16 too.
        return REPORT_COLUMNS[-1].encode() in file.readline(2**20).replace(b"\0", b"")


def _report_names() -> Iterator[str]:
    return itertools.chain(["failures.csv"], (f"failures.{number}.csv" for number in itertools.count(2)))


def _write_failures(database: BatchDatabase, builder: RequestBuilder, path: Path) -> None:
    own_cells: dict[str, str] = {}
    for planned in database.planned_rows(_FAILED):
        own_cells |= _cells(planned, builder)
    own_columns = list(own_cells)
    if own_cells.keys().isdisjoint(INPUT_COLUMNS):
        own_columns.append("audio")  # A table with no input column would not be read as a manifest.
    # Excel needs a byte order mark, which other readers may take as part of the first heading. `error_row` goes first
    # so that none of the user's own headings is affected.
    columns = [REPORT_COLUMNS[0], *own_columns, *REPORT_COLUMNS[1:]]
    with atomic_write(path, is_only_writer=True) as file:
        text = io.TextIOWrapper(file, "utf-8-sig", "backslashreplace", newline="")
        writer = csv.writer(text)
        writer.writerow(map(escape_cell, columns))
        for planned in database.planned_rows(_FAILED):
            row = planned.source_row
            cells = _cells(planned, builder) | {
                "error_row": str(row.number or ""),
                "error_code": planned.error_code or "",
                "error_message": planned.error_message or "",
                "error_id": f"id-{planned.input_id}-{planned.repeat}",
            }
            # Cells beyond the last heading are written back there, so the row keeps failing until someone fixes it.
            values = [cells.get(column, "") for column in columns] + row.extra
            writer.writerow(map(escape_cell, values))
        text.detach()


def _cells(planned: PlannedRow, builder: RequestBuilder) -> dict[str, str]:
    """A failed row's cells, with full paths because the report is in another folder than the source."""
    cells = {}
    for name, cell in planned.source_row.cells.items():
        column = f"{name} (own)" if name in REPORT_COLUMNS else name
        cells[column] = builder.locate(cell) if name in FILE_COLUMNS else cell
    return cells
