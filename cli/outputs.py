"""Where `transcribe`, `align`, `diarize` and `render` write their results: stdout, or files under `--out`."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from speechfleet.cli.terminal import emit, say, usage_error
from speechfleet.client.formats.rendering import extension, render
from speechfleet.client.saving import atomic_write, make_output_folder
from speechfleet.contract.results import Diarization, Transcript
from speechfleet.store.files.transfer import url_name


@dataclass(frozen=True)
class ResultWriter:
    formats: Sequence[str]
    #: The output folder, or None for stdout.
    out: Path | None = None
    max_line_chars: int = 42
    max_lines: int = 2
    speaker_labels: bool = True

    def plan(self, inputs: Sequence[str]) -> Sequence[Path | None]:
        """Create the output folder, and return each input's output path without its extension, or None for stdout."""
        if self.out is None:
            if len(set(self.formats)) > 1:
                raise usage_error("Several formats need --out DIR.")
            return [None] * len(inputs)
        make_output_folder(self.out)
        return output_stems(inputs, self.out, self.formats)

    def write(self, result: Transcript | Diarization, label: str, stem: Path | None, *, titled: bool) -> None:
        """With `titled`, a result on stdout is preceded by its input's name on stderr."""
        if stem is None:
            if titled:
                say(f"==> {label} <==")
            emit(self._render(result, self.formats[0], PurePath(label).stem))
            return
        for format in dict.fromkeys(self.formats):
            path = Path(f"{stem}{extension(format)}")
            with atomic_write(path) as file:
                file.write(self._render(result, format, stem.name).encode())
            say(f"Wrote {path}")

    def _render(self, result: Transcript | Diarization, format: str, name: str) -> str:
        return render(
            result,
            format,
            max_line_chars=self.max_line_chars,
            max_lines=self.max_lines,
            speaker_labels=self.speaker_labels,
            name=name,
        )


def output_stems(inputs: Sequence[str], out: Path, formats: Sequence[str]) -> list[Path]:
    """Each input's output path without its extension, chosen so that no output replaces another output or an input.

    An input `x/a.wav` takes the first of these that is free: `a`, `a.wav`, `x/a.wav` with as many folders as it
    needs, and at last `a.wav.1` with its own number.
    """
    candidates = [_candidates(location, number) for number, location in enumerate(inputs, start=1)]
    sources = {os.path.realpath(location) for location in inputs}

    def replaces_an_input(stem: PurePath) -> bool:
        return any(os.path.realpath(f"{out / stem}{extension(format)}") in sources for format in formats)

    # Each input has a list of candidate names, best first. In each round, an input whose first candidate clashes with
    # another output or with an input moves on to its next.
    for _ in range(sum(map(len, candidates))):
        losers = _losers_of_clashes(candidates)
        losers += [each for each in candidates if each not in losers and replaces_an_input(each[0])]
        if not losers:
            break
        for each in losers:
            if len(each) > 1:
                del each[0]
    return [out / each[0] for each in candidates]


def _losers_of_clashes(candidates: Sequence[list[PurePath]]) -> list[list[PurePath]]:
    by_stem: dict[str, list[list[PurePath]]] = {}
    for each in candidates:
        by_stem.setdefault(str(each[0]).casefold(), []).append(each)  # Some file systems ignore case.
    losers = []
    for rivals in by_stem.values():
        if len(rivals) > 1:
            # When `a.wav` and `a.wav.mp3` both want the name `a.wav`, it goes to the input whose whole file name that
            # is. If all the rivals have that file name, all of them lose.
            losers += [each for each in rivals if each[0] != _file_name(each)] or rivals
    return losers


def _file_name(candidates: Sequence[PurePath]) -> PurePath:
    """An input's file name with its extension, taken from its last candidate name: `a.wav.1` gives `a.wav`."""
    return PurePath(candidates[-1].stem)


def _candidates(location: str, number: int) -> list[PurePath]:
    components: Sequence[str]
    if location == "-":
        components = ["stdin"]
    elif "://" in location:
        components = [re.sub(r"[/\\\0]|^\.+$", "_", url_name(location))]
    else:
        path = os.path.abspath(location)  # noqa: PTH100  (`resolve` would replace a symlink's name)
        components = PurePath(path).parts[1:] or ["audio"]
    nested = [PurePath(*components[-depth:]) for depth in range(1, len(components) + 1)]
    return [PurePath(nested[0].stem), *nested, PurePath(f"{components[-1]}.{number}")]
