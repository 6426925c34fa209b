"""An evaluation from start to end: for each unit, run the manifest as a batch and score its transcripts."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from speechfleet.client.batch.database import BatchDatabase, PlannedRow
from speechfleet.client.batch.folders import resolve_source
from speechfleet.client.batch.row_requests import RequestBuilder
from speechfleet.client.batch.run import BatchRun
from speechfleet.client.batch.writing import BatchWriter
from speechfleet.client.evaluation.references import Reference, read_references
from speechfleet.client.evaluation.results import FileScore, UnitEvaluation, summarise
from speechfleet.client.evaluation.scoring import score
from speechfleet.client.options import AUDIO_PLACEHOLDER
from speechfleet.client.saving import atomic_write
from speechfleet.client.transports.base import Transport
from speechfleet.contract.errors import FleetError, UnknownJob
from speechfleet.contract.requests import TranscribeRequest
from speechfleet.contract.results import Transcript
from speechfleet.contract.status import BatchStatus, JobError

#: Jobs' records expire, so their times are copied into the batch's state, where a later run finds them.
_BUSY_TABLE = "CREATE TABLE IF NOT EXISTS busy (job TEXT PRIMARY KEY, seconds REAL) WITHOUT ROWID"


class Evaluation:
    def __init__(
        self,
        transport: Transport,
        manifest: str,
        units: Sequence[str],
        out: Path | None,
        language: str | None,
    ) -> None:
        """Check the units and read the manifest, so that a mistake in either is found before any job is sent."""
        self._transport = transport
        self._language = language
        self._manifest, is_folder = resolve_source(manifest)
        if is_folder:
            raise FleetError(
                "invalid_request", "A folder has no references. Give a manifest of audio and text."
            )
        fleet_config = transport.fleet_config()
        fields = {"audio": AUDIO_PLACEHOLDER, "language": language}
        requests = [TranscribeRequest.parse(fields | {"unit": unit}) for unit in units]
        self.units = list(dict.fromkeys(map(fleet_config.unit_for, requests)))
        self.out = out or _default_folder(self._manifest)
        base = self._manifest.rpartition("/")[0] or "/"
        builder = RequestBuilder(base, fleet_config, {"language": language}, "low")
        self._references = read_references(self._manifest, builder)

    def run(
        self,
        unit: str,
        hours_per_day: float | None,
        on_progress: Callable[[BatchStatus], object],
        *,
        redo: bool,
    ) -> UnitEvaluation:
        folder = self.out.resolve() / unit
        scores: list[FileScore] = []
        batch = BatchRun(
            source=self._manifest,
            writer=BatchWriter(folder, ["json"], max_line_chars=0, max_lines=0),
            options={"unit": unit, "language": self._language},
            priority="low",
            in_flight=None,
            redo=redo,
            rows=[each.row for each in self._references],
            on_end=lambda database: scores.extend(self._score_plan(database, folder)),
        )
        status = batch.run(self._transport, on_progress)
        with atomic_write(f"{folder}.scores.jsonl") as file:
            file.writelines(each.model_dump_json().encode() + b"\n" for each in scores)
        return summarise(unit, scores, status.skipped, hours_per_day)

    def _score_plan(self, database: BatchDatabase, folder: Path) -> list[FileScore]:
        database.execute(_BUSY_TABLE)
        rows = zip(database.planned_rows("TRUE"), self._references, strict=True)
        with database.single_commit():
            return [self._score_row(database, row, reference, folder) for row, reference in rows]

    def _score_row(
        self, database: BatchDatabase, row: PlannedRow, reference: Reference, folder: Path
    ) -> FileScore:
        if row.state == "failed":
            error = JobError(code=row.error_code or "", message=row.error_message or "")
            return _file_score(reference, "", error=error)
        transcript = _read_transcript(folder / f"{row.stem}.json")
        return _file_score(
            reference,
            transcript.text,
            model=transcript.model,
            audio_seconds=transcript.duration,
            busy_seconds=self._busy_seconds(database, row.last_job_id or ""),
        )

    def _busy_seconds(self, database: BatchDatabase, job_id: str) -> float | None:
        seconds: float | None = database.scalar("SELECT seconds FROM busy WHERE job = ?", job_id)
        if seconds is None:
            with suppress(UnknownJob):
                seconds = self._transport.info(job_id).busy_seconds
                database.execute("INSERT INTO busy VALUES (?, ?)", [job_id, seconds])
        return seconds


def _default_folder(manifest: str) -> Path:
    """A folder of the manifest's own, since different manifests often have one name."""
    digest = hashlib.sha256(manifest.encode(errors="surrogateescape")).hexdigest()[:6]
    return Path("evaluations", f"{Path(manifest).stem[:50]}-{digest}")


def _read_transcript(path: Path) -> Transcript:
    try:
        return Transcript.model_validate_json(path.read_bytes())
    except (OSError, ValueError):
        message = f"{path} is no longer a transcript. Delete it, and the next run writes it again."
        raise FleetError("output_failed", message) from None


def _file_score(reference: Reference, transcript: str, **details: object) -> FileScore:
    counts = score(reference.text, transcript, reference.language)
    return FileScore.model_validate(dict(counts, row=reference.row.number, file=reference.file, **details))
