"""Turning a command's options into request fields. An option sets the field of its name, and few need parsing."""

import csv
import json
import re
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from speechfleet.cli.terminal import read_input, usage_error
from speechfleet.contract.limits import MAX_KEYWORDS_FILE_BYTES, MAX_PAYLOAD_FILE_BYTES
from speechfleet.contract.requests import Request
from speechfleet.contract.string_fields import split_list

#: The values of a command's arguments and options, by parameter name.
Arguments = Mapping[str, Any]


def request_fields(request_type: type[Request], arguments: Arguments) -> dict[str, Any]:
    """The options that are fields of the request. Required inputs are left out, since each command reads its own."""
    known = request_type.model_fields
    fields = {
        name: value for name, value in arguments.items() if name in known and not known[name].is_required()
    }
    if "keywords" in known and (path := arguments.get("keywords_file")):
        cells = split_list(read_input(path, MAX_KEYWORDS_FILE_BYTES))
        fields["keywords"] = list(filter(None, (cell.strip('" ') for cell in cells)))
    if fields.get("channel_names"):
        fields["channel_names"] = split_list(",".join(fields["channel_names"]))
    if fields.get("pronunciations"):
        fields["pronunciations"] = dict(
            chain.from_iterable(map(_parse_pronunciations, fields["pronunciations"]))
        )
    if fields.get("messages"):
        fields["messages"] = _parse_json_option("--messages", fields["messages"])
    if fields.get("json_schema"):
        fields["json_schema"] = _parse_json_option("--json-schema", fields["json_schema"])
    if fields.get("then"):
        fields["then"] = list(chain.from_iterable(map(_parse_steps, fields["then"])))
    return fields


def _parse_pronunciations(given: str) -> list[tuple[str, Any]]:
    """Parse WORD=SAID, a JSON object, or a file of either. A file may use a tab, comma or semicolon for the =."""
    is_inline = re.match(r"\s*\{|.*=", given)
    text = given if is_inline else read_input(Path(given), MAX_KEYWORDS_FILE_BYTES)
    if text.lstrip().startswith("{"):
        try:
            return list(json.loads(text).items())
        except (ValueError, RecursionError) as error:
            raise usage_error(f"--pronunciations is not valid JSON: {error}.") from None
    first_line = text.strip().partition("\n")[0]
    delimiter = next((each for each in "=\t;" if each in first_line), ",")
    rows = csv.reader(text.split("\n"), delimiter=delimiter, skipinitialspace=True)
    pairs = []
    try:
        for row in rows:
            if cells := [cell for cell in row if cell.strip()]:
                word, said = cells
                pairs.append((word, said))
    except (ValueError, csv.Error):
        raise usage_error(
            f"Line {rows.line_num} of {given} must have one word and one way to say it."
        ) from None
    return pairs


def _parse_json_option(option: str, given: str) -> Any:
    """Parse a JSON list or object, or a file of one."""
    text = given if given.lstrip().startswith(("[", "{")) else read_input(Path(given), MAX_PAYLOAD_FILE_BYTES)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise usage_error(f"{option} is not valid JSON: {error}.") from None


def _parse_steps(text: str) -> list[Any]:
    """Parse one --then value: a task's name, a step as a JSON object, or a JSON list of steps."""
    try:
        steps = {"task": text} if text.isalpha() else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise usage_error(
            f"""--then takes a task's name, or JSON such as '{{"task": "generate"}}': {error}."""
        ) from None
    return steps if isinstance(steps, list) else [steps]
