"""Saved results: JSON files, and the copies in a batch's state, from which `export` and `edit` work with no fleet."""

import json
import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from speechfleet.client.batch.database import BatchDatabase, PlannedRow, decode_name, encode_name
from speechfleet.client.batch.reruns import existing_files
from speechfleet.client.batch.written import WrittenFiles, parse_written
from speechfleet.contract.errors import explain
from speechfleet.contract.limits import MAX_TRANSCRIPT_FILE_BYTES
from speechfleet.contract.results import Result, result_kind
from speechfleet.contract.words import join_texts
from speechfleet.host.text_files import read_text

_PAGE_ROWS = 500


class UnusableResultError(Exception):
    """A saved result is missing, damaged or out of date. The message is a clause that says why."""


@dataclass(frozen=True)
class SavedResult:
    result: Result
    #: The result's JSON, with any fields that a person or a newer release has added.
    fields: dict[str, Any]

    @classmethod
    def of(cls, result: Result) -> Self:
        return cls(result, result.model_dump(mode="json"))

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        return cls(result_kind(fields).model_validate(fields), fields)

    @classmethod
    def read(cls, path: str | Path) -> Self:
        """A JSON object that is no job's result gives a plain `Result`."""
        try:
            with Path(path).open("rb") as file:
                fields = json.loads(read_text(file, MAX_TRANSCRIPT_FILE_BYTES))
            if not isinstance(fields, dict):
                raise ValueError("it is not a JSON object")
            return cls(Result(), {}) if result_kind(fields) is Result else cls.parse(fields)
        except ValidationError as error:
            reason = explain(error).rstrip(".")
        except (OSError, ValueError, RecursionError) as error:
            reason = getattr(error, "strerror", str(error))
        raise UnusableResultError(f"{path} can't be read as a result: {reason}")

    def with_metadata(self, metadata: dict[str, Any] | None) -> Self:
        fields = {name: value for name, value in self.fields.items() if name != "metadata"}
        if metadata:
            fields["metadata"] = metadata
        return type(self)(self.result.model_copy(update={"metadata": metadata}), fields)

    def compressed(self) -> bytes:
        """For a batch's state, where the metadata has a table of its own."""
        return zlib.compress(json.dumps(self.with_metadata(None).fields).encode())


@dataclass(frozen=True)
class BatchOutput:
    """What a batch's state and folder hold for one row."""

    database: BatchDatabase
    folder: Path
    key: bytes
    stem: str
    #: The input's name, relative to the batch's source.
    name: str
    written: WrittenFiles
    #: The files that exist, by extension, each with whether the row's last request made it.
    files: dict[str, bool]
    is_orphan: bool

    def read(self) -> SavedResult | None:
        """The row's result, from its JSON file or else from the state.

        None if an earlier release kept nothing of it, since it had no segments.
        """
        if self.files.get(".json"):
            saved = SavedResult.read(f"{self.folder}/{self.stem}.json")
            if not saved.fields:
                raise UnusableResultError("its JSON file no longer holds a result")
            return saved
        if not any(self.files.values()):
            raise UnusableResultError("its outputs are stale, and its last job failed or has not ended")
        query = "SELECT rows FROM outputs JOIN segments USING (key, essence) WHERE key = ?"
        copy = self.database.execute(query, [self.key]).fetchone()
        if copy and copy["rows"]:
            saved = parse_copy(copy["rows"])
            metadata = self.database.scalar("SELECT json FROM metadata WHERE key = ?", self.key)
            return saved.with_metadata(json.loads(metadata)) if metadata else saved
        if ".json" in self.written:
            raise UnusableResultError(f"its JSON file is {'stale' if '.json' in self.files else 'gone'}")
        if copy is None and self.files.keys() & {".txt", ".srt", ".vtt", ".tsv", ".rttm"}:
            raise UnusableResultError("its segments were not kept. Run its batch again with --format json")
        return None


def batch_outputs(
    database: BatchDatabase, folder: Path, first_key: bytes = b"", last_key: bytes = b"\xff"
) -> Iterator[BatchOutput]:
    """The rows that have files, in order. Paging lets the caller update them meanwhile."""
    query = f"""
        SELECT key, stem, written, name, key IN orphans FROM outputs LEFT JOIN segments USING (key, essence)
        WHERE key BETWEEN ? AND ? ORDER BY key LIMIT {_PAGE_ROWS}"""
    while page := database.execute(query, [first_key, last_key]).fetchall():
        for key, encoded_stem, written_json, name, is_orphan in page:
            stem, written = decode_name(encoded_stem), parse_written(written_json)
            if files := existing_files(folder, stem, written):
                name = decode_name(name) if name else stem
                yield BatchOutput(database, folder, key, stem, name, written, files, is_orphan)
        first_key = page[-1]["key"] + b"\0"


def save_copy(database: BatchDatabase, row: PlannedRow, name: str, saved: SavedResult | None) -> None:
    """Record the name of the row's input, with a copy of its result if it needs one."""
    database.execute(
        "INSERT OR REPLACE INTO segments VALUES (?, ?, ?, ?)",
        [row.key, row.request_digest, encode_name(name), saved and saved.compressed()],
    )


def parse_copy(compressed: bytes) -> SavedResult:
    """Format version 2 kept only a list of each segment's start, end, speaker and text."""
    found = json.loads(zlib.decompress(compressed))
    if isinstance(found, dict):
        return SavedResult.parse(found)
    segments = [dict(zip(("start", "end", "speaker", "text"), each, strict=True)) for each in found]
    return SavedResult.parse({"text": join_texts(each["text"] for each in segments), "segments": segments})


def json_files_by_folder(folder: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each folder at any depth, with the names of its JSON files. Hidden folders and files are skipped."""
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(each for each in folders if not each.startswith("."))
        yield Path(parent), sorted(each for each in names if each.endswith(".json") and each[0] != ".")
