"""A batch's state, in SQLite beside its outputs. Nothing that grows with the number of rows is held in memory.

Table and column names are a stored format. `PlannedRow` gives the columns the names that the code uses.
"""

import json
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from speechfleet.client.batch.rows import SourceRow
from speechfleet.client.batch.written import WrittenFiles, parse_written
from speechfleet.contract.errors import FleetError

DATABASE_NAME = ".speechfleet-batch.sqlite"
#: The version of the persistent tables, which also covers how the digests and row ids in them are computed.
FORMAT_VERSION = 3

_SCHEMA = f"""
PRAGMA locking_mode = EXCLUSIVE;  -- Allows one run at a time. The WAL then needs no shared memory, and works on NFS.
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA temp_store = FILE;
PRAGMA secure_delete = ON;        -- A transcript that a redacted one replaces must not linger in free pages.
CREATE TABLE IF NOT EXISTS outputs (
    key BLOB PRIMARY KEY,  -- The stem, case-folded because some file systems ignore case
    stem BLOB NOT NULL,    -- The output files' path under the output folder, without the extension
    origin TEXT UNIQUE,    -- The id of the input row that owns the stem
    source TEXT,           -- The id of the folder or manifest that first used the stem
    essence TEXT,          -- The request digest of the last job that was sent
    job TEXT,              -- The last job's id, saved before the job is sent
    written TEXT           -- JSON: a `WrittenFile` for each extension
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS reports (name TEXT PRIMARY KEY, source TEXT UNIQUE);
CREATE TABLE IF NOT EXISTS requests (  -- The source that last asked for each output, with its request and input digests
    key BLOB PRIMARY KEY, source TEXT, is_manifest INTEGER, essence TEXT, file TEXT
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS replaced (  -- The request digest that a source had before another source reran the output
    key BLOB, source TEXT, essence TEXT, PRIMARY KEY (key, source)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS segments (  -- The input's name, and its result if that is corrected or has no JSON file
    key BLOB PRIMARY KEY, essence TEXT, name BLOB, rows BLOB
);
CREATE TABLE IF NOT EXISTS corrections (  -- The results in `segments` that are corrected; see `Correction`
    key BLOB PRIMARY KEY, file TEXT, original TEXT
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS metadata (key BLOB PRIMARY KEY, json TEXT);  -- For `export`: of rows with no JSON file
CREATE TABLE IF NOT EXISTS orphans (key BLOB PRIMARY KEY);  -- For `export`: outputs whose input was gone or unusable
PRAGMA user_version = {FORMAT_VERSION};
CREATE TEMP TABLE plan (  -- `PlannedRow` describes the columns, in this order
    place INTEGER PRIMARY KEY,
    row TEXT NOT NULL,
    input TEXT NOT NULL,
    repeat INTEGER NOT NULL,
    location BLOB,
    output BLOB,
    essence TEXT,
    file TEXT,
    looks TEXT,
    weight INTEGER,
    guessed TEXT,
    metadata TEXT,
    key BLOB UNIQUE,
    state TEXT NOT NULL DEFAULT 'new',
    code TEXT,
    message TEXT,
    UNIQUE (input, repeat)
);
"""
_PAGE_ROWS = 500


class PlannedRow(NamedTuple):
    """A row of `plan`, joined with its row of `outputs`. A row that failed in planning has no digests or weight."""

    #: The row's index in the plan, from 1.
    position: int
    #: The `SourceRow`'s number, cells and extra text, as JSON.
    source_json: str
    #: A digest that identifies the row's input from run to run.
    input_id: str
    #: The row's index among the rows with the same `input_id`, from 1.
    repeat: int
    #: The input file's path or URL, if the row has a file.
    location: bytes | None
    #: The output path, without an extension, that the row's `output` cell asks for, if it has one.
    asked_stem: bytes | None
    #: A digest of the request and of its input file's version. When it changes, the row needs a new job.
    request_digest: str
    #: A digest of the input alone, which tells a changed recording from changed options.
    input_digest: str
    #: The row's `render_digests`, as JSON.
    render_json: str | None
    #: The row's work, in bytes of audio or characters of text.
    weight: int
    #: The text column that decided the row's task, where the row has neither audio nor a unit.
    task_column: str | None
    #: The request's metadata, if the row has no JSON file to hold it.
    metadata_json: str | None
    #: The primary key of the row's entry in `outputs`.
    key: bytes
    #: 'new' needs a job, and 'failed' has an error. 'sent' and 'done' mean that an earlier run sent or finished the
    #: row's job. 'kept' means that another manifest reran the row, and those outputs stay. A row with a
    #: corrected transcript is 'render' if it only lacks files, and 'corrected' if its request has changed.
    state: str
    error_code: str | None
    error_message: str | None
    encoded_stem: bytes | None
    last_job_id: str | None
    written_json: str | None
    last_request_digest: str | None

    @property
    def source_row(self) -> SourceRow:
        return SourceRow(*json.loads(self.source_json))

    @property
    def stem(self) -> str:
        return decode_name(self.encoded_stem or b"")

    @property
    def is_unchanged(self) -> bool:
        """Whether the last job for the row's outputs had the same request and the same input file."""
        return self.last_request_digest == self.request_digest

    @property
    def render_digests(self) -> Mapping[str, str]:
        """For each output's extension, a digest of the options that it is rendered with, such as subtitle limits."""
        return _parse_render_digests(self.render_json or "{}")

    @property
    def written(self) -> WrittenFiles:
        return parse_written(self.written_json)


def encode_name(name: str) -> bytes:
    """File names are stored as bytes, since a name need not be valid Unicode."""
    return name.encode(errors="surrogatepass")


def decode_name(name: bytes) -> str:
    return name.decode(errors="surrogatepass")


@lru_cache(maxsize=1)  # Consecutive rows have the same digests unless their metadata differs.
def _parse_render_digests(text: str) -> Mapping[str, str]:
    return dict(json.loads(text))


class BatchDatabase:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self.execute = connection.execute

    def scalar(self, query: str, *args: Any) -> Any:
        """The first column of the query's first row, or None if there is no row."""
        return next(self.execute(query, args), [None])[0]

    def planned_rows(self, condition: str) -> Iterator[PlannedRow]:
        """The plan's rows that meet an SQL condition, in order. Paging lets the caller update them meanwhile."""
        query = f"""
            SELECT plan.*, stem, job, written, outputs.essence FROM plan LEFT JOIN outputs USING (key)
            WHERE place > ? AND {condition} ORDER BY place LIMIT {_PAGE_ROWS}"""
        after = 0
        while page := self.execute(query, [after]).fetchall():
            yield from map(PlannedRow._make, page)
            after = page[-1]["place"]

    def set_state(self, position: int, state: str) -> None:
        self.execute("UPDATE plan SET state = ? WHERE place = ?", [state, position])

    def mark_failed(self, position: int, error: FleetError) -> None:
        self.execute(
            "UPDATE plan SET state = 'failed', code = ?, message = ? WHERE place = ?", [*error.args, position]
        )

    def record_written(self, key: bytes, files: WrittenFiles) -> None:
        query = "UPDATE outputs SET written = json_patch(coalesce(written, '{}'), ?) WHERE key = ?"
        self.execute(query, [json.dumps(files), key])

    def commit_so_far(self) -> None:
        """Within `single_commit`, commit the changes that have been made until now."""
        self.execute("COMMIT")
        self.execute("BEGIN")

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Commit all of the block's changes or none. After an error, closing the connection rolls them back."""
        self.execute("BEGIN")
        yield
        self.execute("COMMIT")

    @contextmanager
    def single_commit(self) -> Iterator[None]:
        """Group independent changes into one commit, for speed. Changes made before an error are still committed."""
        self.execute("BEGIN")
        try:
            yield
        finally:
            if self._connection.in_transaction:  # On a full disk, SQLite has already rolled back.
                self.execute("COMMIT")


@contextmanager
def open_database(out: Path) -> Iterator[BatchDatabase]:
    path = out / DATABASE_NAME
    try:
        with closing(sqlite3.connect(path, timeout=1, isolation_level=None)) as connection:
            connection.execute("PRAGMA locking_mode = EXCLUSIVE")
            if connection.execute("PRAGMA user_version").fetchone()[0] > FORMAT_VERSION:
                raise FleetError(
                    "invalid_request", f"{path} is from a newer release. Upgrade, or use another folder."
                )
            connection.executescript(_SCHEMA)
            connection.row_factory = sqlite3.Row
            yield BatchDatabase(connection)
    except sqlite3.DatabaseError as error:
        name = getattr(error, "sqlite_errorname", "")
        if name.startswith("SQLITE_BUSY"):
            raise FleetError(
                "invalid_request", f"Another batch is writing to {out}. Wait for it to end."
            ) from None
        message = f"Can't use the batch's state in {path}: {error}."
        if name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
            message += " Delete it, and the batch starts over."
        raise FleetError("output_failed", message) from error
