"""Giving each row the stem of its output files. No two rows share a stem, and a row keeps its own between runs."""

import itertools
import json
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from speechfleet.client.batch.database import BatchDatabase, PlannedRow, decode_name, encode_name
from speechfleet.contract.errors import FleetError
from speechfleet.contract.urls import without_secrets
from speechfleet.store.files.transfer import is_http

#: File systems allow 255 bytes in a name. This limit leaves room for a number and an extension to be appended.
_MAX_NAME_BYTES = 230
_UNNAMED = "key IS NULL AND output IS NULL"
#: Gives each row the output name that it had in an earlier run. The SQL must build the same string as `_origin`.
_RESTORE_STEMS = """
    UPDATE OR IGNORE plan SET key = (SELECT key FROM outputs WHERE origin = plan.input || ' ' || plan.repeat)
    WHERE output IS NULL"""
#: Selects a row's preferred output name (its input's relative path), and whether that name would clash with another
#: row's once its extension is dropped.
_WANTED_NAME = """
    SELECT name, EXISTS (SELECT 1 FROM wanted WHERE short = own.short AND whole < own.whole)
        OR EXISTS (SELECT 1 FROM wanted WHERE short = own.short AND whole > own.whole)
        OR EXISTS (SELECT 1 FROM wanted WHERE whole = own.short AND whole != own.whole)
    FROM wanted AS own WHERE place = ?"""


def check_output_cell(cell: str) -> str:
    """The stem that a row's `output` cell asks for, which must stay inside the output folder."""
    components = [each for each in cell.replace("\\", "/").split("/") if each not in ("", ".")]
    if not components or ".." in components or cell.startswith("/") or re.search(r"[\x00-\x1f]", cell):
        raise FleetError(
            "invalid_request", "output must be a path inside the batch's folder, without its extension."
        )
    return "/".join(components)


class OutputNamer:
    """Names each row's outputs after its input's path relative to `base`.

    Inputs outside `base` are named relative to the deepest folder that they all share.
    """

    def __init__(self, database: BatchDatabase, out: Path, base: str, source_id: str) -> None:
        self._database = database
        self._out = out
        self._base = base.rstrip("/") + "/"
        self._source_id = source_id

    def name_all(self) -> None:
        """Name every row's outputs: first from `output` cells, then as in earlier runs, and then with new names."""
        for row in self._database.planned_rows("output IS NOT NULL"):
            assert row.asked_stem
            self._assign_asked(row, decode_name(row.asked_stem))
        self._database.execute(_RESTORE_STEMS)
        self._index_wanted_names()
        for row in self._database.planned_rows(_UNNAMED):
            self._assign(row, next(stem for stem in self._candidates(row) if self._is_free(row, stem)))

    def _index_wanted_names(self) -> None:
        """List each new row's preferred output name, which is its input's relative path, in the table `wanted`.

        The name is indexed both with its extension (`whole`) and without (`short`), to find the names that clash.
        """
        database = self._database
        database.execute(
            "CREATE TEMP TABLE wanted (place INTEGER PRIMARY KEY, name BLOB, whole BLOB, short BLOB)"
        )
        common_depth = self._common_folder_depth()
        for row in database.planned_rows(f"{_UNNAMED} AND location IS NOT NULL"):
            assert row.location
            name = self._mirror(decode_name(row.location), common_depth)
            database.execute(
                "INSERT INTO wanted VALUES (?, ?, ?, ?)",
                [row.position, encode_name(name), stem_key(name), stem_key(_without_extension(name))],
            )
        for column in ("whole", "short"):
            database.execute(f"CREATE INDEX temp.wanted_{column} ON wanted ({column}, whole)")

    def _assign_asked(self, row: PlannedRow, stem: str) -> None:
        database = self._database
        key = stem_key(stem)
        owner = database.execute("SELECT origin, source FROM outputs WHERE key = ?", [key]).fetchone()
        if rival_json := database.scalar("SELECT row FROM plan WHERE key = ?", key):
            reason = f"Row {json.loads(rival_json)[0]} has the same output."
        elif owner and owner["source"] != self._source_id and owner["origin"] != _origin(row):
            reason = "A row of another manifest or folder has that output."
        else:
            self._assign(row, stem)
            return
        database.mark_failed(row.position, FleetError("invalid_request", reason))

    def _assign(self, row: PlannedRow, stem: str) -> None:
        database = self._database
        key = stem_key(stem)
        origin = _origin(row)
        database.execute("UPDATE outputs SET origin = NULL WHERE origin = ?", [origin])
        database.execute(
            "INSERT INTO outputs (key, stem, origin, source) VALUES (?, ?, ?, ?) "
            "ON CONFLICT DO UPDATE SET origin = excluded.origin",
            [key, encode_name(stem), origin, self._source_id],
        )
        database.execute("UPDATE plan SET key = ? WHERE place = ?", [key, row.position])

    def _candidates(self, row: PlannedRow) -> Iterator[str]:
        """The output names that a row could take, best first. For `a.wav`: `a`, `a.wav`, then `a.wav.<number>`."""
        if row.location is None:
            name = f"{row.position:05}"
        else:
            encoded_name, has_rivals = self._database.execute(_WANTED_NAME, [row.position]).fetchone()
            name = decode_name(encoded_name)
            if not has_rivals:
                yield _without_extension(name)
        yield name
        for number in itertools.count(max(2, row.position)):
            yield f"{name}.{number}"

    def _is_free(self, row: PlannedRow, stem: str) -> bool:
        database = self._database
        key = stem_key(stem)
        # `outputs` has every stem that this run or an earlier one has assigned.
        if owner := database.execute("SELECT source FROM outputs WHERE key = ?", [key]).fetchone():
            # A row with no input file is identified by its text, so editing the text makes it look like a new row. It
            # may therefore take over an output name of its own manifest that no row of this run has.
            is_edited = row.location is None and owner["source"] == self._source_id
            return is_edited and not database.scalar("SELECT 1 FROM plan WHERE key = ?", key)
        return not any(self._is_path_taken(stem + extension) for extension in row.render_digests)

    def _is_path_taken(self, name: str) -> bool:
        """Whether an output's name exists on disk, or another row needs it as a folder."""
        if os.path.lexists(f"{self._out}/{name}"):
            return True
        key = stem_key(name)
        # "0" follows "/" in ASCII, so the range holds exactly the names under the folder.
        query = "SELECT 1 FROM wanted WHERE whole > ? AND whole < ?"
        return bool(self._database.scalar(query, key + b"/", key + b"0"))

    def _common_folder_depth(self) -> int:
        """The number of leading path components that all inputs outside `base` share."""
        if not self._database.scalar(f"SELECT 1 FROM plan WHERE {_UNNAMED} AND location IS NOT NULL"):
            return 0
        common: list[str] | None = None
        for (encoded,) in self._database.execute("SELECT location FROM plan WHERE location IS NOT NULL"):
            location = decode_name(encoded)
            if not location.startswith(self._base):
                folders = _components(location)[:-1]
                common = folders if common is None else list(os.path.commonprefix([common, folders]))  # noqa: RUF071
        return len(common or ())

    def _mirror(self, location: str, common_depth: int) -> str:
        if location.startswith(self._base):
            components = _components(location.removeprefix(self._base))
        else:
            components = _components(location)[common_depth:]
        return "/".join(map(_safe_component, components)) or "audio"


def _origin(row: PlannedRow) -> str:
    return f"{row.input_id} {row.repeat}"


def _components(location: str) -> list[str]:
    path = unquote(without_secrets(location)) if is_http(location) else location
    return [each for each in re.sub(r"^\w[\w+.-]*://", "", path).split("/") if each]


def _safe_component(name: str) -> str:
    name = re.sub(r"[\x00-\x1f]|^\.+$", "_", name)
    while len(encode_name(name)) > _MAX_NAME_BYTES:
        name = name[: min(_MAX_NAME_BYTES, len(name) - 1)]
    return name


def _without_extension(name: str) -> str:
    return os.path.splitext(name)[0]  # noqa: PTH122  (`Path.stem` would drop the folders)


def stem_key(stem: str) -> bytes:
    """An output name in the form for comparing, since some file systems ignore case and Unicode normalisation."""
    return encode_name(unicodedata.normalize("NFC", stem).casefold())
