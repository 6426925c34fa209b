"""A transcript as text, JSON, subtitles or a table."""

import csv
import html
import io
import re
from collections.abc import Callable, Iterator

from speechfleet.contract.results import Transcript

_MIN_CUE_MILLISECONDS = 1


def render(transcript: Transcript, format: str) -> str:
    """`format` is text, json, srt, vtt or tsv."""
    if format not in _WRITERS:
        raise ValueError(f"{format!r} is not one of {', '.join(_WRITERS)}")
    return _WRITERS[format](transcript)


def _cues(transcript: Transcript, mark: str) -> Iterator[tuple[str, str]]:
    """Each cue's times and text. The text is one line, since a blank line would end the cue."""
    for segment in transcript.segments:
        if text := " ".join(segment.text.split()):
            start = round(segment.start * 1000)
            end = max(round(segment.end * 1000), start + _MIN_CUE_MILLISECONDS)
            yield f"{_clock(start, mark)} --> {_clock(end, mark)}", text


def _clock(milliseconds: int, mark: str) -> str:
    seconds = milliseconds // 1000
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{mark}{milliseconds % 1000:03}"


def _srt(transcript: Transcript) -> str:
    # SRT has no escapes, and a reader would take an arrow for the next cue's times.
    return "".join(
        f"{number}\n{times}\n{re.sub('-+>', '->', text)}\n\n"
        for number, (times, text) in enumerate(_cues(transcript, ","), start=1)
    )


def _vtt(transcript: Transcript) -> str:
    cues = (f"{times}\n{html.escape(text, quote=False)}\n\n" for times, text in _cues(transcript, "."))
    return "WEBVTT\n\n" + "".join(cues)


def _tsv(transcript: Transcript) -> str:
    table = io.StringIO()
    writer = csv.writer(table, delimiter="\t", lineterminator="\n")
    writer.writerow(["start", "end", "text"])
    for segment in transcript.segments:
        text = " ".join(segment.text.split())
        # A spreadsheet would run such a cell as a formula.
        text = f"'{text}" if text.startswith(("=", "+", "-", "@")) else text
        writer.writerow([f"{segment.start:.3f}", f"{segment.end:.3f}", text])
    return table.getvalue()


_WRITERS: dict[str, Callable[[Transcript], str]] = {
    "text": lambda transcript: transcript.text + "\n",
    "json": lambda transcript: transcript.model_dump_json() + "\n",
    "srt": _srt,
    "vtt": _vtt,
    "tsv": _tsv,
}
