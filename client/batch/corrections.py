"""The transcripts in a batch that a person has corrected, with `edit` or in the JSON file.

The state has a copy of each, from which the batch writes the row's files in place of its job's result.
"""

import itertools
import json
import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from speechfleet.client.batch.database import BatchDatabase, PlannedRow
from speechfleet.client.batch.layouts import TRANSCRIPT_FORMATS
from speechfleet.client.batch.saved import SavedResult, UnusableResultError, parse_copy
from speechfleet.client.batch.written import digest, size_on_disk
from speechfleet.client.saving import atomic_write
from speechfleet.contract.errors import FleetError
from speechfleet.contract.requests import Request, TranscribeRequest
from speechfleet.contract.results import Transcript

logger = logging.getLogger(__name__)


class Correction(NamedTuple):
    """Of the row whose transcript was corrected, as it was then."""

    request_digest: str | None
    input_digest: str | None
    #: The `_fingerprint` of the transcript before it was first corrected, if that is known.
    original: str | None


class Corrections:
    def __init__(self, database: BatchDatabase, out: Path) -> None:
        self._database = database
        self._out = out

    def find(self, key: bytes) -> Correction | None:
        query = "SELECT essence, file, original FROM corrections JOIN segments USING (key) WHERE key = ?"
        found = self._database.execute(query, [key]).fetchone()
        return Correction(*found) if found else None

    def read(self, key: bytes) -> SavedResult:
        return parse_copy(self._database.scalar("SELECT rows FROM segments WHERE key = ?", key))

    def save(self, key: bytes, corrected: SavedResult, original: Transcript | None = None) -> None:
        """Record a correction of the result of the row's last request."""
        self._database.execute(
            "INSERT INTO segments SELECT key, essence, NULL, ? FROM outputs WHERE key = ? "
            "ON CONFLICT DO UPDATE SET essence = excluded.essence, rows = excluded.rows",
            [corrected.compressed(), key],
        )
        self._database.execute(
            "INSERT INTO corrections "
            "SELECT key, file, ? FROM outputs LEFT JOIN requests USING (key, essence) WHERE key = ? "
            "ON CONFLICT DO UPDATE SET file = excluded.file",
            [original and _fingerprint(original), key],
        )

    def discard_planned(self) -> None:
        self._database.execute("DELETE FROM corrections WHERE key IN (SELECT key FROM plan)")

    def is_current(self, row: PlannedRow) -> bool:
        """Whether the row has a corrected transcript of what it now asks for."""
        correction = self.find(row.key)
        return correction is not None and correction.request_digest == row.request_digest

    def blocks_new_request(self, row: PlannedRow) -> bool:
        """Whether the row asks for a new transcript of the same recording as its corrected one."""
        correction = self.find(row.key)
        return (
            correction is not None
            and correction.request_digest != row.request_digest
            and correction.input_digest in (None, row.input_digest)
        )

    def adopt_json(self, row: PlannedRow, *, is_needed: bool) -> list[str]:
        """Record what a person has changed in the row's JSON file, and return the extensions of the files that lack it.

        Unless the transcript `is_needed`, the JSON file is read only if it is newer than one of the others.
        """
        written = row.written.get(".json")
        if not (written and written.render_digest and (row.is_unchanged or self.find(row.key))):
            return []
        path = f"{self._out}/{row.stem}.json"
        older = self._older_than_json(row)
        if not (older or is_needed) or size_on_disk(path) <= 0:
            return []
        is_edited = written.is_edited(path)
        if not (is_edited or self.find(row.key)):
            return []
        try:
            saved = SavedResult.read(path)
        except UnusableResultError as error:
            logger.warning("%s. The row's other files are written without its changes.", error)
            return []
        if not isinstance(saved.result, Transcript):
            return []
        if not is_edited and saved.with_metadata(None).fields == self.read(row.key).fields:
            return []
        self.save(row.key, saved)
        return older

    def can_render(self, row: PlannedRow, request: Request, extensions: list[str]) -> bool:
        """Whether the row's corrected transcript has all that these files need."""
        saved = self.read(row.key)
        has_every_step = len(saved.result.then) == len(request.then)
        # An earlier release kept only the segments, which are not enough for a JSON file.
        possible = [*TRANSCRIPT_FORMATS, ".json"] if "duration" in saved.fields else TRANSCRIPT_FORMATS
        return has_every_step and all(each in possible for each in extensions)

    def carry_over(self, row: PlannedRow, request: Request, new: SavedResult) -> SavedResult:
        """A job's result, with the row's corrections if they still hold.

        A recording that was only copied or touched counts as changed, but gives the transcript that was corrected.
        """
        correction = self.find(row.key)
        if correction is None:
            return new
        corrected = self.read(row.key)
        is_same = isinstance(new.result, Transcript) and (
            correction.request_digest == row.request_digest or correction.original == _fingerprint(new.result)
        )
        if not is_same:
            if error := redaction_error(request):
                raise error
            self._set_aside(row, corrected)
            return new
        has_every_step = len(corrected.result.then) == len(new.result.then)
        names = ("text", "segments", "then") if has_every_step else ("text", "segments")
        saved = SavedResult.parse(
            new.fields | {name: corrected.fields[name] for name in names if name in corrected.fields}
        )
        self.save(row.key, saved)
        return saved

    def _set_aside(self, row: PlannedRow, corrected: SavedResult) -> None:
        numbered = (f"{row.stem}.json.{number}.bak" for number in itertools.count(2))
        names = itertools.chain([f"{row.stem}.json.bak"], numbered)
        name = next(each for each in names if not os.path.lexists(self._out / each))
        with atomic_write(self._out / name) as file:
            file.write(json.dumps(corrected.fields, ensure_ascii=False).encode(errors="backslashreplace"))
        self._database.execute("DELETE FROM corrections WHERE key = ?", [row.key])
        logger.warning(
            "%s has a new transcript, since its input has changed. The corrected one is now in %s.",
            row.stem,
            name,
        )

    def _older_than_json(self, row: PlannedRow) -> list[str]:
        stem = f"{self._out}/{row.stem}"
        older = []
        for extension in row.render_digests.keys() & TRANSCRIPT_FORMATS.keys():
            with suppress(OSError):
                if os.path.getmtime(stem + extension) < os.path.getmtime(f"{stem}.json"):  # noqa: PTH204
                    older.append(extension)
        return older


def redaction_error(request: Request) -> FleetError | None:
    """The error of a row whose corrected transcript was made for another request, if this one redacts.

    A run that succeeds must not leave a transcript with less redacted than was asked for, even as a backup.
    """
    if not (isinstance(request, TranscribeRequest) and request.redact):
        return None
    message = "Its transcript was corrected, so it is not redacted again. --redo would replace it."
    return FleetError("output_failed", message)


def _fingerprint(transcript: Transcript) -> str:
    """A digest of what was heard and written. Scores and latencies are left out, since they vary between runs."""
    segments = [
        (each.start, each.end, each.speaker, each.text, len(each.words or ())) for each in transcript.segments
    ]
    return digest([segments, [vars(step).get("text") for step in transcript.then]])
