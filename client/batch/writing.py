"""Choosing the formats of a row's output files, and writing them from the job's result."""

import itertools
import json
import zlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from speechfleet.client.batch.layouts import TRANSCRIPT_FORMATS, Layout
from speechfleet.client.batch.saved import SavedResult
from speechfleet.client.batch.written import NO_FILE, REDACTED_AUDIO_EXTENSION
from speechfleet.client.formats.rendering import extension
from speechfleet.client.saving import atomic_write
from speechfleet.contract.errors import FleetError
from speechfleet.contract.requests import Request, SpeakRequest, TranscribeRequest
from speechfleet.contract.results import Diarization, Generation, Result, Speech, Transcript
from speechfleet.contract.speech import FORMAT_NAMES, SpeechFormat
from speechfleet.contract.steps import planned_steps

#: Each result type's formats besides JSON. The first is the default, except that speech defaults to its audio.
_FORMATS: dict[type[Result], tuple[str, ...]] = {
    Transcript: tuple(TRANSCRIPT_FORMATS.values()),
    Diarization: ("rttm",),
    Generation: ("text",),
    Speech: ("srt", "vtt"),
}
_AUDIO_FORMATS = get_args(SpeechFormat)
#: Nobody asks for this format by name: it comes with `redact_audio`.
_REDACTED_AUDIO = REDACTED_AUDIO_EXTENSION.removeprefix(".")
_ALL_FORMATS = list(dict.fromkeys(itertools.chain(["json"], *_FORMATS.values(), _AUDIO_FORMATS)))
_ALIASES = FORMAT_NAMES | {"txt": "text", "markdown": "md"}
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
    speaker_labels: bool = True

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
        if isinstance(request, TranscribeRequest) and request.redact_audio:
            formats.append(_REDACTED_AUDIO)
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
        layout = self._layout
        return {
            extension(format): request.metadata if format == "json" else layout.options_of(format)
            for format in self.formats_for(request)
        }

    def write(
        self, stem: str, saved: SavedResult, audio: Iterable[bytes] | None, format: str
    ) -> tuple[int, int]:
        """Write one output file, and return its size and checksum. `audio` is None if the job made none."""
        path = f"{self.out}/{stem}{extension(format)}"
        if format in (*_AUDIO_FORMATS, _REDACTED_AUDIO):
            return (NO_FILE, 0) if audio is None else _write_chunks(path, audio)
        if format == "json":
            return write_text(path, json_text(saved.fields))
        if isinstance(saved.result, Generation):
            return write_text(path, saved.result.text + "\n")
        assert isinstance(saved.result, Transcript | Diarization | Speech)
        return write_text(path, self._layout.render(saved.result, format, stem.rpartition("/")[2]))

    @property
    def _layout(self) -> Layout:
        return Layout(self.max_line_chars, self.max_lines, self.speaker_labels)


def json_text(fields: dict[str, Any]) -> str:
    return _compact_json(fields) + "\n"


def write_text(path: str, text: str, *, is_only_writer: bool = True) -> tuple[int, int]:
    """Returns the file's size and checksum."""
    return _write_chunks(path, [text.encode(errors="backslashreplace")], is_only_writer=is_only_writer)


def _write_chunks(path: str, chunks: Iterable[bytes], *, is_only_writer: bool = True) -> tuple[int, int]:
    size = checksum = 0
    with atomic_write(path, is_only_writer=is_only_writer) as file:
        for chunk in chunks:
            size += file.write(chunk)
            checksum = zlib.crc32(chunk, checksum)
    return size, checksum
