"""The files of `--out`: where each goes."""

import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePath

from speechfleet.client.formats.rendering import extension
from speechfleet.store.files.transfer import url_name


def output_stems(inputs: Sequence[str], out: Path, formats: Sequence[str]) -> list[Path]:
    """For each input, its outputs' path less the extension. None is another's, nor an input itself.

    An input takes the shortest of these that sets it apart: its stem, its whole name, its name under as many
    of its folders as it takes, and at last its name and a number.
    """
    choices = [_choices(location, number) for number, location in enumerate(inputs, start=1)]
    sources = {os.path.realpath(location) for location in inputs}
    for _ in range(sum(map(len, choices))):
        # Some filesystems ignore case.
        takers: dict[str, list[list[PurePath]]] = {}
        for each in choices:
            takers.setdefault(str(each[0]).casefold(), []).append(each)
        # A stem gives way to another input's whole name.
        yielding = [
            each
            for rivals in takers.values()
            if len(rivals) > 1
            for each in [rival for rival in rivals if rival[0] != _whole_name(rival)] or rivals
        ]
        yielding += [
            each
            for each in choices
            if each not in yielding
            and any(os.path.realpath(f"{out / each[0]}{extension(format)}") in sources for format in formats)
        ]
        if not yielding:
            break
        for each in yielding:
            del each[: min(1, len(each) - 1)]
    return [out / each[0] for each in choices]


def _whole_name(choices: Sequence[PurePath]) -> PurePath:
    return PurePath(choices[-1].stem)


def _choices(location: str, number: int) -> list[PurePath]:
    if location == "-" or "://" in location:
        name = "stdin" if location == "-" else re.sub(r"[/\\\0]|^\.+$", "_", url_name(location))
        steps: Sequence[str] = [name]
    else:
        steps = PurePath(os.path.abspath(location)).parts[1:] or ["audio"]  # noqa: PTH100  (keeps links' names)
    nested = [PurePath(*steps[-depth:]) for depth in range(1, len(steps) + 1)]
    return [PurePath(nested[0].stem), *nested, PurePath(f"{steps[-1]}.{number}")]
