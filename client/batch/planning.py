"""Reading a batch's whole source into the plan before any job is sent, and finding which rows are left to do."""

import json
import logging
import os
import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from pathlib import Path

from speechfleet.client.batch.corrections import Corrections, redaction_error
from speechfleet.client.batch.database import BatchDatabase, PlannedRow, encode_name
from speechfleet.client.batch.file_versions import FileVersions
from speechfleet.client.batch.naming import check_output_cell
from speechfleet.client.batch.reruns import Reruns
from speechfleet.client.batch.row_requests import RequestBuilder, RowRequest
from speechfleet.client.batch.rows import FILE_COLUMNS, KNOWN_COLUMNS, SourceRow
from speechfleet.client.batch.writing import BatchWriter
from speechfleet.client.batch.written import WrittenFile, digest, render_digest, size_on_disk, warn_of_edit
from speechfleet.contract.errors import FleetError
from speechfleet.contract.names import fold, nearest
from speechfleet.contract.requests import Request, TranscribeRequest

logger = logging.getLogger(__name__)

_MAX_SPELLCHECKED_COLUMNS = 200
#: The columns by which a row with no input file is recognised from run to run. Edits to other columns don't count.
_IDENTIFYING_COLUMNS = KNOWN_COLUMNS - {"metadata", "output", "priority"}
_TEXT_COLUMNS = ("text", "text_file", "prompt")


class Planner:
    def __init__(
        self,
        database: BatchDatabase,
        builder: RequestBuilder,
        writer: BatchWriter,
        source_id: str,
        check_request: Callable[[Request], object],
    ) -> None:
        """`check_request` raises for a request that the fleet would refuse."""
        self._database = database
        self._builder = builder
        self._writer = writer
        self._source_id = source_id
        self._check_request = check_request
        self._versions = FileVersions(database)
        self._request_types: set[type[Request]] = set()
        self._spellchecked_columns: set[str] = set()
        #: The text columns that some row fills beside its audio. A row with only such a column lacks its audio.
        self._columns_beside_audio: set[str] = set()

    def read(self, rows: Iterable[SourceRow], on_row: Callable[[int], None]) -> None:
        for position, row in enumerate(rows, start=1):
            self._add(position, row)
            on_row(position)
        if self._columns_beside_audio:
            self._fail_rows_with_blank_audio()
        if self._request_types:
            self._warn_of_unused_options()

    def mark_earlier_work(self, reruns: Reruns, corrections: Corrections, *, redo: bool) -> None:
        """Mark the rows that an earlier run has finished or sent, so that they get no new job."""
        database = self._database
        if redo:
            # Clearing the saved request digests makes every row out of date. That is stored, so an interrupted `--redo`
            # continues in the next run even without the option.
            database.execute("UPDATE outputs SET essence = NULL WHERE key IN (SELECT key FROM plan)")
            self._release_files()
            corrections.discard_planned()
        for row in database.planned_rows("state = 'new'"):
            if reruns.keeps_outputs(row):
                database.set_state(row.position, "kept")
            elif not row.is_unchanged and corrections.blocks_new_request(row):
                self._keep_corrected(row)
            else:
                self._mark_missing_files(row, corrections)

    def save_metadata(self) -> None:
        """A change of metadata rewrites no file of a row that has no JSON, so the state takes it from the plan."""
        planned = "FROM plan WHERE state NOT IN ('kept', 'failed')"
        self._database.execute(f"DELETE FROM metadata WHERE key IN (SELECT key {planned})")
        self._database.execute(
            f"INSERT INTO metadata SELECT key, metadata {planned} AND metadata IS NOT NULL"
        )

    def _mark_missing_files(self, row: PlannedRow, corrections: Corrections) -> None:
        missing = missing_extensions(row, self._writer.out)
        missing += [
            each for each in corrections.adopt_json(row, is_needed=bool(missing)) if each not in missing
        ]
        for extension in edited_extensions(row, missing, self._writer.out):
            warn_of_edit(row.stem + extension)
            missing.remove(extension)
        if not missing and row.is_unchanged:
            self._database.set_state(row.position, "done")
        elif self._reserve_files(row, missing) and row.last_job_id and row.is_unchanged:
            needs_no_job = corrections.is_current(row) and corrections.can_render(
                row, self._request(row), missing
            )
            self._database.set_state(row.position, "render" if needs_no_job else "sent")

    def _keep_corrected(self, row: PlannedRow) -> None:
        if error := redaction_error(self._request(row)):
            self._database.mark_failed(row.position, error)
        else:
            self._database.set_state(row.position, "corrected")

    def _request(self, row: PlannedRow) -> Request:
        return self._builder.request_of(row.source_row).request

    def _release_files(self) -> None:
        """Forget the content of the files that this run writes, so that they are replaced even if they were edited."""
        for row in self._database.planned_rows("state = 'new' AND written IS NOT NULL"):
            extensions = row.written.keys() & row.render_digests.keys()
            self._database.record_written(row.key, dict.fromkeys(extensions, WrittenFile()))

    def _reserve_files(self, row: PlannedRow, extensions: list[str]) -> bool:
        """Record output files as the row's own and not yet written.

        If one of them exists and no batch wrote it, the row fails instead, and False is returned.
        """
        written = row.written
        for extension in extensions:
            name = row.stem + extension
            if extension not in written and os.path.lexists(f"{self._writer.out}/{name}"):
                message = f"{name} is there already, and no batch wrote it. Move it, or give the row another output."
                self._database.mark_failed(row.position, FleetError("output_failed", message))
                return False
        outdated = extensions if row.is_unchanged else [*extensions, *written]
        files = {each: written.get(each, WrittenFile())._replace(render_digest=None) for each in outdated}
        self._database.record_written(row.key, files)
        return True

    def _add(self, position: int, row: SourceRow) -> None:
        cells = row.cells
        file_column = next((name for name in FILE_COLUMNS if name in cells), None)
        location = self._builder.locate(cells[file_column]) if file_column else None
        asked_stem = request_digest = input_digest = render_json = weight = metadata_json = error = None
        self._spellcheck_columns(row)
        try:
            asked_stem = check_output_cell(cells["output"]) if "output" in cells else None
            request_type = self._builder.request_type(row)
        except FleetError as raised:
            error = raised
        else:
            # An invalid batch option must stop the whole batch and not fail one row, so its error is not caught.
            self._check_options(request_type)
            try:
                prepared = self._builder.build(row, request_type)
                request_digest, input_digest, render_json, weight = self._describe(row, prepared)
                if prepared.request.metadata and "json" not in self._writer.formats_for(prepared.request):
                    metadata_json = json.dumps(prepared.request.metadata)
            except FleetError as raised:
                error = raised
        text_columns = [name for name in _TEXT_COLUMNS if name in cells]
        if "audio" in cells:
            self._columns_beside_audio.update([*text_columns, "prompt"])
        is_inferred = text_columns and not error and self._builder.infers_task_from_text(row)
        input_id, repeat = self._identify(row, location)
        self._database.execute(
            "INSERT INTO plan "
            "(place, row, input, repeat, location, output, essence, file, looks, weight, guessed, metadata) "
            "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            [
                position,
                json.dumps([row.number, cells, row.extra]),
                input_id,
                repeat,
                encode_name(location) if location else None,
                encode_name(asked_stem) if asked_stem else None,
                request_digest,
                input_digest,
                render_json,
                weight,
                text_columns[0] if is_inferred else None,
                metadata_json,
            ],
        )
        if error:
            self._database.mark_failed(position, error)

    def _identify(self, row: SourceRow, location: str | None) -> tuple[str, int]:
        """The row's `input_id` and `repeat`, which identify it from run to run.

        A row of a failure report takes the original row's values, so that it writes the same outputs.
        """
        database = self._database
        if location:
            input_id = location_id(location, self._writer.out)
        else:
            cells = {name: cell for name, cell in row.cells.items() if name in _IDENTIFYING_COLUMNS}
            input_id = digest([self._source_id, cells])
        reported = re.fullmatch(r"id-(\w+)-(\d{1,9})", row.error_id)
        if reported and (reported[1] == input_id or not location):
            original = reported[1], int(reported[2])
            if not database.scalar("SELECT 1 FROM plan WHERE input = ? AND repeat = ?", *original):
                return original
        earlier = database.scalar("SELECT max(repeat) FROM plan WHERE input = ?", input_id) or 0
        return input_id, earlier + 1

    def _describe(self, row: SourceRow, prepared: RowRequest) -> tuple[str, str, str, int]:
        """The row's `request_digest`, `input_digest`, `render_json` and `weight`, as `PlannedRow` defines them."""
        request = prepared.request
        # Defaults are left out, so that a field which a later release adds changes no digest.
        fields = request.model_dump(exclude_defaults=True, exclude={"audio", "metadata", "unit"})
        unit = fold(request.unit or request.default_unit or "")
        if prepared.audio:
            version = row.version or self._versions.of(prepared.audio)
            file = [location_id(prepared.audio, self._writer.out), version.size, version.tag]
            weight = version.size
        else:
            file = None
            weight = len(fields.get("text") or prepared.text or "")
        render_digests = {
            extension: render_digest(options)
            for extension, options in self._writer.render_options(request).items()
        }
        request_digest = digest([request.task, unit, fields, file])
        return request_digest, digest(file or prepared.text), json.dumps(render_digests), max(1, weight)

    def _check_options(self, request_type: type[Request]) -> None:
        if request_type not in self._request_types:
            self._check_request(self._builder.build_from_options(request_type))
            self._request_types.add(request_type)

    def _spellcheck_columns(self, row: SourceRow) -> None:
        if len(self._spellchecked_columns) >= _MAX_SPELLCHECKED_COLUMNS:
            return
        for name in row.cells.keys() - self._spellchecked_columns:
            self._spellchecked_columns.add(name)
            if name not in KNOWN_COLUMNS and (meant := nearest(name, KNOWN_COLUMNS, 0.8)):
                logger.warning("The column %r is kept as metadata. Did you mean %r?", name, meant)

    def _fail_rows_with_blank_audio(self) -> None:
        """In a manifest of recordings, a row with text but no audio is a mistake, and not a text to speak."""
        database = self._database
        for planned in database.planned_rows("guessed IS NOT NULL"):
            if planned.task_column in self._columns_beside_audio:
                # The row gets the transcription unit's name. Otherwise, running the failure report as a manifest would
                # take the row for a text to speak.
                row = planned.source_row
                cells = row.cells | {"unit": TranscribeRequest.default_unit}
                source_json = json.dumps([row.number, cells, row.extra])
                database.execute("UPDATE plan SET row = ? WHERE place = ?", [source_json, planned.position])
                database.mark_failed(planned.position, FleetError("invalid_request", "The row has no audio."))

    def _warn_of_unused_options(self) -> None:
        request_types = self._request_types
        unused = self._builder.unused_options(request_types) + self._writer.unused_formats(request_types)
        if unused:
            tasks = " or ".join(sorted(each.task.partition(".")[2] for each in request_types))
            logger.warning("The batch's task is %s, so these have no effect: %s.", tasks, ", ".join(unused))


def missing_extensions(row: PlannedRow, out: Path) -> list[str]:
    """The extensions of the row's files that are missing or out of date."""
    if not (row.written_json and row.is_unchanged):
        return list(row.render_digests)
    written = row.written

    def is_current(extension: str, wanted: str) -> bool:
        file = written.get(extension, WrittenFile())
        if file.render_digest != wanted:
            return False
        size = size_on_disk(f"{out}/{row.stem}{extension}")
        # A power cut can leave a newly written file empty, so a file that has become empty is written again.
        return size > 0 or size == file.size

    return [
        extension for extension, wanted in row.render_digests.items() if not is_current(extension, wanted)
    ]


def edited_extensions(row: PlannedRow, extensions: Iterable[str], out: Path) -> list[str]:
    """Those of the extensions whose files a person has changed since the batch wrote them."""
    written = row.written
    return [
        each for each in extensions if each in written and written[each].is_edited(f"{out}/{row.stem}{each}")
    ]


@lru_cache(maxsize=1)  # Planning a row needs its file's id twice.
def location_id(location: str, out: Path) -> str:
    """An id for a path or URL, which survives moving inputs and outputs together, and hides a URL's secrets."""
    return digest(location if "://" in location else os.path.relpath(location, out))
