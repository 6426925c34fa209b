"""From a command's options to a request's fields, which have the same names."""

import csv
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from speechfleet.cli.terminal import read_input, usage_error
from speechfleet.contract.limits import MAX_KEYWORDS_FILE_BYTES, MAX_PAYLOAD_FILE_BYTES
from speechfleet.contract.requests import Request
from speechfleet.contract.string_fields import split_list

#: A command's parameters, by their names.
Given = Mapping[str, Any]


def request_fields(kind: type[Request], given: Given) -> dict[str, Any]:
    """The options that are fields of this request. A required input is left out, since each command reads its own."""
    fields = {
        name: given[name]
        for name in given
        if name in kind.model_fields and not kind.model_fields[name].is_required()
    }
    if "keywords" in kind.model_fields and (path := given.get("keywords_file")):
        cells = split_list(read_input(path, MAX_KEYWORDS_FILE_BYTES))
        fields["keywords"] = [keyword for cell in cells if (keyword := cell.strip('" '))]
    if fields.get("channel_names"):
        fields["channel_names"] = split_list(",".join(fields["channel_names"]))
    if fields.get("pronunciations"):
        fields["pronunciations"] = dict(
            pair for text in fields["pronunciations"] for pair in _pronunciations(text)
        )
    if fields.get("messages"):
        fields["messages"] = _messages(fields["messages"])
    if fields.get("then"):
        fields["then"] = [step for text in fields["then"] for step in _steps(text)]
    return fields


def _pronunciations(given: str) -> list[tuple[str, Any]]:
    """WORD=SAID or a JSON object, or a file of either. In a file, a tab, a comma or a semicolon will do for the =."""
    text = given if re.match(r"\s*\{|.*=", given) else read_input(Path(given), MAX_KEYWORDS_FILE_BYTES)
    if text.lstrip().startswith("{"):
        try:
            return list(json.loads(text).items())
        except (ValueError, RecursionError) as error:
            raise usage_error(f"--pronunciations is not valid JSON: {error}.") from None
    mark = next((each for each in "=\t;" if each in text.strip().partition("\n")[0]), ",")
    pairs, rows = [], csv.reader(text.split("\n"), delimiter=mark, skipinitialspace=True)
    try:
        for cells in filter(None, ([cell for cell in row if cell.strip()] for row in rows)):
            word, said = cells
            pairs.append((word, said))
    except (ValueError, csv.Error):
        raise usage_error(
            f"Line {rows.line_num} of {given} must have one word and one way to say it."
        ) from None
    return pairs


def _messages(given: str) -> Any:
    text = given if given.lstrip().startswith(("[", "{")) else read_input(Path(given), MAX_PAYLOAD_FILE_BYTES)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise usage_error(f"--messages is not valid JSON: {error}.") from None


def _steps(text: str) -> list[Any]:
    """A task's name, one step in JSON, or a list of them."""
    try:
        steps = {"task": text} if text.isalpha() else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise usage_error(
            f"""--then takes a task's name, or JSON such as '{{"task": "generate"}}': {error}."""
        ) from None
    return steps if isinstance(steps, list) else [steps]
