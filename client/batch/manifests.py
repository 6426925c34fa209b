"""Opening a manifest, detecting its encoding and format, and reading JSON Lines. `tables.py` reads CSV and TSV."""

import io
import itertools
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import IO, Any

from speechfleet.client.batch.rows import KNOWN_COLUMNS, SourceRow, column_name
from speechfleet.client.batch.tables import read_table
from speechfleet.contract.errors import FleetError
from speechfleet.contract.limits import MAX_PAYLOAD_BYTES
from speechfleet.contract.urls import without_secrets
from speechfleet.host.text_files import find_encoding
from speechfleet.store.files.storage import open_stored
from speechfleet.store.files.transfer import input_errors

#: How much of a manifest's start is read to detect its encoding.
_ENCODING_SAMPLE_BYTES = 2**16
#: The magic numbers of ZIP (.xlsx, .ods) and OLE (.xls) files.
_WORKBOOK_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read_manifest(location: str) -> Iterator[SourceRow]:
    with input_errors(location), open_stored(location) as file:
        try:
            with io.TextIOWrapper(file, _detect_encoding(file), "surrogateescape") as text:
                yield from map(_fail_if_undecodable, _read_rows(_lines(text), location))
        except ValueError as error:
            message = f"{without_secrets(location)} can't be used as a manifest: {error}."
            raise FleetError("invalid_request", message) from None


def _detect_encoding(file: IO[bytes]) -> str:
    start = file.read(_ENCODING_SAMPLE_BYTES)
    if start.startswith(_WORKBOOK_MAGIC):
        raise ValueError("it is a workbook or an archive. Save it as CSV")
    file.seek(0)
    return find_encoding(start)


def _read_rows(lines: Iterator[str], location: str) -> Iterator[SourceRow]:
    head = list(itertools.islice(lines, 20))
    start = "".join(head).lstrip()
    if re.match(r"\[\s*\{", start):
        raise ValueError("it is a JSON list. Write one object on each line, with no commas between")
    is_json = re.match(r'\{\s*"', start) or location.lower().endswith((".jsonl", ".ndjson"))
    read = _read_json_lines if is_json else read_table
    return read(itertools.chain(head, lines))


def _fail_if_undecodable(row: SourceRow) -> SourceRow:
    # `surrogateescape` turns each byte that the encoding can't decode into a surrogate in this range.
    if re.search("[\udc80-\udcff]", "".join([*row.cells, *row.cells.values()])):
        message = (
            'The row is damaged, or in an old code page. Save the file as UTF-8: in Excel, as "CSV UTF-8".'
        )
        return replace(row, fault=("invalid_request", message))
    return row


def _lines(text: io.TextIOWrapper) -> Iterator[str]:
    for number in itertools.count(1):
        line = text.readline(MAX_PAYLOAD_BYTES)
        if not line:
            return
        if "\0" in line:
            raise ValueError("it is not a text file. Give a folder, or a CSV, TSV or JSON Lines file")
        if len(line) >= MAX_PAYLOAD_BYTES:
            raise ValueError(f"line {number} is over the limit of {MAX_PAYLOAD_BYTES:,} characters")
        yield line


def _read_json_lines(lines: Iterator[str]) -> Iterator[SourceRow]:
    for number, raw_line in enumerate(lines, start=1):
        line = raw_line.strip().lstrip("\ufeff")
        if not line:
            continue
        try:
            parsed = json.loads(line)
            if not isinstance(parsed, dict):
                raise ValueError("it is not an object")
            yield SourceRow(number, _cells(parsed))
        except (ValueError, RecursionError) as error:
            reason = error.msg if isinstance(error, json.JSONDecodeError) else error
            message = f"The line can't be read as a JSON object: {reason}."
            yield SourceRow(number, {}, [line], ("invalid_request", message))


def _cells(parsed: dict[str, Any]) -> dict[str, str]:
    """Turn a JSON object into text cells, so that JSON Lines and tables share all later code."""
    values = {column_name(name): value for name, value in parsed.items()}
    if len(values) < len(parsed):
        raise ValueError("two of its keys are the same but for case or spaces")
    # An unknown key whose value is not text moves into the JSON of `metadata`, where it keeps its type.
    typed = {
        name: value
        for name, value in values.items()
        if name not in KNOWN_COLUMNS and not isinstance(value, str)
    }
    if typed:
        values = {name: value for name, value in values.items() if name not in typed}
        with suppress(TypeError):  # A `metadata` that is not an object is left for validation to refuse.
            values["metadata"] = typed | (values.get("metadata") or {})
    cells = {}
    for name, value in values.items():
        if name == "payload" or not isinstance(value, str | None):
            cells[name] = json.dumps(value, ensure_ascii=False)
        elif value and value.strip():
            cells[name] = value.strip()
    return cells
