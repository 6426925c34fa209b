"""A transcript as text, JSON, subtitles or a table, and turns as RTTM."""

import csv
import html
import io
import itertools
import math
import re
from collections.abc import Sequence

from speechfleet.client.formats.subtitles import Cue, make_cues
from speechfleet.contract.results import Diarization, Speech, Transcript
from speechfleet.contract.words import join_texts


def render(
    result: Transcript | Diarization | Speech,
    format: str,
    *,
    max_line_chars: int = 42,
    max_lines: int = 2,
    name: str = "audio",
) -> str:
    """`format` is text, json, srt, vtt or tsv for a transcript or for speech with `words`, and rttm or json for turns.

    `max_line_chars` and `max_lines` limit each subtitle, and 0 means no limit. `name` is RTTM's recording id.
    """
    if min(max_line_chars, max_lines) < 0:
        raise ValueError("max_line_chars and max_lines can't be negative")
    limits = max_line_chars or math.inf, max_lines or math.inf
    match result, format:
        case _, "json":
            return result.model_dump_json() + "\n"
        case Speech() as speech, _:
            return render(
                speech_as_transcript(speech), format, max_line_chars=max_line_chars, max_lines=max_lines
            )
        case Diarization() as turns, "rttm":
            return _rttm(turns, name)
        case Transcript() as transcript, "text":
            return _text(transcript)
        case Transcript() as transcript, "srt":
            return _srt(make_cues(transcript.segments, *limits, labelled=True))
        case Transcript() as transcript, "vtt":
            return _vtt(make_cues(transcript.segments, *limits, labelled=False))
        case Transcript() as transcript, "tsv":
            return _tsv(transcript)
    known = "rttm, json" if isinstance(result, Diarization) else "text, json, srt, vtt, tsv"
    raise ValueError(f"{format!r} is not one of {known}")


def extension(format: str) -> str:
    return ".txt" if format == "text" else f".{format}"


def speech_as_transcript(speech: Speech) -> Transcript:
    """A speech result's timed sentences, for captions. Voices are named only if there are several."""
    segments = speech.segments
    if not segments:
        raise ValueError("the speech has no times, since its job didn't ask for words")
    if len({each.speaker for each in segments}) == 1:
        segments = [each.model_copy(update={"speaker": None}) for each in segments]
    return Transcript(
        text=" ".join(each.text for each in segments), duration=speech.duration, segments=segments
    )


def _one_line(text: str | None) -> str:
    return " ".join((text or "").split())


def _text(transcript: Transcript) -> str:
    if not any(segment.speaker for segment in transcript.segments):
        return transcript.text + "\n"
    return "".join(
        f"{_one_line(speaker) or '?'}: {_one_line(join_texts(segment.text for segment in turn))}\n"
        for speaker, turn in itertools.groupby(transcript.segments, lambda segment: segment.speaker)
    )


def _times(cue: Cue, decimal_mark: str) -> str:
    return " --> ".join(
        f"{each // 3_600_000:02}:{each // 60_000 % 60:02}:{each // 1000 % 60:02}{decimal_mark}{each % 1000:03}"
        for each in (cue.start, cue.end)
    )


def _srt(cues: Sequence[Cue]) -> str:
    blocks = []
    for number, cue in enumerate(cues, start=1):
        # SRT has no escapes, and a player would take a line with "-->" for the next cue's times.
        text = re.sub("-+>", "->", "\n".join(cue.lines))
        blocks.append(f"{number}\n{_times(cue, ',')}\n{text}\n\n")
    return "".join(blocks)


def _vtt(cues: Sequence[Cue]) -> str:
    blocks = ["WEBVTT"]
    for cue in cues:
        voice = f"<v {html.escape(_one_line(cue.speaker), quote=False)}>" if cue.speaker else ""
        blocks.append(f"{_times(cue, '.')}\n{voice}" + html.escape("\n".join(cue.lines), quote=False))
    return "".join(f"{block}\n\n" for block in blocks)


def _tsv(transcript: Transcript) -> str:
    table = io.StringIO()
    writer = csv.writer(table, delimiter="\t", lineterminator="\n")
    columns = ["text", "speaker"] if any(segment.speaker for segment in transcript.segments) else ["text"]
    writer.writerow(["start", "end", *columns])
    for segment in transcript.segments:
        # A spreadsheet would run a cell that starts with =, +, @ or - as a formula.
        cells = (re.sub(r"^(?=[=+@-])", "'", _one_line(getattr(segment, column))) for column in columns)
        writer.writerow([f"{segment.start:.3f}", f"{segment.end:.3f}", *cells])
    return table.getvalue()


def _rttm(result: Diarization, name: str) -> str:
    def field(text: str) -> str:
        return "_".join(text.split()) or "_"

    return "".join(
        f"SPEAKER {field(name)} 1 {turn.start:.3f} {turn.end - turn.start:.3f} "
        f"<NA> <NA> {field(turn.speaker)} <NA> <NA>\n"
        for turn in result.turns
    )
