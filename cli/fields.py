"""From a command's options to a request's fields, which have the same names."""

import json
import re
from collections.abc import Mapping
from typing import Any

from speechfleet.cli.terminal import read_input, usage_error
from speechfleet.contract.limits import MAX_KEYWORDS_FILE_BYTES
from speechfleet.contract.requests import Request

#: A command's parameters, by their names.
Given = Mapping[str, Any]


def request_fields(kind: type[Request], given: Given) -> dict[str, Any]:
    """The options that are fields of this request. The job's input is left out, since each command reads its own."""
    fields = {
        name: given[name]
        for name in given
        if name in kind.model_fields and not kind.model_fields[name].is_required()
    }
    if "keywords" in kind.model_fields and (path := given.get("keywords_file")):
        # Commas, semicolons and tabs separate keywords too, as in a spreadsheet's export.
        text = read_input(path, MAX_KEYWORDS_FILE_BYTES)
        cells = (cell.strip().strip('"').strip() for cell in re.split(r"[\n,;\t]", text))
        fields["keywords"] = list(filter(None, cells))
    if fields.get("channel_names"):
        fields["channel_names"] = ",".join(fields["channel_names"]).split(",")
    if fields.get("then"):
        fields["then"] = [step for text in fields["then"] for step in _steps(text)]
    return fields


def _steps(text: str) -> list[Any]:
    """A task's name, one step in JSON, or a list of them."""
    try:
        steps = {"task": text} if text.isalpha() else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise usage_error(
            f"""--then takes a task's name, or JSON such as '{{"task": "generate"}}': {error}."""
        ) from None
    return steps if isinstance(steps, list) else [steps]
