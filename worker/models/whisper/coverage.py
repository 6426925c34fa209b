"""Checking whether a window's text accounts for all its speech.

When a speaker repeats a sentence, Whisper may write too few or too many copies. It also stretches its timestamps over
speech that it left out, so they don't show the loss.
"""

import itertools
import re
from collections.abc import Sequence

from speechfleet.contract.results import Segment
from speechfleet.contract.words import word_spans
from speechfleet.worker.audio.windows import Window

#: People speak 12 to 22 characters a second, so a segment below this rate has probably lost text.
_MIN_CHARACTERS_PER_SECOND = 11.5
#: A gap between words counts as missed text if it has this much speech, which is more than a breath or a late
#: timestamp.
_MIN_UNCOVERED_SECONDS = 1.2
_MIN_PAUSE_SECONDS = 0.1
_REPEAT = re.compile(r"\b(\w.{7,200}?) \1\b")

Span = tuple[float, float]


def may_lack_text(segments: Sequence[Segment], window: Window) -> bool:
    """Whether some speech may have no text, judged from the segments' times and lengths alone.

    This test is cheap. The exact one needs word times, and so runs only where this returns True.
    """
    for segment in segments:
        spoken = window.speech_seconds(segment.start, segment.end)
        # A character that is a whole word, as in Chinese, takes as long to say as three letters.
        length = max(len(segment.text), 3 * len(word_spans(segment.text)))
        if spoken > 2 * _MIN_UNCOVERED_SECONDS and length < _MIN_CHARACTERS_PER_SECOND * spoken:
            return True
    return bool(uncovered([(each.start, each.end) for each in segments], window))


def uncovered(covered: Sequence[Span], window: Window) -> list[Span]:
    """The gaps between the `covered` spans that hold speech."""
    edges = [window.start, *itertools.chain(*covered), window.end]
    gaps = zip(edges[::2], edges[1::2], strict=True)
    return [
        (start, end) for start, end in gaps if window.speech_seconds(start, end) >= _MIN_UNCOVERED_SECONDS
    ]


def repeats(segments: Sequence[Segment]) -> bool:
    """Whether a phrase of several words comes twice in a row."""
    words = re.findall(r"\w+", " ".join(each.text for each in segments).lower())
    return any(len(set(phrase.split())) > 1 for phrase in _REPEAT.findall(" ".join(words)))


def cut_at_pauses(window: Window, within: Sequence[Span]) -> list[Window]:
    """Cut a window at the longest pauses that overlap the spans `within`. With no pause there, it stays whole."""
    pauses = [
        (start, end)
        for (_, start), (end, _) in itertools.pairwise(window.speech)
        if end - start >= _MIN_PAUSE_SECONDS and any(start < last and end > first for first, last in within)
    ]
    longest = max((end - start for start, end in pauses), default=0)
    windows = [window]
    for start, end in pauses:
        if end - start >= 0.6 * longest:
            windows += windows.pop().split(start, end)
    return windows
