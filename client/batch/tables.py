"""Reading a manifest in CSV or TSV, as spreadsheets save them."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from speechfleet.client.batch.rows import (
    INPUT_COLUMNS,
    KNOWN_COLUMNS,
    REPORT_COLUMNS,
    SourceRow,
    column_name,
    unescape_cell,
)
from speechfleet.contract.limits import MAX_PAYLOAD_BYTES

#: A delimiter that never occurs, for a table of one column, whose commas are part of the text.
_NO_DELIMITER = "\x1f"
_DELIMITERS = (_NO_DELIMITER, "\t", ";", ",", "|")
#: How many lines are searched for the header, since a title or notes may come before it.
_MAX_LINES_TO_HEADER = 50
_UNPAIRED_QUOTES = (
    "The row's quotes don't pair. Put the whole cell in quotes, and write \"\" for each quote inside."
)


class _Header(NamedTuple):
    """A line that may be the table's header."""

    line_index: int
    delimiter: str
    names: list[str]

    @property
    def known_count(self) -> int:
        return len(KNOWN_COLUMNS.intersection(self.names))

    @property
    def inputs(self) -> set[str]:
        return set(self.names).intersection(INPUT_COLUMNS)


def read_table(lines: Iterator[str]) -> Iterator[SourceRow]:
    """Raises ValueError if the header is unusable. A bad row is yielded with its `fault`, and fails alone."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_PAYLOAD_BYTES))
    head = list(itertools.islice(lines, _MAX_LINES_TO_HEADER))
    header = _find_header(head)
    header_number = header.line_index + 1
    records = _records(itertools.chain(head[header.line_index :], lines), header.delimiter)
    headings = _trimmed(next(records))
    is_report = set(REPORT_COLUMNS) <= set(headings)
    names = list(map(unescape_cell, headings)) if is_report else _column_names(headings, header_number)
    for number, record in enumerate(records, start=header_number + 1):
        if isinstance(record, str):
            yield SourceRow(number, {}, [record.strip()], ("invalid_request", _UNPAIRED_QUOTES))
            continue
        values = _trimmed(record)
        if not values or values == headings:  # Concatenated CSV files repeat their header.
            continue
        yield _report_row(number, names, values) if is_report else _row(number, names, values)


def _row(number: int, names: Sequence[str], values: list[str]) -> SourceRow:
    cells = {name: value for name, value in zip(names, values, strict=False) if value}
    if len(values) <= len(names):
        return SourceRow(number, cells)
    message = (
        f"The row has {len(values)} cells under {len(names)} headings. Quote a cell that holds a separator."
    )
    return SourceRow(number, cells, values[len(names) :], ("invalid_request", message))


def _report_row(number: int, names: Sequence[str], values: list[str]) -> SourceRow:
    """A failure report's row, with the escapes and the columns that the report added taken off."""
    row = _row(number, names, list(map(unescape_cell, values)))
    cells = {name: cell for name, cell in row.cells.items() if name not in REPORT_COLUMNS}
    return replace(row, cells=cells, error_id=row.cells.get("error_id", ""))


def _trimmed(record: Sequence[str]) -> list[str]:
    values = [each.strip() for each in record]
    while values and not values[-1]:
        values.pop()
    return values


def _column_names(headings: Sequence[str], row_number: int) -> list[str]:
    names = [column_name(each) or f"column {index}" for index, each in enumerate(headings, start=1)]
    seen = set()
    for name in names:
        if name.casefold() in seen:
            raise ValueError(f"row {row_number} has two columns named {name[:40]!r}. Rename or remove one")
        seen.add(name.casefold())
    return names


def _find_header(head: Sequence[str]) -> _Header:
    """The first line that names an input column, unless a later line looks more like the header, as after a title."""
    readings = (_read_as_header(head, index) for index in range(len(head)))
    candidates = [each for each in readings if each.inputs]
    if not candidates:
        first_line = next((line.strip() for line in head if line.strip()), "")
        if not first_line:
            raise ValueError("it is empty")
        raise ValueError(
            f"it has no column named {', '.join(INPUT_COLUMNS)}. Its first row is {first_line[:100]!r}"
        )
    first, *others = candidates
    return next((later for later in others if _is_likelier_header(later, first)), first)


def _read_as_header(head: Sequence[str], index: int) -> _Header:
    """Split a line with the delimiter that gives the most known columns."""
    readings = []
    for delimiter in _DELIMITERS:
        headings = _trimmed(next(_records(head[index:], delimiter)))
        readings.append(_Header(index, delimiter, list(map(column_name, headings))))
    return max(readings, key=lambda each: each.known_count)


def _is_likelier_header(later: _Header, first: _Header) -> bool:
    is_one_cell = len(first.names) == 1
    if is_one_cell and later.names == ["audio"] and first.names != ["audio"]:
        return True
    if re.search(r"[:!?]|\.$", " ".join(later.names)):
        return False  # Punctuation marks a sentence that merely contains a column's name.
    has_more_columns = later.known_count > first.known_count or (is_one_cell and len(later.names) > 1)
    return first.inputs <= later.inputs and has_more_columns


def _records(lines: Iterable[str], delimiter: str) -> Iterator[list[str] | str]:
    """Yields each record's cells. A line with unpaired quotes is yielded as a string, and swallows no later line."""
    source = iter(lines)
    #: The lines that the CSV reader has consumed for its current record.
    consumed: list[str] = []

    def feed(reread: list[str]) -> Iterator[str]:
        for line in itertools.chain(reread, source):
            consumed.append(line)
            yield line

    reread: list[str] = []
    while True:
        try:
            for record in _strict_reader(feed(reread), delimiter):
                if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in record):
                    raise csv.Error  # Two stray quotes have merged several rows into one cell.
                consumed.clear()
                yield record
            return
        except csv.Error:
            # The CSV reader failed somewhere in the lines that it consumed. The last of several may begin a valid
            # multi-line record, so it is read again. The others are parsed as one record each.
            broken = consumed[:]
            reread = [broken.pop()] if len(broken) > 1 else []
            consumed.clear()
        for line in broken:
            yield _parse_single_line(line, delimiter)


def _parse_single_line(line: str, delimiter: str) -> list[str] | str:
    with suppress(csv.Error):
        return next(_strict_reader([line], delimiter))
    if delimiter in ("\t", _NO_DELIMITER):
        # Programs that write TSV seldom quote cells, so a quote is literal text.
        return line.split(delimiter)
    # A strict reader refuses spaces after a closing quote, which hand-edited files often have.
    repaired = re.sub(f'" +(?={re.escape(delimiter)})', '"', line).rstrip()
    with suppress(csv.Error):
        return next(_strict_reader([repaired], delimiter))
    return line


def _strict_reader(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
