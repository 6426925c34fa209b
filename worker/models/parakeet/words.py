"""From a window's tokens to words and segments on the recording's clock."""

import bisect
import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from speechfleet.contract.results import Segment, Word
from speechfleet.contract.words import word_spans
from speechfleet.worker.audio.windows import FRAME_SECONDS, Window
from speechfleet.worker.models.parakeet.engine import Token
from speechfleet.worker.models.parakeet.vocabulary import is_spoken
from speechfleet.worker.models.recognition.segments import sentence_ranges

_PAUSE_SECONDS = 1.0
#: How long before its sound a word may have been written, and ended.
_EARLY_SECONDS = 0.3
#: A word is drawn back from silence to within this of its loud sound, but keeps this length.
_MARGIN_SECONDS, _MIN_SECONDS = 0.06, 0.05


def to_segments(
    tokens: Sequence[Token],
    texts: Sequence[str],
    window: Window,
    frame_seconds: float,
    is_loud: NDArray[np.bool_],
    *,
    with_words: bool = True,
) -> list[Segment]:
    """`texts` has what each token adds. A segment ends with a sentence, or at a pause."""
    # Punctuation is written in the pause after its word, and has no sound.
    if not any(has_sound := list(map(is_spoken, texts))):
        return []
    text, ends = "".join(texts), list(itertools.accumulate(map(len, texts)))
    spans, spoken = word_spans(text), []
    for first, last in spans:
        low, high = bisect.bisect_right(ends, first), bisect.bisect_left(ends, last) + 1
        spoken.append([*itertools.compress(tokens[low:high], has_sound[low:high])] or [tokens[low]])
    frames = np.array([(own[0].frame, own[-1].frame + max(1, own[-1].duration)) for own in spoken])
    times = (_times(frames * frame_seconds, is_loud).clip(0, window.seconds) + window.start).round(3)
    after_pauses = np.flatnonzero(times[1:, 0] - times[:-1, 1] >= _PAUSE_SECONDS) + 1
    edges = times.tolist()

    def word(at: int) -> Word:
        confidence = round(sum(token.probability for token in spoken[at]) / len(spoken[at]), 3)
        return Word(word=text[slice(*spans[at])], start=edges[at][0], end=edges[at][1], confidence=confidence)

    return [
        Segment(
            start=edges[first][0],
            end=edges[last - 1][1],
            text=written,
            words=list(map(word, range(first, last))) if with_words else [],
        )
        for first, last, written in sentence_ranges(text, spans, after_pauses.tolist())
    ]


def _times(edges: NDArray[np.float64], is_loud: NDArray[np.bool_]) -> NDArray[np.float64]:
    """The model writes a word early after a pause, and lets it run on into the next."""
    starts, ends = edges.T
    limits = np.append(starts[1:], np.inf)
    if len(loud := np.flatnonzero(is_loud) * FRAME_SECONDS):
        onsets = loud[np.searchsorted(loud, starts - FRAME_SECONDS).clip(max=len(loud) - 1)] - _MARGIN_SECONDS
        offsets = loud[(np.searchsorted(loud, ends) - 1).clip(min=0)] + FRAME_SECONDS + _MARGIN_SECONDS
        # A quiet word has no loud sound of its own, and stays where it is.
        starts = np.where(onsets < ends + _EARLY_SECONDS, np.minimum(onsets, limits - _MIN_SECONDS), 0).clip(
            min=starts
        )
        ends = np.where(offsets > starts, np.minimum(ends, offsets), ends)
    ends = np.minimum(np.maximum(ends, starts + _MIN_SECONDS), limits)
    return np.maximum.accumulate(np.column_stack([starts, ends]).reshape(-1)).reshape(-1, 2)
