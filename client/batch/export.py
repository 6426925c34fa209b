"""One table of all a batch's segments."""

import csv
import io
import json
import logging
import os
import sqlite3
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from speechfleet.client.batch.corrections import files_of
from speechfleet.client.batch.database import NAME, BatchDatabase, looks_of, open_database, pack, unpack
from speechfleet.client.batch.rows import as_text
from speechfleet.client.saving import whole_file
from speechfleet.contract.errors import FleetError
from speechfleet.contract.limits import MAX_TRANSCRIPT_FILE_BYTES
from speechfleet.contract.results import Diarization, Result, Speech, Transcript, result_kind
from speechfleet.host.text_files import read_text

logger = logging.getLogger(__name__)

_COLUMNS = ("file", "start", "end", "speaker", "text")
_WITH_SEGMENTS = {".txt", ".srt", ".vtt", ".tsv", ".rttm"}

#: Start, end, speaker and text.
Row = tuple[float, float, str | None, str]


def keep_segments(database: BatchDatabase, row: sqlite3.Row, name: str, result: Result) -> None:
    """The batch's state has the segments wherever no JSON file has them."""
    rows = [] if ".json" in looks_of(row) else _rows(result)
    kept = [
        row["key"],
        row["essence"],
        pack(name),
        zlib.compress(json.dumps(rows).encode()) if rows else None,
    ]
    database.run("INSERT OR REPLACE INTO segments VALUES (?, ?, ?, ?)", kept)


def export(folder: Path, out: Path) -> tuple[int, int]:
    """Returns the number of rows, and of recordings that were left out. One recording is in memory at a time."""
    is_csv, count, left_out = out.suffix.lower() == ".csv", 0, 0
    if not is_csv and out.suffix.lower() not in (".jsonl", ".ndjson"):
        raise FleetError("invalid_request", f"{out} must end in .csv or .jsonl.")
    if not (os.path.lexists(folder / NAME) or next(_json_files(folder), None)):
        raise FleetError(
            "invalid_request", f"{folder} is not the folder of a batch's outputs, and has no JSON files."
        )
    with whole_file(out) as file:
        # Excel needs the byte order mark.
        text = io.TextIOWrapper(file, "utf-8-sig" if is_csv else "utf-8", "backslashreplace", newline="")
        table = csv.writer(text)
        table.writerows([_COLUMNS] * is_csv)
        for name, rows in _from_state(folder) if os.path.lexists(folder / NAME) else _from_files(folder):
            if isinstance(rows, str):
                logger.error("%s is left out: %s.", name, rows)
                left_out += 1
                continue
            for start, end, speaker, said in rows:
                if is_csv:
                    table.writerow(
                        [as_text(name), f"{start:.3f}", f"{end:.3f}", as_text(speaker or ""), as_text(said)]
                    )
                else:
                    cells = dict(zip(_COLUMNS, (name, start, end, speaker, said), strict=True))
                    text.write(json.dumps(cells, ensure_ascii=False) + "\n")
            count += len(rows)
        text.detach()
    return count, left_out


def _from_state(folder: Path) -> Iterator[tuple[str, list[Row] | str]]:
    """Each recording's name, with its rows or with why it has none."""
    query = """SELECT stem, written, name, rows FROM outputs LEFT JOIN segments USING (key, essence) ORDER BY key"""
    with open_database(folder) as database:
        for output in database.run(query):
            files, name = files_of(output, folder), unpack(output["name"] or output["stem"])
            if files.get(".json"):
                yield name, _read(folder / f"{unpack(output['stem'])}.json")
            elif files and not any(files.values()):
                yield name, "its outputs are stale, and its last job failed or has not ended"
            elif files and output["rows"]:
                yield name, json.loads(zlib.decompress(output["rows"]))
            elif not output["name"] and files.keys() & _WITH_SEGMENTS:
                yield name, "its segments were not kept. Run its batch again with --format json"


def _from_files(folder: Path) -> Iterator[tuple[str, list[Row] | str]]:
    return ((str(path.relative_to(folder).with_suffix("")), _read(path)) for path in _json_files(folder))


def _json_files(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(each for each in folders if not each.startswith("."))
        yield from (Path(parent, each) for each in sorted(names) if each.endswith(".json") and each[0] != ".")


def _read(path: Path) -> list[Row] | str:
    try:
        with path.open("rb") as file:
            found: Any = json.loads(read_text(file, MAX_TRANSCRIPT_FILE_BYTES))
        kind = result_kind(found)
        return _rows(kind.model_validate(found))
    except (OSError, ValueError, TypeError, RecursionError):
        return f"{path} can't be read as a result"


def _rows(result: Result) -> list[Row]:
    if isinstance(result, Diarization):
        return [(each.start, each.end, each.speaker, "") for each in result.turns]
    segments = result.segments if isinstance(result, Transcript | Speech) else ()
    return [(each.start, each.end, each.speaker, each.text) for each in segments]
