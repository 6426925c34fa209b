"""Choosing the formats of a row's output files, and writing them from the job's result."""

import itertools
import json
import zlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from speechfleet.client.batch.written import NO_FILE
from speechfleet.client.formats.rendering import extension, render
from speechfleet.client.saving import atomic_write
from speechfleet.contract.errors import FleetError
from speechfleet.contract.requests import Request, SpeakRequest
from speechfleet.contract.results import Diarization, Generation, Result, Speech, Transcript
from speechfleet.contract.speech import FORMAT_NAMES, SpeechFormat
from speechfleet.contract.steps import planned_steps

#: Each result type's formats besides JSON. The first is the default, except that speech defaults to its audio.
_FORMATS: dict[type[Result], tuple[str, ...]] = {
    Transcript: ("text", "srt", "vtt", "tsv"),
    Diarization: ("rttm",),
    Generation: ("text",),
    Speech: ("srt", "vtt"),
}
_AUDIO_FORMATS = get_args(SpeechFormat)
_ALL_FORMATS = list(dict.fromkeys(itertools.chain(["json"], *_FORMATS.values(), _AUDIO_FORMATS)))
_ALIASES = FORMAT_NAMES | {"txt": "text"}
_compact_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def check_formats(formats: str | Sequence[str] | None) -> list[str]:
    """The canonical names of the formats that a batch's caller asked for, without repeats."""
    given = [formats] if isinstance(formats, str) else formats
    spellings = [str(each).strip().lower() for each in given or ()]
    names = list(dict.fromkeys(_ALIASES.get(each, each) for each in spellings))
    for name in names:
        if name not in _ALL_FORMATS:
            known = ", ".join(_ALL_FORMATS)
            raise FleetError("invalid_request", f"The format {name[:40]!r} is not one of {known}.")
    if len(set(names).intersection(_AUDIO_FORMATS)) > 1:
        raise FleetError("invalid_request", "A batch speaks in one format at a time.")
    return names


@dataclass(frozen=True)
class BatchWriter:
    out: Path
    formats: Sequence[str]
    max_line_chars: int
    max_lines: int

    @property
    def speech_format(self) -> str | None:
        return next((each for each in self.formats if each in _AUDIO_FORMATS), None)

    def formats_for(self, request: Request) -> list[str]:
        possible = (*_FORMATS.get(request.result, ()), "json")
        formats = sorted(set(self.formats).intersection(possible))
        if isinstance(request, SpeakRequest):
            formats.insert(0, request.format)
        elif not formats:
            formats = [possible[0]]
        if not request.then:
            return formats
        # A job with steps always gets JSON, since no other format holds the steps' results.
        spoken = [step.format for step in planned_steps(request) if isinstance(step, SpeakRequest)]
        return list(dict.fromkeys([*formats, "json", *spoken]))

    def unused_formats(self, request_types: Collection[type[Request]]) -> list[str]:
        used = {"json"}.union(*(_FORMATS.get(each.result, ()) for each in request_types))
        if SpeakRequest in request_types:
            used.update(_AUDIO_FORMATS)
        return [name for name in self.formats if name not in used]

    def render_options(self, request: Request) -> dict[str, Any]:
        """For each output's extension, the options that change the file's content without needing a new job."""
        subtitle_limits = [self.max_line_chars, self.max_lines]
        by_format = {"json": request.metadata, "srt": subtitle_limits, "vtt": subtitle_limits}
        return {extension(format): by_format.get(format) for format in self.formats_for(request)}

    def write(
        self, stem: str, request: Request, result: Result, audio: Iterable[bytes] | None, format: str
    ) -> tuple[int, int]:
        """Write one output file, and return its size and checksum. `audio` is None if the job made no speech."""
        chunks = audio if format in _AUDIO_FORMATS else [self._render(stem, request, result, format)]
        if chunks is None:
            return NO_FILE, 0
        size = checksum = 0
        with atomic_write(f"{self.out}/{stem}{extension(format)}", is_only_writer=True) as file:
            for chunk in chunks:
                size += file.write(chunk)
                checksum = zlib.crc32(chunk, checksum)
        return size, checksum

    def _render(self, stem: str, request: Request, result: Result, format: str) -> bytes:
        if format == "json":
            fields = result.model_dump(mode="json")
            if request.metadata:
                fields["metadata"] = request.metadata
            text = _compact_json(fields) + "\n"
        elif isinstance(result, Generation):
            text = result.text + "\n"
        else:
            assert isinstance(result, Transcript | Diarization | Speech)
            name = stem.rpartition("/")[2]
            text = render(
                result, format, max_line_chars=self.max_line_chars, max_lines=self.max_lines, name=name
            )
        return text.encode(errors="backslashreplace")
