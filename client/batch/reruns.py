"""Outputs that several runs have made: protecting those that another manifest reran, and finding stale ones.

A user reruns a few files with other options by listing them in a small manifest. A later run of the whole source
must not undo that.
"""

import os
from collections.abc import Iterator
from pathlib import Path

from speechfleet.client.batch.database import (
    BatchDatabase,
    PlannedRow,
    decode_name,
    encode_name,
)
from speechfleet.client.batch.naming import stem_key
from speechfleet.client.batch.written import REDACTED_AUDIO_EXTENSION, WrittenFiles, parse_written

#: Selects the outputs that a source made in an earlier run, and no longer has a row for.
_UNPLANNED = "source = ? AND key NOT IN (SELECT key FROM plan WHERE key IS NOT NULL)"


class Reruns:
    def __init__(self, database: BatchDatabase, out: Path, source_id: str, *, is_manifest: bool) -> None:
        self._database = database
        self._out = out
        self._source_id = source_id
        self._is_manifest = is_manifest

    def record_request(self, row: PlannedRow) -> None:
        """Record that this folder or manifest is about to make the row's outputs.

        If another one made them last, its request is saved in `replaced`, for `keeps_outputs` to check.
        """
        execute = self._database.execute
        last = execute("SELECT source, essence FROM requests WHERE key = ?", [row.key]).fetchone()
        if last is None:
            last = execute("SELECT source, essence FROM outputs WHERE key = ?", [row.key]).fetchone()
        last_source_id, last_digest = last
        if last_digest == row.request_digest:
            return
        if last_source_id != self._source_id:
            execute(
                "INSERT OR REPLACE INTO replaced VALUES (?, ?, ?)", [row.key, last_source_id, last_digest]
            )
        execute(
            "INSERT OR REPLACE INTO requests VALUES (?, ?, ?, ?, ?)",
            [row.key, self._source_id, self._is_manifest, row.request_digest, row.input_digest],
        )

    def keeps_outputs(self, row: PlannedRow) -> bool:
        """Whether the row's outputs stay as they are, because another manifest reran its input with other options.

        A run of a folder always keeps such outputs. A run of a manifest keeps them only if its request for the row is
        still the one that the rerun replaced.
        """
        if not row.last_request_digest or row.is_unchanged:
            return False
        was_rerun = self._database.scalar(
            "SELECT is_manifest FROM requests WHERE key = ? AND source != ? AND essence = ? AND file = ?",
            row.key,
            self._source_id,
            row.last_request_digest,
            row.input_digest,
        )
        if not was_rerun or (self._is_manifest and not self._was_replaced(row)):
            return False
        return any(existing_files(self._out, row.stem, row.written).values())

    def stale_files(self) -> Iterator[tuple[str, str]]:
        """The name of each output file that is not what this source now asks for, with the reason."""
        for row in self._database.planned_rows("(state IN ('failed', 'kept') OR written LIKE '%null%')"):
            files = existing_files(self._out, row.stem, row.written)
            is_kept = row.state == "kept"
            extensions = [*files, *row.render_digests] if is_kept else files
            for extension in dict.fromkeys(extensions):
                if is_kept and not files.get(extension):
                    yield row.stem + extension, "another manifest reran its input without this format"
                elif not files[extension] or not row.request_digest:
                    yield row.stem + extension, "it was made from an earlier request or input"
        for row in self._database.planned_rows("state = 'corrected'"):
            for extension in row.render_digests:
                reason = "its request has changed, and only --redo replaces a transcript that was corrected"
                yield row.stem + extension, reason
        unplanned = f"SELECT stem, written FROM outputs WHERE {_UNPLANNED}"
        for encoded_stem, written_json in self._database.execute(unplanned, [self._source_id]):
            stem = decode_name(encoded_stem)
            for extension in existing_files(self._out, stem, parse_written(written_json)):
                yield stem + extension, "the batch no longer has its input"

    def record_orphans(self) -> None:
        """Record the outputs whose input is gone, or whose row can't be run any more, so that `export` knows them."""
        execute = self._database.execute
        execute("DELETE FROM orphans WHERE key IN (SELECT key FROM plan)")
        execute("INSERT INTO orphans SELECT key FROM plan WHERE key IS NOT NULL AND essence IS NULL")
        execute(
            f"INSERT OR IGNORE INTO orphans SELECT key FROM outputs WHERE {_UNPLANNED}", [self._source_id]
        )

    def is_own_output(self, location: str) -> bool:
        """Whether a file in the source folder is audio that a batch wrote there from another of its files."""
        name = location.removeprefix(f"{self._out}/")
        if name == location:
            return False
        is_redacted = name.endswith(REDACTED_AUDIO_EXTENSION)
        extension = REDACTED_AUDIO_EXTENSION if is_redacted else Path(name).suffix
        stem = name.removesuffix(extension)
        query = "SELECT source, written FROM outputs WHERE key = ? AND stem = ?"
        owner = self._database.execute(query, [stem_key(stem), encode_name(stem)]).fetchone()
        # Speech that another source has made is a fair input, as when it is transcribed to check it.
        is_ours = owner and (is_redacted or owner["source"] == self._source_id)
        return bool(is_ours) and extension in parse_written(owner["written"])

    def _was_replaced(self, row: PlannedRow) -> bool:
        query = "SELECT 1 FROM replaced WHERE key = ? AND source = ? AND essence = ?"
        return bool(self._database.scalar(query, row.key, self._source_id, row.request_digest))


def existing_files(out: Path, stem: str, written: WrittenFiles) -> dict[str, bool]:
    """A row's output files that exist on disk, by extension, each with whether the row's last request made it."""
    return {
        extension: file.render_digest is not None
        for extension, file in written.items()
        if os.path.lexists(f"{out}/{stem}{extension}")
    }
