"""A transcript as text, Markdown, JSON, subtitles or a table, and turns as RTTM."""

import csv
import html
import io
import math
import re
from collections.abc import Sequence

from speechfleet.client.formats.paragraphs import make_paragraphs
from speechfleet.client.formats.subtitles import Cue, make_cues
from speechfleet.contract.dialogue import speaker_lines
from speechfleet.contract.results import Diarization, Speech, Transcript

#: What Markdown would read as markup inside a line: an underscore at a word's edge, a link's target, an entity, or a
#: sign that always counts. No text begins a line, so headings and lists need no care.
_MARKDOWN_SYNTAX = re.compile(r"(?<![^\W_])_|_(?![^\W_])|(?<=\])\(|&(?=#?\w+;)|[\\`*<~]")


def render(
    result: Transcript | Diarization | Speech,
    format: str,
    *,
    max_line_chars: int = 42,
    max_lines: int = 2,
    speaker_labels: bool = True,
    name: str = "audio",
) -> str:
    """`format` is text, md, json, srt, vtt or tsv for a transcript or speech with `words`, and rttm or json for turns.

    `max_line_chars` and `max_lines` limit each subtitle, and 0 means no limit. Without `speaker_labels`, only JSON and
    RTTM name the speakers. `name` is RTTM's recording id.
    """
    if min(max_line_chars, max_lines) < 0:
        raise ValueError("max_line_chars and max_lines can't be negative")
    limits = max_line_chars or math.inf, max_lines or math.inf
    if isinstance(result, Speech) and format != "json":
        result = speech_as_transcript(result)
    match result, format:
        case _, "json":
            return result.model_dump_json() + "\n"
        case Diarization() as turns, "rttm":
            return _rttm(turns, name)
        case Transcript() as transcript, "text":
            return _text(transcript, speaker_labels)
        case Transcript() as transcript, "md":
            return _markdown(transcript, speaker_labels)
        case Transcript() as transcript, "srt":
            return _srt(make_cues(transcript, *limits, labelled=speaker_labels))
        case Transcript() as transcript, "vtt":
            return _vtt(make_cues(transcript, *limits, labelled=False), speaker_labels)
        case Transcript() as transcript, "tsv":
            return _tsv(transcript, speaker_labels)
    known = "rttm, json" if isinstance(result, Diarization) else "text, md, json, srt, vtt, tsv"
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


def _has_speakers(transcript: Transcript) -> bool:
    return any(segment.speaker for segment in transcript.segments)


def _text(transcript: Transcript, labelled: bool) -> str:
    if not (labelled and _has_speakers(transcript)):
        return transcript.text + "\n"
    return "".join(f"{line}\n" for line in speaker_lines(transcript.segments))


def _markdown(transcript: Transcript, labelled: bool) -> str:
    def escaped(text: str) -> str:
        return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", _one_line(text))

    blocks = []
    for paragraph in make_paragraphs(transcript.segments):
        label = f" {escaped(paragraph.speaker)}:" if labelled and paragraph.speaker else ""
        blocks.append(f"**[{_clock(int(paragraph.start))}]{label}** {escaped(paragraph.text)}\n")
    return "\n".join(blocks)


def _clock(seconds: int) -> str:
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def _times(cue: Cue, decimal_mark: str) -> str:
    return " --> ".join(
        f"{_clock(each // 1000)}{decimal_mark}{each % 1000:03}" for each in (cue.start, cue.end)
    )


def _srt(cues: Sequence[Cue]) -> str:
    blocks = []
    for number, cue in enumerate(cues, start=1):
        # SRT has no escapes, and a player would take a line with "-->" for the next cue's times.
        text = re.sub("-+>", "->", "\n".join(cue.lines))
        blocks.append(f"{number}\n{_times(cue, ',')}\n{text}\n\n")
    return "".join(blocks)


def _vtt(cues: Sequence[Cue], labelled: bool) -> str:
    blocks = ["WEBVTT"]
    for cue in cues:
        lines = [_times(cue, ".")]
        for text in cue.texts:
            said = html.escape("\n".join(text.lines), quote=False)
            if labelled and text.speaker:
                # The end tag may be left out only where the voice has the whole cue.
                end_tag = "</v>" if len(cue.texts) > 1 else ""
                said = f"<v {html.escape(_one_line(text.speaker), quote=False)}>{said}{end_tag}"
            lines.append(said)
        blocks.append("\n".join(lines))
    return "".join(f"{block}\n\n" for block in blocks)


def _tsv(transcript: Transcript, labelled: bool) -> str:
    table = io.StringIO()
    writer = csv.writer(table, delimiter="\t", lineterminator="\n")
    columns = ["text", "speaker"] if labelled and _has_speakers(transcript) else ["text"]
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
