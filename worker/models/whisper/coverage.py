"""Whether a window's text accounts for its speech.

Whisper writes a repeated sentence too seldom or too often, and stretches its timestamps over whatever it left out.
"""

import itertools
import re
from collections.abc import Sequence

from speechfleet.contract.results import Segment
from speechfleet.contract.words import word_spans
from speechfleet.worker.audio.windows import Window

#: People say 12 to 22, so a segment with half its text missing has fewer.
_MIN_CHARACTERS_A_SECOND = 11.5
#: This much speech between two words is more than a breath or a late timestamp.
_UNCOVERED_SECONDS = 1.2
_MIN_PAUSE_SECONDS = 0.1
_REPEAT = re.compile(r"\b(\w.{7,200}?) \1\b")

Span = tuple[float, float]


def may_lack_text(segments: Sequence[Segment], window: Window) -> bool:
    """A quick test, which spares most windows the timing of their words."""
    speech = window.speech
    for segment in segments:
        spoken = _overlap(speech, segment.start, segment.end)
        # A character that is a word by itself takes as long as three letters.
        length = max(len(segment.text), 3 * len(word_spans(segment.text)))
        if spoken > 2 * _UNCOVERED_SECONDS and length < _MIN_CHARACTERS_A_SECOND * spoken:
            return True
    return bool(uncovered([(each.start, each.end) for each in segments], window))


def uncovered(covered: Sequence[Span], window: Window) -> list[Span]:
    """The gaps between these spans that hold speech."""
    speech, edges = window.speech, [window.start, *itertools.chain(*covered), window.end]
    gaps = zip(edges[::2], edges[1::2], strict=True)
    return [(start, end) for start, end in gaps if _overlap(speech, start, end) >= _UNCOVERED_SECONDS]


def repeats(segments: Sequence[Segment]) -> bool:
    """Whether a phrase of several words comes twice in a row."""
    words = re.findall(r"\w+", " ".join(each.text for each in segments).lower())
    return any(len(set(phrase.split())) > 1 for phrase in _REPEAT.findall(" ".join(words)))


def cut_at_pauses(window: Window, within: Sequence[Span]) -> list[Window]:
    """At the longer ones of the pauses that touch these spans. It stays whole if there are none."""
    pauses = [
        (start, end)
        for (_, start), (end, _) in itertools.pairwise(window.speech)
        if end - start >= _MIN_PAUSE_SECONDS and any(start < last and end > first for first, last in within)
    ]
    longest, pieces = max((end - start for start, end in pauses), default=0), [window]
    for start, end in pauses:
        if end - start >= 0.6 * longest:
            pieces += pieces.pop().split(start, end)
    return pieces


def _overlap(speech: Sequence[Span], start: float, end: float) -> float:
    return sum(max(0.0, min(end, last) - max(start, first)) for first, last in speech)
