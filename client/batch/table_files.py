"""Writing a table as CSV, JSON Lines or Parquet, a row or a group of rows at a time."""

import csv
import importlib.util
import io
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from speechfleet.client.batch.rows import escape_cell
from speechfleet.contract.errors import FleetError

#: A Parquet row group is held in memory. It ends once its cells are about this large.
_ROW_GROUP_BYTES = 16 * 2**20
_CELL_OVERHEAD_BYTES = 50
#: A float holds every integer up to this one.
_MAX_EXACT_INTEGER = 2**53

#: A JSON value for each column. None is an empty cell.
Row = Sequence[Any]


class Column(NamedTuple):
    name: str
    #: bool, int, float or str. A column of text takes any value, and shows what isn't text as JSON.
    type: type = str
    #: The digits after the point in CSV, if they are fixed.
    decimals: int | None = None


class Table(NamedTuple):
    columns: Sequence[Column]
    rows: Iterable[Row]


def type_of(value: Any) -> type | None:
    """The narrowest column type that holds a JSON value exactly, or None if any type does."""
    if value is None:
        return None
    is_exact = isinstance(value, float) or (isinstance(value, int) and abs(value) <= _MAX_EXACT_INTEGER)
    return type(value) if is_exact else str


def common_type(first: type | None, second: type | None) -> type | None:
    types = {first, second} - {None}
    if len(types) < 2:
        return first or second
    return float if types == {int, float} else str


def writer_for(path: Path) -> Callable[[IO[bytes], Table], int]:
    """The function that writes a table in the format of this name's extension, and returns its number of rows."""
    match path.suffix.lower():
        case ".csv":
            return _write_csv
        case ".jsonl" | ".ndjson":
            return _write_json_lines
        case ".parquet" if importlib.util.find_spec("pyarrow"):
            return _write_parquet
        case ".parquet":
            raise FleetError("invalid_request", 'Parquet needs an extra: pip install "speechfleet[parquet]"')
    raise FleetError("invalid_request", f"{path} must end in .csv, .jsonl or .parquet.")


def _write_csv(file: IO[bytes], table: Table) -> int:
    count = 0
    # Excel reads a CSV file as UTF-8 only if it has a byte order mark.
    with _as_text(file, "utf-8-sig") as stream:
        writer = csv.writer(stream)
        writer.writerow(escape_cell(column.name) for column in table.columns)
        for row in table.rows:
            writer.writerow(map(_csv_cell, row, table.columns))
            count += 1
    return count


def _csv_cell(value: Any, column: Column) -> str:
    if value is None:
        return ""
    if column.decimals is not None:
        return f"{value:.{column.decimals}f}"
    text = _text(value)
    # A spreadsheet would round a long integer, such as an id. Other numbers stay numbers, even with a minus sign.
    is_safe_number = isinstance(value, float) or (isinstance(value, int) and abs(value) < 10**11)
    return text if is_safe_number else escape_cell(text)


def _write_json_lines(file: IO[bytes], table: Table) -> int:
    names = [column.name for column in table.columns]
    count = 0
    with _as_text(file, "utf-8") as stream:
        for row in table.rows:
            stream.write(_text(dict(zip(names, row, strict=True))) + "\n")
            count += 1
    return count


def _write_parquet(file: IO[bytes], table: Table) -> int:
    import pyarrow
    import pyarrow.parquet

    types = {bool: pyarrow.bool_(), int: pyarrow.int64(), float: pyarrow.float64(), str: pyarrow.string()}
    schema = pyarrow.schema([(_valid_unicode(column.name), types[column.type]) for column in table.columns])
    count = 0
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for group in _row_groups(table):
            writer.write_table(pyarrow.table(group, schema=schema))
            count += len(group[0])
    return count


def _row_groups(table: Table) -> Iterator[list[list[Any]]]:
    """Each group has a list of cells for each column."""
    rows = iter(table.rows)
    while True:
        group: list[list[Any]] = [[] for _ in table.columns]
        size = 0
        for row in rows:
            for cells, column, value in zip(group, table.columns, row, strict=True):
                is_text = column.type is str and value is not None
                cells.append(_valid_unicode(_text(value)) if is_text else value)
                size += _CELL_OVERHEAD_BYTES + (len(cells[-1]) if is_text else 0)
            if size >= _ROW_GROUP_BYTES:
                break
        if not size:
            return
        yield group


@contextmanager
def _as_text(file: IO[bytes], encoding: str) -> Iterator[IO[str]]:
    stream = io.TextIOWrapper(file, encoding, "backslashreplace", newline="")
    yield stream
    stream.detach()


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _valid_unicode(text: str) -> str:
    """A file's name need not be valid Unicode."""
    return text.encode(errors="backslashreplace").decode()
