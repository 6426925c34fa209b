"""A batch from start to end: read the source, name the outputs, run the rows that are left, and report failures."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from speechfleet.client.batch.corrections import Corrections
from speechfleet.client.batch.database import BatchDatabase, open_database
from speechfleet.client.batch.folders import read_folder, resolve_source
from speechfleet.client.batch.in_flight import BatchContext
from speechfleet.client.batch.limiter import InFlightLimiter
from speechfleet.client.batch.loop import run_jobs
from speechfleet.client.batch.manifests import read_manifest
from speechfleet.client.batch.naming import OutputNamer
from speechfleet.client.batch.outputs import render_corrected_rows
from speechfleet.client.batch.planning import Planner, location_id
from speechfleet.client.batch.progress import BatchProgress
from speechfleet.client.batch.report import is_report, write_report
from speechfleet.client.batch.reruns import Reruns
from speechfleet.client.batch.row_requests import RequestBuilder
from speechfleet.client.batch.rows import SourceRow
from speechfleet.client.batch.writing import BatchWriter
from speechfleet.client.saving import make_output_folder
from speechfleet.client.transports.base import Transport
from speechfleet.contract.errors import FleetError
from speechfleet.contract.limits import MAX_IN_FLIGHT
from speechfleet.contract.requests import Priority
from speechfleet.contract.status import BatchStatus
from speechfleet.contract.urls import without_secrets

#: How the error for a folder with no inputs describes the files that each column takes.
_WANTED_FILES = {
    "audio": "audio files",
    "text_file": "text files",
    "payload": "text or JSON files, which a function unit takes",
}


@dataclass(frozen=True)
class BatchRun:
    source: str
    writer: BatchWriter
    #: Request fields that apply to every row.
    options: Mapping[str, Any]
    priority: Priority
    in_flight: int | None
    redo: bool
    #: The manifest's rows, if the caller has read and changed them.
    rows: Iterable[SourceRow] | None = None
    #: Called once every row has ended, while the plan still exists.
    on_end: Callable[[BatchDatabase], None] | None = None

    def run(self, transport: Transport, on_progress: Callable[[BatchStatus], object] | None) -> BatchStatus:
        _check_in_flight(self.in_flight)
        out = self.writer.out
        progress = BatchProgress(on_progress)
        source, is_folder = resolve_source(self.source)
        source_id = location_id(source, out)
        base = source if is_folder else (source.rpartition("/")[0] or "/")
        fleet_config = transport.fleet_config()
        input_roots = transport.input_roots()
        options = {"format": self.writer.speech_format, **self.options}
        has_captions = "srt" in self.writer.formats or "vtt" in self.writer.formats
        builder = RequestBuilder(base, fleet_config, options, self.priority, has_captions=has_captions)
        if is_folder and source == str(out) and builder.folder_column != "audio":
            raise FleetError(
                "invalid_request",
                "The outputs would be read as inputs by the next run. Give them a folder of their own.",
            )
        make_output_folder(out)
        with open_database(out) as database:
            planner = Planner(database, builder, self.writer, source_id, transport.check)
            reruns = Reruns(database, out, source_id, is_manifest=not is_folder)
            corrections = Corrections(database, out)
            with database.transaction():
                if is_folder:
                    rows = read_folder(source, builder.folder_column, out, reruns.is_own_output)
                else:
                    rows = read_manifest(source)
                planner.read(self.rows or rows, progress.count_rows_read)
                if not (database.scalar("SELECT 1 FROM plan") or is_report(Path(source))):
                    wanted = _WANTED_FILES[builder.folder_column] if is_folder else "rows"
                    raise FleetError("invalid_request", f"{without_secrets(source)} has no {wanted}.")
                OutputNamer(database, out, base, source_id).name_all()
                planner.mark_earlier_work(reruns, corrections, redo=self.redo)
                planner.save_metadata()
                reruns.record_orphans()
            progress.begin(database)
            context = BatchContext(
                transport, input_roots, database, builder, reruns, corrections, self.writer, progress
            )
            render_corrected_rows(context)
            run_jobs(context, InFlightLimiter(self.in_flight))
            progress.count_stale(reruns.stale_files())
            report = write_report(database, builder, out, source, source_id)
            if self.on_end:
                self.on_end(database)
        progress.status.report = str(report) if report else None
        return progress.notify()


def _check_in_flight(in_flight: int | None) -> None:
    if in_flight is not None and not (isinstance(in_flight, int) and 1 <= in_flight <= MAX_IN_FLIGHT):
        raise FleetError("invalid_request", f"in_flight must be from 1 to {MAX_IN_FLIGHT:,}.")
