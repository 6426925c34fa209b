"""A batch's state, in SQLite beside its outputs. Nothing that grows with the rows is held in memory.

A name is bytes here, since a file's need not be valid text.
"""

import json
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from speechfleet.contract.errors import FleetError

NAME = ".speechfleet-batch.sqlite"
#: It covers the lasting tables, and how their digests and origins are worked out.
FORMAT = 1

_SCHEMA = f"""
PRAGMA locking_mode = EXCLUSIVE;  -- One run at a time. The log then needs no shared memory, and works on NFS.
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA temp_store = FILE;
PRAGMA secure_delete = ON;        -- A transcript may be replaced by a redacted one.
CREATE TABLE IF NOT EXISTS outputs (
    key BLOB PRIMARY KEY,  -- The stem, as a file system that ignores case sees it
    stem BLOB NOT NULL,    -- The files' path under the folder, less the extension
    origin TEXT UNIQUE,    -- Which input they are for
    source TEXT,           -- Which folder or manifest named them
    essence TEXT,          -- A digest of the request and its file's stamp
    job TEXT,              -- Written down before the job is sent
    written TEXT           -- JSON: by extension, a digest of what shaped the file or null, and its size
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS reports (name TEXT PRIMARY KEY, source TEXT UNIQUE);
CREATE TABLE IF NOT EXISTS requests (  -- The source that last asked for each output, and a digest of its file's stamp
    key BLOB PRIMARY KEY, source TEXT, is_manifest INTEGER, essence TEXT, file TEXT
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS replaced (  -- What each other source had asked for before
    key BLOB, source TEXT, essence TEXT, PRIMARY KEY (key, source)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS segments (  -- For `export`: the input's name, and compressed JSON if no file has that
    key BLOB PRIMARY KEY, essence TEXT, name BLOB, rows BLOB
);
PRAGMA user_version = {FORMAT};
CREATE TEMP TABLE plan (
    place INTEGER PRIMARY KEY,
    row TEXT NOT NULL,
    input TEXT NOT NULL,       -- With `repeat`, its origin
    repeat INTEGER NOT NULL,
    location BLOB,
    output BLOB,               -- The stem that the row asks for
    essence TEXT,
    file TEXT,
    looks TEXT,
    weight INTEGER,
    guessed TEXT,              -- The column that decided its task, for want of audio
    key BLOB UNIQUE,
    state TEXT NOT NULL DEFAULT 'new',  -- Or 'sent' by an earlier run, 'done' by one, 'kept' as corrected, or 'failed'
    code TEXT,
    message TEXT,
    UNIQUE (input, repeat)
);
"""
_PAGE = 500


def pack(name: str) -> bytes:
    return name.encode(errors="surrogatepass")


def unpack(name: bytes) -> str:
    return name.decode(errors="surrogatepass")


def looks_of(planned: sqlite3.Row) -> Mapping[str, str]:
    """For each of a row's files, by extension, a digest of what shapes it beside the job's result."""
    return _read_looks(planned["looks"] or "{}")


@lru_cache(maxsize=1)  # Rows with no metadata share theirs.
def _read_looks(text: str) -> Mapping[str, str]:
    return dict(json.loads(text))


class BatchDatabase:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection, self.run = connection, connection.execute

    def one(self, query: str, *args: Any) -> Any:
        """The first column of the first row, if there is one."""
        return next(self.run(query, args), [None])[0]

    def each(self, condition: str) -> Iterator[sqlite3.Row]:
        """The plan's rows in order, with their outputs' state. They may be changed meanwhile."""
        query = f"""
            SELECT plan.*, stem, job, written, outputs.essence AS last_essence FROM plan LEFT JOIN outputs USING (key)
            WHERE place > ? AND {condition} ORDER BY place LIMIT {_PAGE}"""
        place = 0
        while page := self.run(query, [place]).fetchall():
            yield from page
            place = page[-1]["place"]

    def fail(self, place: int, error: FleetError) -> None:
        self.run(
            "UPDATE plan SET state = 'failed', code = ?, message = ? WHERE place = ?", [*error.args, place]
        )

    @contextmanager
    def together(self) -> Iterator[None]:
        """An error rolls it back, as the connection closes."""
        self.run("BEGIN")
        yield
        self.run("COMMIT")

    @contextmanager
    def one_commit(self) -> Iterator[None]:
        """For changes that each stand alone. Those made before an error are kept."""
        self.run("BEGIN")
        try:
            yield
        finally:
            if self._connection.in_transaction:  # A full disk has rolled it back.
                self.run("COMMIT")


@contextmanager
def open_database(out: Path) -> Iterator[BatchDatabase]:
    path = out / NAME
    try:
        with closing(sqlite3.connect(path, timeout=1, isolation_level=None)) as connection:
            connection.execute("PRAGMA locking_mode = EXCLUSIVE")
            if connection.execute("PRAGMA user_version").fetchone()[0] > FORMAT:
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
        cure = (
            " Delete it, and the batch starts over."
            if name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB"))
            else ""
        )
        raise FleetError("output_failed", f"Can't use the batch's state in {path}: {error}.{cure}") from error
