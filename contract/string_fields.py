"""Reading a request's fields where values come as strings: a command's options, a manifest's cells, a form."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from speechfleet.contract.errors import FleetError
from speechfleet.contract.speech import Markup

LIST_FIELDS = ("keywords", "voices", "channel_names", "redact", "stop")
JSON_FIELDS = ("json_schema", "messages", "metadata", "payload", "pronunciations", "then")
_BOOLEAN_FIELDS = (
    "translate",
    "words",
    "split_channels",
    "diarize",
    "scores",
    "prefer_cache",
    "model_sampling",
)
_FLOAT_FIELDS = ("speed", "temperature", "top_p", "repetition_penalty")
#: "True" in other languages, since a spreadsheet saves booleans in its user's language.
_TRUE_WORDS = ("wahr", "vrai", "verdadero", "vero", "waar", "verdadeiro", "sant", "prawda")
_FALSE_WORDS = ("falsch", "faux", "falso", "onwaar", "falskt", "fałsz")
_BOOLEANS = dict.fromkeys(_TRUE_WORDS, True) | dict.fromkeys(_FALSE_WORDS, False)


def split_list(text: str) -> list[str]:
    """Split at commas, semicolons, tabs and line ends.

    An empty item before the last is kept, so that a missing channel's name can't shift the names after it.
    """
    text = text.strip().rstrip(",;")
    return [item.strip() for item in re.split(r"[,;\t\n]\s*", text)] if text else []


def read_cell(name: str, cell: str) -> Any:
    """A manifest's cell as the value of the field `name`."""
    if name in _BOOLEAN_FIELDS:
        return _BOOLEANS.get(cell.lower(), cell)
    if name in _FLOAT_FIELDS:
        return cell.replace(",", ".")
    if name == "stop":
        # A stop string may itself contain commas, so the cell is not split. Several stop strings need a JSON list.
        return read_json(name, cell) if re.match(r'\[\s*["\]]', cell) else cell
    if name in LIST_FIELDS:
        return read_json(name, cell) if cell.startswith("[") else split_list(cell)
    if name == "payload" and not cell.startswith(("{", "[")):
        return _json_or_text(cell)
    return read_json(name, cell) if name in JSON_FIELDS else cell


def decode_form_values(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Decode the JSON values of a form or a query. Invalid JSON stays text, so that validation refuses it."""
    read = dict(fields)
    for name in fields.keys() & JSON_FIELDS:
        read[name] = _json_or_text(fields[name])
    for name in fields.keys() & {"channel_names", "redact", "stop"}:
        match fields[name]:
            case [str(whole_list)]:
                read[name] = _json_or_text(whole_list) if whole_list.startswith("[") else whole_list
    return read


def read_json(name: str, text: str) -> Any:
    """Parse JSON, or raise `invalid_request` with a message that calls the text `name`."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise FleetError("invalid_request", f"{name} is not valid JSON.") from None


def markup_of(file_name: str) -> Markup:
    """The markup that a text file's extension stands for."""
    extension = file_name.rpartition(".")[2].lower()
    if extension in ("md", "markdown"):
        return "markdown"
    return "ssml" if extension == "ssml" else "none"


def _json_or_text(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text
