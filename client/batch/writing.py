"""A finished job's files."""

import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from speechfleet.client.formats.rendering import extension, render
from speechfleet.client.saving import whole_file
from speechfleet.contract.errors import FleetError
from speechfleet.contract.requests import Request, SpeakRequest
from speechfleet.contract.results import Diarization, Generation, Result, Speech, Transcript
from speechfleet.contract.speech import FORMAT_NAMES, SpeechFormat
from speechfleet.contract.steps import planned_steps

#: What each result can be written as, beside JSON. The first is the default, except for speech, which has its audio.
_FORMATS: dict[type[Result], tuple[str, ...]] = {
    Transcript: ("text", "srt", "vtt", "tsv"),
    Diarization: ("rttm",),
    Generation: ("text",),
    Speech: ("srt", "vtt"),
}
_SPEECH = get_args(SpeechFormat)
_compact_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


@dataclass(frozen=True)
class OutputWriter:
    out: Path
    formats: Sequence[str]
    max_line_chars: int
    max_lines: int

    @staticmethod
    def checked(formats: str | Sequence[str] | None) -> list[str]:
        names = [
            str(each).strip().lower() for each in ([formats] if isinstance(formats, str) else formats or ())
        ]
        names = list(dict.fromkeys((FORMAT_NAMES | {"txt": "text"}).get(name, name) for name in names))
        known = list(
            dict.fromkeys(["json", *(name for each in _FORMATS.values() for name in each), *_SPEECH])
        )
        for name in set(names).difference(known):
            raise FleetError("invalid_request", f"The format {name[:40]!r} is not one of {', '.join(known)}.")
        if len(set(names).intersection(_SPEECH)) > 1:
            raise FleetError("invalid_request", "A batch speaks in one format at a time.")
        return names

    @property
    def speech_format(self) -> str | None:
        return next((each for each in self.formats if each in _SPEECH), None)

    def formats_for(self, request: Request) -> list[str]:
        own = (*_FORMATS.get(request.result, ()), "json")
        asked = sorted(set(self.formats).intersection(own))
        formats = [request.format, *asked] if isinstance(request, SpeakRequest) else asked or [own[0]]
        if not request.then:
            return formats
        # Only JSON has the steps' results.
        spoken = [step.format for step in planned_steps(request) if isinstance(step, SpeakRequest)]
        return list(dict.fromkeys([*formats, "json", *spoken]))

    def unused(self, kinds: Collection[type[Request]]) -> list[str]:
        used = {"json", *(name for kind in kinds for name in _FORMATS.get(kind.result, ()))}
        return [
            name
            for name in self.formats
            if name not in used and not (name in _SPEECH and SpeakRequest in kinds)
        ]

    def looks(self, request: Request) -> dict[str, Any]:
        """For each file's extension, the options that affect its content beside the job's result."""
        room = [self.max_line_chars, self.max_lines]
        shapes = {"json": request.metadata, "srt": room, "vtt": room}
        return {extension(format): shapes.get(format) for format in self.formats_for(request)}

    def write(self, stem: str, request: Request, result: Result, audio: Iterable[bytes], format: str) -> int:
        """Returns the file's size. `audio` is a speech job's."""
        with whole_file(f"{self.out}/{stem}{extension(format)}", alone=True) as file:
            return sum(
                map(file.write, audio if format in _SPEECH else [self._text(stem, request, result, format)])
            )

    def _text(self, stem: str, request: Request, result: Result, format: str) -> bytes:
        if format == "json":
            whole = result.model_dump(mode="json") | (
                {"metadata": request.metadata} if request.metadata else {}
            )
            text = _compact_json(whole) + "\n"
        elif isinstance(result, Generation):
            text = result.text + "\n"
        else:
            assert isinstance(result, Transcript | Diarization | Speech)
            name = stem.rpartition("/")[2]
            text = render(
                result, format, max_line_chars=self.max_line_chars, max_lines=self.max_lines, name=name
            )
        return text.encode(errors="backslashreplace")
