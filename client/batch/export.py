"""`export`: all the segments of a batch's results, as one CSV or JSON Lines table."""

import csv
import io
import json
import logging
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from speechfleet.client.batch.database import (
    DATABASE_NAME,
    BatchDatabase,
    PlannedRow,
    decode_name,
    encode_name,
    open_database,
)
from speechfleet.client.batch.reruns import existing_files
from speechfleet.client.batch.rows import escape_cell
from speechfleet.client.batch.written import parse_written
from speechfleet.client.saving import atomic_write
from speechfleet.contract.errors import FleetError
from speechfleet.contract.limits import MAX_TRANSCRIPT_FILE_BYTES
from speechfleet.contract.results import Diarization, Result, Speech, Transcript, result_kind
from speechfleet.host.text_files import read_text

logger = logging.getLogger(__name__)

_COLUMNS = ("file", "start", "end", "speaker", "text")
_SEGMENTED_EXTENSIONS = {".txt", ".srt", ".vtt", ".tsv", ".rttm"}

#: A segment's start, end, speaker and text.
SegmentRow = tuple[float, float, str | None, str]
#: A recording's name, with its segments or with the reason why they are not available.
NamedSegments = tuple[str, list[SegmentRow] | str]


def save_segments(database: BatchDatabase, row: PlannedRow, name: str, result: Result) -> None:
    """Save a result's segments in the batch's database for `export`, unless a JSON output already has them."""
    segments = [] if ".json" in row.render_digests else _segments(result)
    compressed = zlib.compress(json.dumps(segments).encode()) if segments else None
    database.execute(
        "INSERT OR REPLACE INTO segments VALUES (?, ?, ?, ?)",
        [row.key, row.request_digest, encode_name(name), compressed],
    )


def export(folder: Path, out: Path) -> tuple[int, int]:
    """Write the table one recording at a time. Returns the number of segments, and of recordings left out."""
    is_csv = out.suffix.lower() == ".csv"
    if not is_csv and out.suffix.lower() not in (".jsonl", ".ndjson"):
        raise FleetError("invalid_request", f"{out} must end in .csv or .jsonl.")
    has_database = os.path.lexists(folder / DATABASE_NAME)
    if not (has_database or next(_json_files(folder), None)):
        raise FleetError(
            "invalid_request", f"{folder} is not the folder of a batch's outputs, and has no JSON files."
        )
    recordings = _from_database(folder) if has_database else _from_files(folder)
    count = left_out = 0
    with atomic_write(out) as file:
        # Excel reads a CSV file as UTF-8 only if it has a byte order mark.
        stream = io.TextIOWrapper(file, "utf-8-sig" if is_csv else "utf-8", "backslashreplace", newline="")
        table = csv.writer(stream)
        if is_csv:
            table.writerow(_COLUMNS)
        for name, segments in recordings:
            if isinstance(segments, str):
                logger.error("%s is left out: %s.", name, segments)
                left_out += 1
                continue
            for start, end, speaker, text in segments:
                if is_csv:
                    times = f"{start:.3f}", f"{end:.3f}"
                    table.writerow([escape_cell(name), *times, escape_cell(speaker or ""), escape_cell(text)])
                else:
                    cells = dict(zip(_COLUMNS, (name, start, end, speaker, text), strict=True))
                    stream.write(json.dumps(cells, ensure_ascii=False) + "\n")
            count += len(segments)
        stream.detach()
    return count, left_out


def _from_database(folder: Path) -> Iterator[NamedSegments]:
    query = """
        SELECT stem, written, name, rows, key IN orphans FROM outputs LEFT JOIN segments USING (key, essence)
        ORDER BY key"""
    with open_database(folder) as database:
        for encoded_stem, written_json, saved_name, compressed, is_orphan in database.execute(query):
            stem = decode_name(encoded_stem)
            name = decode_name(saved_name) if saved_name else stem
            files = existing_files(folder, stem, parse_written(written_json))
            if files and is_orphan:
                yield name, "its input was gone or unusable in the batch's last run"
            elif files.get(".json"):
                yield name, _read_segments(folder / f"{stem}.json")
            elif files and not any(files.values()):
                yield name, "its outputs are stale, and its last job failed or has not ended"
            elif files and compressed:
                yield name, json.loads(zlib.decompress(compressed))
            elif ".json" in files:
                yield name, "its JSON file is stale"
            elif not saved_name and files.keys() & _SEGMENTED_EXTENSIONS:
                yield name, "its segments were not kept. Run its batch again with --format json"


def _from_files(folder: Path) -> Iterator[NamedSegments]:
    for path in _json_files(folder):
        yield str(path.relative_to(folder).with_suffix("")), _read_segments(path)


def _json_files(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(each for each in folders if not each.startswith("."))
        yield from (Path(parent, each) for each in sorted(names) if each.endswith(".json") and each[0] != ".")


def _read_segments(path: Path) -> list[SegmentRow] | str:
    try:
        with path.open("rb") as file:
            found: Any = json.loads(read_text(file, MAX_TRANSCRIPT_FILE_BYTES))
        return _segments(result_kind(found).model_validate(found))
    except (OSError, ValueError, TypeError, RecursionError):
        return f"{path} can't be read as a result"


def _segments(result: Result) -> list[SegmentRow]:
    if isinstance(result, Diarization):
        return [(each.start, each.end, each.speaker, "") for each in result.turns]
    segments = result.segments if isinstance(result, Transcript | Speech) else ()
    return [(each.start, each.end, each.speaker, each.text) for each in segments]
