"""Building a job's request from a row's cells and the options of the whole batch."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from speechfleet.client.batch.file_versions import read_version
from speechfleet.client.batch.rows import SourceRow
from speechfleet.client.options import AUDIO_PLACEHOLDER, check_priority
from speechfleet.contract.chains import with_text_appended
from speechfleet.contract.errors import FleetError
from speechfleet.contract.names import suggest
from speechfleet.contract.requests import (
    REQUESTS,
    GenerateRequest,
    Priority,
    Request,
    SpeakRequest,
    TranscribeRequest,
)
from speechfleet.contract.string_fields import markup_of, read_cell, read_json
from speechfleet.contract.urls import without_secrets
from speechfleet.host.text_files import read_job_text
from speechfleet.store.files.storage import open_stored
from speechfleet.store.files.transfer import input_errors, local_path
from speechfleet.store.fleet.config import FleetConfig

#: When no unit is named, the first of these columns that a row fills decides the row's task.
_TYPE_BY_INPUT_COLUMN: dict[str, type[Request]] = {
    "audio": TranscribeRequest,
    "text": SpeakRequest,
    "text_file": SpeakRequest,
    "prompt": GenerateRequest,
    "messages": GenerateRequest,
}
_FIELD_NAMES = {request_type: frozenset(request_type.model_fields) for request_type in REQUESTS.values()}
#: Every request field can be set for a whole batch, except a row's own input.
_OPTION_NAMES = frozenset().union(*_FIELD_NAMES.values()) - {"audio", "text", "payload"}


@dataclass(frozen=True)
class RowRequest:
    #: The validated request, with `AUDIO_PLACEHOLDER` for its audio.
    request: Request
    #: The audio's full path or URL.
    audio: str | None
    priority: Priority
    #: The content of the row's `text` cell or text file.
    text: str | None = None


class RequestBuilder:
    def __init__(
        self,
        base: str,
        fleet_config: FleetConfig,
        options: Mapping[str, Any],
        priority: Priority,
        *,
        has_captions: bool = False,
    ) -> None:
        """Relative paths start from `base`. `options` are request fields for every row, and cells override them."""
        self._base = base
        self._fleet_config = fleet_config
        self._priority = check_priority(priority)
        self._options = {name: value for name, value in options.items() if value is not None}
        self._has_captions = has_captions
        self._types_by_unit: dict[str, type[Request]] = {}
        if unknown := self._options.keys() - _OPTION_NAMES:
            name = min(unknown)
            hint = suggest(name, _OPTION_NAMES, 0.7)
            raise FleetError("invalid_request", f"A batch has no option {name[:40]!r}{hint}")
        unit = self._options.get("unit")
        field_names = _FIELD_NAMES[self._type_for_unit(unit)] if unit else {"audio"}
        #: The column that a folder's files fill, which also decides which of its files are inputs.
        self.folder_column = next((each for each in ("audio", "payload") if each in field_names), "text_file")

    def locate(self, cell: str) -> str:
        """The full path or URL of the file that a cell names."""
        if re.match(r"[A-Za-z][\w+.-]+://", cell) and not cell.startswith("file://"):
            return cell
        path = cell
        if "\0" not in cell:
            path = os.path.expanduser(local_path(cell))  # noqa: PTH111  (pathlib raises for an unknown user)
        if "\\" in path and not os.path.lexists(Path(self._base, path)):
            path = path.replace("\\", "/")  # A manifest that was written on Windows has backslashes.
        protocol, is_url, base = self._base.rpartition("://")
        if is_url and not path.startswith("/"):
            return f"{protocol}://{os.path.normpath(f'{base}/{path}')}"
        return os.path.normpath(os.path.join(self._base, path))  # noqa: PTH118  (much faster than pathlib)

    def display_name(self, location: str) -> str:
        """An input's name in the `export` table: relative to the source, and without a URL's secrets."""
        return without_secrets(location.removeprefix(self._base.rstrip("/") + "/"))

    def request_type(self, row: SourceRow) -> type[Request]:
        if row.fault:
            raise FleetError(*row.fault)
        if unit := row.cells.get("unit") or self._options.get("unit"):
            return self._type_for_unit(unit)
        for column, request_type in _TYPE_BY_INPUT_COLUMN.items():
            if column in row.cells:
                return request_type
        missing = "unit for its payload" if "payload" in row.cells else "audio, text or prompt"
        raise FleetError("invalid_request", f"The row has no {missing}.")

    def infers_task_from_text(self, row: SourceRow) -> bool:
        """Whether the row's task comes from its text columns, because it has neither audio nor a unit."""
        return not (row.cells.keys() & {"audio", "unit"} or "unit" in self._options)

    def unused_options(self, request_types: Collection[type[Request]]) -> list[str]:
        """The batch's options that are not a field of any of these request types."""
        used = {"format"}.union(*(_FIELD_NAMES[each] for each in request_types))
        if used & {"voice", "voices"}:
            # The command's --voice sets both fields, so using either counts as using both.
            used |= {"voice", "voices"}
        return sorted(name for name, value in self._options.items() if value and name not in used)

    def build_from_options(self, request_type: type[Request]) -> Request:
        """A request from the batch's options and dummy inputs. If that request is invalid, so is every row's."""
        inputs = {name: "a" for name, field in request_type.model_fields.items() if field.is_required()}
        if request_type is GenerateRequest and "messages" not in self._options:
            inputs["prompt"] = "a"
        request = request_type.parse(inputs | self._options_for(request_type))
        if request.unit:
            self._fleet_config.unit_for(request)
        return request

    def request_of(self, row: SourceRow) -> RowRequest:
        return self.build(row, self.request_type(row))

    def build(self, row: SourceRow, request_type: type[Request]) -> RowRequest:
        """Cells that name a field of the request set that field. The remaining cells become its metadata."""
        cells = dict(row.cells)
        field_names = _FIELD_NAMES[request_type]
        options = self._options_for(request_type)
        priority = check_priority(cells.pop("priority", self._priority).lower())
        cells.pop("output", None)

        text = None
        if "text" in field_names or request_type is GenerateRequest:
            text = cells.pop("text", None)
            if text is None and "text_file" in cells:
                location = self.locate(cells.pop("text_file"))
                text = read_text_file(location)
                if "markup" in field_names:
                    options = {"markup": markup_of(location)} | options
        fields = options | {
            name: read_cell(name, cell) for name, cell in cells.items() if name in field_names
        }
        if "payload" in field_names and "payload" not in cells and "text_file" in cells:
            location = self.locate(cells.pop("text_file"))
            text = read_text_file(location)
            fields["payload"] = read_json("The file", text) if location.lower().endswith(".json") else text
        elif text is not None and "text" in field_names:
            fields["text"] = text
        elif text:
            fields = with_text_appended(fields, text)
        elif text is not None:
            fields["prompt"] = ""  # An empty text file must fail validation, even if the batch has a prompt.

        if self._has_captions and request_type is SpeakRequest:
            fields["words"] = True
        if "voices" in field_names and "voice" in cells:
            fields["voices"] = [cells.pop("voice")]
        other_cells = {name: cell for name, cell in cells.items() if name not in field_names}
        metadata = fields.get("metadata", {})
        if isinstance(metadata, Mapping):
            fields["metadata"] = {**options.get("metadata", {}), **other_cells, **metadata} or None
        audio = self.locate(fields["audio"]) if "audio" in fields else None
        if audio:
            fields["audio"] = AUDIO_PLACEHOLDER
        return RowRequest(request_type.parse(fields), audio, priority, text)

    def _options_for(self, request_type: type[Request]) -> dict[str, Any]:
        return {name: value for name, value in self._options.items() if name in _FIELD_NAMES[request_type]}

    def _type_for_unit(self, unit: str) -> type[Request]:
        if unit not in self._types_by_unit:
            info = self._fleet_config.units[self._fleet_config.find(unit)]
            known = [REQUESTS[task] for task in info.tasks if task in REQUESTS]
            if not known:
                raise FleetError(
                    "invalid_request", f"{unit} is a {info.kind} unit, which needs a newer client."
                )
            self._types_by_unit[unit] = known[0]
        return self._types_by_unit[unit]


def read_text_file(location: str) -> str:
    if not location.startswith("s3://"):
        # Raises for anything but a regular file, since reading a pipe could block for ever.
        read_version(location)
    with input_errors(location), open_stored(location) as file:
        try:
            return read_job_text(file, "The text").strip()
        except ValueError as error:
            raise FleetError("invalid_request", f"The text can't be read: {error}.") from None
