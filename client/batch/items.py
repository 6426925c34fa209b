"""From a row and the batch's own options to a request."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from speechfleet.client.batch.folders import stamp_of
from speechfleet.client.batch.rows import Row
from speechfleet.client.options import AUDIO_PLACEHOLDER, check_priority
from speechfleet.contract import requests
from speechfleet.contract.chains import with_text_appended
from speechfleet.contract.errors import FleetError
from speechfleet.contract.names import suggest
from speechfleet.contract.requests import REQUESTS, Priority, Request
from speechfleet.contract.string_fields import markup_of, read_cell, read_json
from speechfleet.host.text_files import read_job_text
from speechfleet.store.files.storage import open_stored
from speechfleet.store.files.transfer import input_errors, local_path
from speechfleet.store.fleet.config import FleetConfig
from speechfleet.store.redis.client import without_secrets

#: With no unit named, the first of these columns that a row fills decides its task.
_BY_INPUT: dict[str, type[Request]] = {
    "audio": requests.TranscribeRequest,
    "text": requests.SpeakRequest,
    "text_file": requests.SpeakRequest,
    "prompt": requests.GenerateRequest,
    "messages": requests.GenerateRequest,
}
_FIELDS = {kind: frozenset(kind.model_fields) for kind in REQUESTS.values()}


@dataclass(frozen=True)
class Item:
    #: Its `audio` is still a placeholder.
    request: Request
    audio: str | None
    priority: Priority
    #: What its text file holds.
    text: str | None = None


class Items:
    def __init__(
        self,
        base: str,
        fleet_config: FleetConfig,
        shared: Mapping[str, Any],
        priority: Priority,
        *,
        has_captions: bool = False,
    ) -> None:
        """Relative paths start from `base`. A row's own cells outrank `shared`."""
        self._base, self._fleet_config, self._priority = base, fleet_config, check_priority(priority)
        self._shared = {name: value for name, value in shared.items() if value is not None}
        self._has_captions = has_captions
        self._kinds: dict[str, type[Request]] = {}
        known = frozenset().union(*_FIELDS.values()) - {"audio", "text", "payload"}
        for name in self._shared.keys() - known:
            raise FleetError(
                "invalid_request", f"A batch has no option {name[:40]!r}{suggest(name, known, 0.7)}"
            )
        unit = self._shared.get("unit")
        fields = _FIELDS[self._kind_of(unit)] if unit else {"audio"}
        #: What a folder's files are to its jobs.
        self.folder_column = next((each for each in ("audio", "payload") if each in fields), "text_file")

    def locate(self, cell: str) -> str:
        """A full path or a URL."""
        if re.match(r"[A-Za-z][\w+.-]+://", cell) and not cell.startswith("file://"):
            return cell
        path = os.path.expanduser(local_path(cell)) if "\0" not in cell else cell  # noqa: PTH111  (never raises)
        if "\\" in path and not os.path.lexists(Path(self._base, path)):
            path = path.replace("\\", "/")  # As Windows writes it
        protocol, found, base = self._base.rpartition("://")
        if found and not path.startswith("/"):
            return f"{protocol}://{os.path.normpath(f'{base}/{path}')}"
        return os.path.normpath(os.path.join(self._base, path))  # noqa: PTH118  (many times as fast)

    def name(self, location: str) -> str:
        """As a table shows it."""
        return without_secrets(location.removeprefix(self._base.rstrip("/") + "/"))

    def kind(self, row: Row) -> type[Request]:
        if row.fault:
            raise FleetError(*row.fault)
        if unit := row.cells.get("unit") or self._shared.get("unit"):
            return self._kind_of(unit)
        if kind := next((kind for name, kind in _BY_INPUT.items() if name in row.cells), None):
            return kind
        lacks = "unit for its payload" if "payload" in row.cells else "audio, text or prompt"
        raise FleetError("invalid_request", f"The row has no {lacks}.")

    def is_guessed(self, row: Row) -> bool:
        """Whether it would have another task if it had audio."""
        return not (row.cells.keys() & {"audio", "unit"} or "unit" in self._shared)

    def unused(self, kinds: Collection[type[Request]]) -> list[str]:
        """The options that were given, and that none of these has."""
        used = {name for kind in kinds for name in _FIELDS[kind]} | {"format"}
        used |= {"voice", "voices"} if used & {"voice", "voices"} else set()
        return sorted(name for name, value in self._shared.items() if value and name not in used)

    def shared_request(self, kind: type[Request]) -> Request:
        """A request from the batch's options alone. If that is invalid, so is every row."""
        inputs = {name: "a" for name, field in kind.model_fields.items() if field.is_required()}
        inputs |= (
            {"prompt": "a"} if kind is requests.GenerateRequest and "messages" not in self._shared else {}
        )
        request = kind.parse(inputs | self._shared_for(kind))
        if request.unit:
            self._fleet_config.unit_for(request)
        return request

    def item(self, row: Row, kind: type[Request]) -> Item:
        cells, own = dict(row.cells), _FIELDS[kind]
        priority = check_priority(cells.pop("priority", self._priority).lower())
        cells.pop("output", None)
        shared, text = self._shared_for(kind), None
        if "text" in own or kind is requests.GenerateRequest:
            text = cells.pop("text", None)
            if text is None and "text_file" in cells:
                text = _read_text(location := self.locate(cells.pop("text_file")))
                shared = ({"markup": markup_of(location)} if "markup" in own else {}) | shared
        fields = shared | {name: read_cell(name, cell) for name, cell in cells.items() if name in own}
        if "payload" in own and "payload" not in cells and "text_file" in cells:
            text = _read_text(location := self.locate(cells.pop("text_file")))
            fields["payload"] = read_json("The file", text) if location.lower().endswith(".json") else text
        elif text is not None and "text" in own:
            fields["text"] = text
        elif text is not None:
            fields = with_text_appended(fields, text) if text else fields | {"prompt": ""}
        if self._has_captions and kind is requests.SpeakRequest:
            fields["words"] = True
        if "voices" in own and "voice" in cells:
            fields["voices"] = [cells.pop("voice")]
        others = {name: cell for name, cell in cells.items() if name not in own}
        if isinstance(metadata := fields.get("metadata", {}), Mapping):
            fields["metadata"] = {**shared.get("metadata", {}), **others, **metadata} or None
        audio = self.locate(fields["audio"]) if "audio" in fields else None
        return Item(
            kind.parse(fields | ({"audio": AUDIO_PLACEHOLDER} if audio else {})), audio, priority, text
        )

    def _shared_for(self, kind: type[Request]) -> dict[str, Any]:
        return {name: value for name, value in self._shared.items() if name in _FIELDS[kind]}

    def _kind_of(self, unit: str) -> type[Request]:
        if unit not in self._kinds:
            info = self._fleet_config.units[self._fleet_config.find(unit)]
            if (found := next((REQUESTS[task] for task in info.tasks if task in REQUESTS), None)) is None:
                raise FleetError(
                    "invalid_request", f"{unit} is a {info.kind} unit, which needs a newer client."
                )
            self._kinds[unit] = found
        return self._kinds[unit]


def _read_text(location: str) -> str:
    if not location.startswith("s3://"):
        stamp_of(location)  # A pipe would never end.
    with input_errors(location), open_stored(location) as file:
        try:
            return read_job_text(file, "The text").strip()
        except ValueError as error:
            raise FleetError("invalid_request", f"The text can't be read: {error}.") from None
