"""Opening a manifest, and reading one in JSON Lines."""

import io
import itertools
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from speechfleet.client.batch.rows import KNOWN, Row, column_name
from speechfleet.client.batch.tables import read_table
from speechfleet.contract.errors import FleetError
from speechfleet.contract.limits import MAX_PAYLOAD_BYTES
from speechfleet.host.text_files import find_encoding
from speechfleet.store.files.storage import open_stored
from speechfleet.store.files.transfer import input_errors
from speechfleet.store.redis.client import without_secrets

#: The encoding is judged by this much of the start.
_ENCODING_BYTES = 16 * 2**20
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read_manifest(location: str) -> Iterator[Row]:
    with input_errors(location), open_stored(location) as file:
        try:
            if (start := file.read(_ENCODING_BYTES)).startswith(_WORKBOOKS):
                raise ValueError("it is a workbook or an archive. Save it as CSV")
            file.seek(0)
            with io.TextIOWrapper(file, find_encoding(start), "surrogateescape") as text:
                del start
                lines = _lines(text)
                head = list(itertools.islice(lines, 20))
                first = "".join(head).lstrip()
                if first[:1] == "[" and first[1:].lstrip()[:1] == "{":
                    raise ValueError(
                        "it is a JSON list. Write one object on each line, with no commas between"
                    )
                is_json = re.match(r'\{\s*"', first) or location.lower().endswith((".jsonl", ".ndjson"))
                yield from map(
                    _whole, (_read_objects if is_json else read_table)(itertools.chain(head, lines))
                )
        except ValueError as error:
            message = f"{without_secrets(location)} can't be used as a manifest: {error}."
            raise FleetError("invalid_request", message) from None


def _whole(row: Row) -> Row:
    if any(not cell.isascii() and re.search("[\udc80-\udcff]", cell) for cell in row.cells.values()):
        return replace(row, fault=("invalid_request", "It has a damaged character."))
    return row


def _lines(text: io.TextIOWrapper) -> Iterator[str]:
    for number in itertools.count(1):
        if not (line := text.readline(MAX_PAYLOAD_BYTES)):
            return
        if "\0" in line:
            raise ValueError("it is not a text file. Give a folder, or a CSV, TSV or JSON Lines file")
        if len(line) >= MAX_PAYLOAD_BYTES:
            raise ValueError(f"line {number} is over the limit of {MAX_PAYLOAD_BYTES:,} characters")
        yield line


def _read_objects(lines: Iterator[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, start=1):
        if line := line.strip().lstrip("\ufeff"):
            try:
                if not isinstance(found := json.loads(line), dict):
                    raise ValueError("it is no object")
                yield Row(number, _cells(found))
            except (ValueError, RecursionError) as error:
                reason = error.msg if isinstance(error, json.JSONDecodeError) else error
                yield Row(
                    number,
                    {},
                    [line],
                    ("invalid_request", f"The line can't be read as a JSON object: {reason}."),
                )


def _cells(found: dict[str, Any]) -> dict[str, str]:
    """A JSON object as a table's cells, so that one code path reads both and a report keeps each value's type."""
    named = {column_name(name): value for name, value in found.items()}
    if len(named) < len(found):
        raise ValueError("two of its keys are the same but for case or spaces")
    typed = {
        name: named.pop(name)
        for name, value in list(named.items())
        if name not in KNOWN and not isinstance(value, str)
    }
    if typed:
        with suppress(TypeError):  # Its own `metadata` is no object, which fails the row.
            named["metadata"] = typed | (named.get("metadata") or {})
    cells = {
        name: value.strip()
        if isinstance(value, str) and name != "payload"
        else json.dumps(value, ensure_ascii=False)
        for name, value in named.items()
        if value is not None or name == "payload"
    }
    return {name: value for name, value in cells.items() if value}
