"""`export`: a batch's results, or a folder's, as one table."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

from speechfleet.client.batch.database import DATABASE_NAME, open_database
from speechfleet.client.batch.export_tables import TABLES
from speechfleet.client.batch.saved import (
    SavedResult,
    UnusableResultError,
    batch_outputs,
    json_files_by_folder,
)
from speechfleet.client.batch.table_files import writer_for
from speechfleet.client.saving import atomic_write
from speechfleet.contract.errors import FleetError
from speechfleet.contract.results import Result

logger = logging.getLogger(__name__)


def export(folder: Path, out: Path, by: str = "segment") -> tuple[int, int]:
    """Write the table one recording at a time. Returns the number of its rows, and of recordings left out."""
    write = writer_for(out)
    has_database = os.path.lexists(folder / DATABASE_NAME)
    if not (has_database or any(names for _, names in json_files_by_folder(folder))):
        raise FleetError(
            "invalid_request", f"{folder} is not the folder of a batch's outputs, and has no JSON files."
        )
    reader = _Reader(folder)
    with atomic_write(out) as file:
        count = write(file, TABLES[by](reader.from_database() if has_database else reader.from_files()))
    return count, reader.left_out


class _Reader:
    """Yields each recording's name and result. One that can't be used is logged and counted instead."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.left_out = 0

    def from_database(self) -> Iterator[tuple[str, SavedResult]]:
        with open_database(self._folder) as database:
            for output in batch_outputs(database, self._folder):
                try:
                    if output.is_orphan:
                        raise UnusableResultError("its input was gone or unusable in the batch's last run")
                    yield output.name, output.read() or SavedResult(Result(), {})
                except UnusableResultError as error:
                    self._leave_out(output.name, error)

    def from_files(self) -> Iterator[tuple[str, SavedResult]]:
        for parent, file_names in json_files_by_folder(self._folder):
            for path in map(parent.joinpath, file_names):
                name = str(path.relative_to(self._folder).with_suffix(""))
                try:
                    saved = SavedResult.read(path)
                except UnusableResultError as error:
                    self._leave_out(name, error)
                    continue
                if saved.fields:
                    yield name, saved

    def _leave_out(self, name: str, error: UnusableResultError) -> None:
        logger.error("%s is left out: %s.", name, error)
        self.left_out += 1
