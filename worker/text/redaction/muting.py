"""Which spans of a recording to mute, going by the labels in its redacted transcript."""

import re
from collections.abc import Iterator
from typing import get_args

from speechfleet.contract.requests import Redaction
from speechfleet.contract.results import Transcript, Word

_LABEL = re.compile(rf"\[(?:{'|'.join(get_args(Redaction)).upper()})]")
#: A word's times are only estimates. So muting reaches this far into a pause beside a label,
_INTO_PAUSE_SECONDS = 0.5
#: and this far into a word that follows or precedes it at once.
_INTO_WORD_SECONDS = 0.04
#: The warnings about speech that the transcript may lack, so that redaction could not read it.
_DOUBTS = ("unread_speech", "unreliable_text")


def spans_to_mute(transcript: Transcript) -> list[tuple[float, float]]:
    """The spans in seconds, in order and with no overlaps."""
    doubted = [
        (each.start, each.end)
        for each in transcript.warnings
        if each.code in _DOUBTS and each.start is not None and each.end is not None
    ]
    merged: list[tuple[float, float]] = []
    for start, end in sorted([*_labelled_spans(transcript), *doubted]):
        if merged and start <= merged[-1][1]:
            start, end = merged[-1][0], max(merged.pop()[1], end)
        merged.append((max(0, start), end))
    return merged


def _labelled_spans(transcript: Transcript) -> Iterator[tuple[float, float]]:
    by_speaker: dict[str | None, list[Word]] = {}
    for segment in transcript.segments:
        words = segment.words or [Word(word=segment.text, start=segment.start, end=segment.end)]
        by_speaker.setdefault(segment.speaker, []).extend(words)
    for words in by_speaker.values():
        for at, word in enumerate(words):
            if _LABEL.search(word.word):
                pause_before = word.start - words[at - 1].end if at else _INTO_PAUSE_SECONDS
                pause_after = words[at + 1].start - word.end if at + 1 < len(words) else _INTO_PAUSE_SECONDS
                yield word.start - _margin(pause_before), word.end + _margin(pause_after)


def _margin(pause: float) -> float:
    return min(_INTO_PAUSE_SECONDS, max(_INTO_WORD_SECONDS, pause))
