"""Bringing a row's files up to date, from its job's result or from its corrected transcript."""

from collections.abc import Iterable

from speechfleet.client.batch.database import PlannedRow, decode_name
from speechfleet.client.batch.in_flight import BatchContext
from speechfleet.client.batch.planning import edited_extensions, missing_extensions
from speechfleet.client.batch.saved import SavedResult, save_copy
from speechfleet.client.batch.written import WrittenFile
from speechfleet.client.formats.rendering import extension
from speechfleet.contract.errors import FleetError
from speechfleet.contract.requests import Request

#: The render digest of a file from a job whose step failed. It matches no other, so the next run retries the row.
_INCOMPLETE = "incomplete"


def render_corrected_rows(context: BatchContext) -> None:
    """Write the missing files of the rows that have a corrected transcript, which needs no job."""
    database, progress = context.database, context.progress
    for row in database.planned_rows("state = 'render'"):
        saved = context.corrections.read(row.key)
        try:
            with database.single_commit():
                write_outputs(context, row, context.builder.request_of(row.source_row).request, saved)
        except FleetError as error:
            database.mark_failed(row.position, error)
            progress.failed(row, error)
        else:
            progress.succeeded(row, saved.result)
        if progress.is_due:
            progress.notify()


def write_outputs(
    context: BatchContext,
    row: PlannedRow,
    request: Request,
    saved: SavedResult,
    audio: Iterable[bytes] | None = None,
    *,
    is_complete: bool = True,
) -> None:
    """A result that isn't complete has what had finished when one of the job's steps failed."""
    database, writer = context.database, context.writer
    # The row's metadata may have changed since the job was sent.
    saved = saved.with_metadata(request.metadata)
    extensions = _claim_files(context, row)
    written = {}
    for format in writer.formats_for(request):
        suffix = extension(format)
        if suffix in extensions:
            digest = row.render_digests[suffix] if is_complete else _INCOMPLETE
            written[suffix] = WrittenFile(digest, *writer.write(row.stem, saved, audio, format))
    name = context.builder.display_name(decode_name(row.location) if row.location else row.stem)
    needs_copy = ".json" not in row.render_digests or context.corrections.find(row.key)
    save_copy(database, row, name, saved if needs_copy else None)
    database.record_written(row.key, written)


def _claim_files(context: BatchContext, row: PlannedRow) -> list[str]:
    """The extensions of the files to write: those that are out of date, except any that a person has edited."""
    database, out = context.database, context.writer.out
    extensions = missing_extensions(row, out)
    for edited in edited_extensions(row, extensions, out):
        extensions.remove(edited)
    if replaced := [
        each for each, file in row.written.items() if each in extensions and file != WrittenFile()
    ]:
        # The old content is forgotten first, or after a crash the new content would look like an edit.
        database.record_written(row.key, dict.fromkeys(replaced, WrittenFile()))
        database.commit_so_far()
    return extensions
