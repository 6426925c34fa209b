"""Which spans of a recording to mute, going by the labels in its redacted transcript."""

import re
from collections.abc import Iterator
from typing import get_args

from speechfleet.contract.requests import Redaction
from speechfleet.contract.results import Transcript, Word

_LABEL = re.compile(rf"\[(?:{'|'.join(get_args(Redaction)).upper()})]")
#: A word's times are only estimates. So muting reaches this far into a pause beside a label,
_INTO_PAUSE_SECONDS = 0.5
#: and this far into a word that is just before it or just after it. Whisper tends to end a word early.
_MIN_BEFORE_SECONDS, _MIN_AFTER_SECONDS = 0.04, 0.1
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
                before = min(_INTO_PAUSE_SECONDS, max(_MIN_BEFORE_SECONDS, pause_before))
                after = min(_INTO_PAUSE_SECONDS, max(_MIN_AFTER_SECONDS, pause_after))
                yield word.start - before, word.end + after
