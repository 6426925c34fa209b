"""Keeping what one manifest has corrected from a later run of another source, and finding outputs that are stale."""

import json
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from speechfleet.client.batch.database import BatchDatabase, looks_of, unpack


class Corrections:
    def __init__(self, database: BatchDatabase, out: Path, source_id: str, *, is_manifest: bool) -> None:
        self._database, self._out, self._source_id, self._is_manifest = database, out, source_id, is_manifest

    def note_request(self, row: sqlite3.Row) -> None:
        """Note that this source is about to make the row's outputs, and whose request that replaces."""
        run, key = self._database.run, row["key"]
        last = run("SELECT source, essence FROM requests WHERE key = ?", [key]).fetchone()
        last = last or run("SELECT source, essence FROM outputs WHERE key = ?", [key]).fetchone()
        if last["essence"] == row["essence"]:
            return
        if last["source"] != self._source_id:
            run("INSERT OR REPLACE INTO replaced VALUES (?, ?, ?)", [key, *last])
        asked = [key, self._source_id, self._is_manifest, row["essence"], row["file"]]
        run("INSERT OR REPLACE INTO requests VALUES (?, ?, ?, ?, ?)", asked)

    def is_kept(self, row: sqlite3.Row) -> bool:
        """Whether another manifest has made the row's outputs from the same file, in another way.

        A folder always gives way to that. A manifest does if it asks for what that one replaced.
        """
        if not row["last_essence"] or row["last_essence"] == row["essence"]:
            return False
        one, key, source = self._database.one, row["key"], self._source_id
        is_corrected = one(
            "SELECT is_manifest FROM requests WHERE key = ? AND source != ? AND essence = ? AND file = ?",
            *(key, source, row["last_essence"], row["file"]),
        )
        gives_way = not self._is_manifest or one(
            "SELECT 1 FROM replaced WHERE key = ? AND source = ? AND essence = ?", key, source, row["essence"]
        )
        return bool(is_corrected and gives_way and any(self._files(row).values()))

    def stale(self) -> Iterator[tuple[str, str]]:
        """Each file that is not what this source now asks for, with the reason."""
        for row in self._database.each("(state IN ('failed', 'kept') OR written LIKE '%null%')"):
            stem, files = unpack(row["stem"] or b""), self._files(row)
            for extension in dict.fromkeys([*files, *(looks_of(row) if row["state"] == "kept" else ())]):
                if row["state"] == "kept" and not files.get(extension):
                    yield stem + extension, "its correction was made without this format"
                elif not files[extension] or not row["essence"]:
                    yield stem + extension, "it was made from an earlier request or input"
        planned = "SELECT key FROM plan WHERE key IS NOT NULL"
        gone = f"SELECT stem, written FROM outputs WHERE source = ? AND key NOT IN ({planned})"
        for row in self._database.run(gone, [self._source_id]):
            for extension in self._files(row):
                yield unpack(row["stem"]) + extension, "the batch no longer has its input"

    def _files(self, row: sqlite3.Row) -> dict[str, bool]:
        return files_of(row, self._out)


def files_of(row: sqlite3.Row, out: Path) -> dict[str, bool]:
    """The extension of each of an output's files that is there, and whether its last request made that file."""
    return {
        extension: look is not None
        for extension, (look, _) in json.loads(row["written"] or "{}").items()
        if os.path.lexists(f"{out}/{unpack(row['stem'])}{extension}")
    }
