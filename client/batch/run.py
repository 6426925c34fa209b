"""A batch's way: read the source, name the outputs, run what is left, and report."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from speechfleet.client.batch.corrections import Corrections
from speechfleet.client.batch.database import open_database
from speechfleet.client.batch.flight import BatchContext
from speechfleet.client.batch.folders import is_folder, read_folder, stamp_of
from speechfleet.client.batch.items import Items
from speechfleet.client.batch.jobs import run_jobs
from speechfleet.client.batch.manifests import read_manifest
from speechfleet.client.batch.naming import Namer
from speechfleet.client.batch.planning import Planner, identity
from speechfleet.client.batch.progress import BatchProgress
from speechfleet.client.batch.report import is_report, write_report
from speechfleet.client.batch.window import Window
from speechfleet.client.batch.writing import OutputWriter
from speechfleet.client.saving import make_folder
from speechfleet.client.transports.base import Transport
from speechfleet.contract.errors import FleetError
from speechfleet.contract.limits import MAX_IN_FLIGHT
from speechfleet.contract.requests import Priority
from speechfleet.contract.status import BatchStatus
from speechfleet.store.files.transfer import is_http, local_path
from speechfleet.store.redis.client import without_secrets

_FILES = {
    "audio": "audio files",
    "text_file": "text files",
    "payload": "text or JSON files, which a function unit takes",
}


@dataclass(frozen=True)
class Batch:
    source: str
    writer: OutputWriter
    shared: Mapping[str, Any]
    priority: Priority
    in_flight: int | None
    redo: bool

    def run(self, transport: Transport, listener: Callable[[BatchStatus], object] | None) -> BatchStatus:
        if not (
            self.in_flight is None
            or (isinstance(self.in_flight, int) and 1 <= self.in_flight <= MAX_IN_FLIGHT)
        ):
            raise _refusal(f"in_flight must be from 1 to {MAX_IN_FLIGHT:,}.")
        progress, out = BatchProgress(listener), self.writer.out
        source, folder = _find(self.source)
        base = folder or source.rpartition("/")[0] or "/"
        fleet_config, roots = transport.fleet_config(), transport.input_roots()
        shared = {"format": self.writer.speech_format, **self.shared}
        has_captions = not {"srt", "vtt"}.isdisjoint(self.writer.formats)
        items = Items(base, fleet_config, shared, self.priority, has_captions=has_captions)
        if folder == str(out) and items.folder_column != "audio":
            raise _refusal(
                "The outputs would be read as inputs by the next run. Give them a folder of their own."
            )
        make_folder(out)
        with open_database(out) as database:
            planner = Planner(
                database, items, self.writer, source_id := identity(source, out), transport.check
            )
            corrections = Corrections(database, out, source_id, is_manifest=not folder)
            with database.together():
                planner.read(
                    read_folder(folder, items.folder_column, out) if folder else read_manifest(source),
                    progress.count,
                )
                if not (database.one("SELECT 1 FROM plan") or is_report(Path(source))):
                    lacks = _FILES[items.folder_column] if folder else "rows"
                    raise _refusal(f"{without_secrets(source)} has no {lacks}.")
                Namer(database, out, base, source_id).name_all()
                planner.compare(corrections, redo=self.redo)
            progress.begin(database)
            run_jobs(
                BatchContext(transport, roots, database, items, planner, corrections, self.writer, progress),
                Window(self.in_flight),
            )
            progress.note_stale(corrections.stale())
            report = write_report(database, items, out, source, source_id)
        progress.status.report = str(report) if report else None
        return progress.tell()


def _find(source: str) -> tuple[str, str | None]:
    """Its full path or URL, and the same again if it is a folder."""
    if is_http(source):
        raise _refusal("A manifest can't be read over HTTP. Download it first.")
    if "://" not in source or source.startswith("file://"):
        path = Path(local_path(source)).absolute()
        # A manifest that is a link has its paths from where the link is.
        source = str(path.resolve() if path.is_dir() else path.parent.resolve() / path.name)
    try:
        if is_folder(source):
            return source.rstrip("/") or "/", source.rstrip("/") or "/"
        stamp_of(source)
    except FleetError as error:
        raise _refusal(error.message) if error.code != "storage_failed" else error from None
    return source, None


def _refusal(message: str) -> FleetError:
    return FleetError("invalid_request", message)
