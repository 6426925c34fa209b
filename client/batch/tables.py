"""Reading a manifest in CSV or TSV, as spreadsheets save them."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from speechfleet.client.batch.rows import INPUTS, KNOWN, REPORTED, Row, column_name, from_text
from speechfleet.contract.limits import MAX_PAYLOAD_BYTES

#: For a table of one column, where a comma is only a comma.
_NONE = "\x1f"
_DELIMITERS = (_NONE, "\t", ";", ",", "|")
_HEADER_LINES = 50
_QUOTES = 'Its quotes don\'t pair. Put the whole cell in quotes, and write "" for each quote inside.'


def read_table(lines: Iterator[str]) -> Iterator[Row]:
    """Raises ValueError where no row can be trusted."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_PAYLOAD_BYTES))
    head = list(itertools.islice(lines, _HEADER_LINES))
    at, delimiter = _find_header(head)
    records = enumerate(_records(itertools.chain(head[at:], lines), delimiter), start=at + 1)
    headings = _trimmed(next(records)[1])
    is_report = set(REPORTED) <= set(headings)
    names = list(map(from_text, headings)) if is_report else _names(headings, at + 1)
    for number, record in records:
        if isinstance(record, str):
            yield Row(number, {}, [record.strip()], ("invalid_request", _QUOTES))
        # Joined files repeat their header.
        elif (values := _trimmed(record)) and values != headings:
            row = _row(number, names, list(map(from_text, values)) if is_report else values)
            told = [row.cells.pop(name, "") for name in REPORTED if is_report]
            yield replace(row, origin=told[-1]) if told else row


def _row(number: int, names: Sequence[str], values: list[str]) -> Row:
    cells = {name: value for name, value in zip(names, values, strict=False) if value}
    if len(values) <= len(names):
        return Row(number, cells)
    message = f"It has {len(values)} cells under {len(names)} headings. Quote a cell that holds a separator."
    return Row(number, cells, values[len(names) :], ("invalid_request", message))


def _trimmed(record: Sequence[str]) -> list[str]:
    values = [each.strip() for each in record]
    while values and not values[-1]:
        values.pop()
    return values


def _names(headings: Sequence[str], number: int) -> list[str]:
    names = [column_name(each) or f"column {at}" for at, each in enumerate(headings, start=1)]
    seen = set()
    for name in names:
        if name.casefold() in seen:
            raise ValueError(f"row {number} has two columns named {name[:40]!r}. Rename or remove one")
        seen.add(name.casefold())
    return names


def _find_header(head: Sequence[str]) -> tuple[int, str]:
    """The first line that names an input. It may be a title, and then gives way to a likelier line."""
    found = []
    for at in range(len(head)):
        readings = [
            ([column_name(each) for each in _trimmed(next(_records(head[at:], delimiter)))], delimiter)
            for delimiter in _DELIMITERS
        ]
        names, delimiter = max(readings, key=lambda each: len(KNOWN.intersection(each[0])))
        if inputs := set(names).intersection(INPUTS):
            found.append((at, delimiter, names, inputs))
    if not found:
        first = next((line.strip() for line in head if line.strip()), "")
        raise ValueError(
            f"it has no column named {', '.join(INPUTS)}. Its first row is {first[:100]!r}"
            if first
            else "it is empty"
        )
    at, delimiter, names, inputs = found[0]
    for later in found[1:]:
        knows_more = len(KNOWN.intersection(later[2])) > len(KNOWN.intersection(names))
        is_fuller = inputs <= later[3] and (knows_more or len(names) == 1 < len(later[2]))
        is_fuller &= not re.search(r"[:!?]|\.$", " ".join(later[2]))  # A sentence that only has the word
        if is_fuller or (len(names) == 1 and later[2] == ["audio"] != names):
            return later[:2]
    return at, delimiter


def _records(lines: Iterable[str], delimiter: str) -> Iterator[list[str] | str]:
    """Each record's cells. A line whose quotes don't pair comes as it is, and takes no other line with it."""
    source, taken = iter(lines), list[str]()

    def feed(again: list[str]) -> Iterator[str]:
        for line in itertools.chain(again, source):
            taken.append(line)
            yield line

    again: list[str] = []
    while True:
        try:
            for record in _strictly(feed(again), delimiter):
                if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in record):
                    raise csv.Error  # Two stray quotes have made one cell of several rows.
                taken.clear()
                yield record
            return
        except csv.Error:
            # Only the last may begin a record of several lines. From any other, one would run into the same fault.
            alone, again = (taken[:-1], taken[-1:]) if taken[1:] else (taken[:], [])
            taken.clear()
        yield from (_alone(line, delimiter) for line in alone)


def _alone(line: str, delimiter: str) -> list[str] | str:
    with suppress(csv.Error):
        return next(_strictly([line], delimiter))
    if delimiter in ("\t", _NONE):
        return line.split(delimiter)  # Programs that write tabs seldom quote, and mean a quote as a quote.
    with suppress(csv.Error):
        return next(_strictly([re.sub(f'" +(?={re.escape(delimiter)})', '"', line).rstrip()], delimiter))
    return line


def _strictly(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
