"""Reading an evaluation's manifest into the rows to transcribe and their reference texts."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace

from speechfleet.client.batch.manifests import read_manifest
from speechfleet.client.batch.row_requests import RequestBuilder, read_text_file
from speechfleet.client.batch.rows import SourceRow
from speechfleet.contract.errors import FleetError
from speechfleet.contract.requests import TranscribeRequest
from speechfleet.contract.urls import without_secrets

#: Warnings about the manifest belong with those that its batches give.
logger = logging.getLogger("speechfleet.client.batch")

#: The columns that the jobs don't get. As metadata, a long reference would be over the limit.
_WITHHELD_COLUMNS = ("text", "text_file", "unit")


@dataclass(frozen=True)
class Reference:
    #: The manifest's row as the batch gets it.
    row: SourceRow
    text: str
    #: The language of the text, if the row or the evaluation's options give it.
    language: str | None

    @property
    def file(self) -> str:
        return without_secrets(self.row.cells.get("audio", "")).encode(errors="backslashreplace").decode()


def read_references(manifest: str, builder: RequestBuilder) -> list[Reference]:
    rows = list(read_manifest(manifest))
    references = [_reference_of(row, builder) for row in rows]
    if not (any(each.file for each in references) and any(each.text for each in references)):
        message = (
            f"{without_secrets(manifest)} needs the columns audio and text, with each recording's reference."
        )
        raise FleetError("invalid_request", message)
    if any("unit" in row.cells for row in rows):
        logger.warning("The column unit has no effect, since every row goes through every unit.")
    for each in references:
        if not (each.text or each.row.fault):
            logger.warning(
                "Row %s has no text, so each word heard in %s is an error.", each.row.number, each.file
            )
    return references


def _reference_of(row: SourceRow, builder: RequestBuilder) -> Reference:
    text = row.cells.get("text", "")
    if not text and "text_file" in row.cells:
        text = read_text_file(builder.locate(row.cells["text_file"]))
    cells = {name: cell for name, cell in row.cells.items() if name not in _WITHHELD_COLUMNS}
    row = replace(row, cells=cells)
    language = None
    with suppress(FleetError):  # The batch fails an invalid row, and gives the reason.
        request = builder.build(row, TranscribeRequest).request
        assert isinstance(request, TranscribeRequest)
        language = "en" if request.translate else request.language
    return Reference(row, text, language)
