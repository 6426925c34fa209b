"""From a window's tokens to words and segments on the recording's clock."""

import bisect
import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from speechfleet.contract.results import Segment, Word
from speechfleet.contract.words import word_spans
from speechfleet.worker.audio.windows import FRAME_SECONDS, Window
from speechfleet.worker.units.attribution import split_between
from speechfleet.worker.units.parakeet.engine import Token
from speechfleet.worker.units.segments import sentence_segments

_PAUSE_SECONDS = 1.0
#: How long before its sound a word may have been written, and ended.
_EARLY_SECONDS = 0.3
#: A word is drawn back from silence to within this of its loud sound, but keeps this length.
_MARGIN_SECONDS, _LEAST_SECONDS = 0.06, 0.05


def to_segments(
    tokens: Sequence[Token],
    texts: Sequence[str],
    window: Window,
    frame_seconds: float,
    is_loud: NDArray[np.bool_],
) -> list[Segment]:
    """`texts` has what each token adds. A segment ends with a sentence, or at a pause."""
    text, ends = "".join(texts), list(itertools.accumulate(map(len, texts)))
    if not any(character.isalnum() for character in text):
        return []
    spans, frames, confidences = word_spans(text), [], []
    for first, last in spans:
        own = range(bisect.bisect_right(ends, first), bisect.bisect_left(ends, last) + 1)
        # Punctuation is written in the pause after its word, and has no sound.
        spoken = [tokens[at] for at in own if any(character.isalnum() for character in texts[at])] or [
            tokens[own[0]]
        ]
        frames.append((spoken[0].frame, spoken[-1].frame + max(1, spoken[-1].duration)))
        confidences.append(round(sum(token.probability for token in spoken) / len(spoken), 3))
    times = _times(np.array(frames) * frame_seconds, is_loud).clip(0, window.seconds) + window.start
    words = [
        Word(word=text[first:last], start=start, end=end, confidence=confidence)
        for (first, last), (start, end), confidence in zip(
            spans, times.round(3).tolist(), confidences, strict=True
        )
    ]
    return [
        each
        for sentence in sentence_segments(text, spans, words)
        for each in split_between(sentence, lambda one, other: other.start - one.end >= _PAUSE_SECONDS)
    ]


def _times(edges: NDArray[np.float64], is_loud: NDArray[np.bool_]) -> NDArray[np.float64]:
    """The model writes a word early after a pause, and lets it run on into the next."""
    starts, ends = edges.T
    limits = np.append(starts[1:], np.inf)
    if len(loud := np.flatnonzero(is_loud) * FRAME_SECONDS):
        onsets = loud[np.searchsorted(loud, starts - FRAME_SECONDS).clip(max=len(loud) - 1)] - _MARGIN_SECONDS
        offsets = loud[(np.searchsorted(loud, ends) - 1).clip(min=0)] + FRAME_SECONDS + _MARGIN_SECONDS
        # A quiet word has no loud sound of its own, and stays where it is.
        starts = np.where(
            onsets < ends + _EARLY_SECONDS, np.minimum(onsets, limits - _LEAST_SECONDS), 0
        ).clip(min=starts)
        ends = np.where(offsets > starts, np.minimum(ends, offsets), ends)
    ends = np.minimum(np.maximum(ends, starts + _LEAST_SECONDS), limits)
    return np.maximum.accumulate(np.column_stack([starts, ends]).reshape(-1)).reshape(-1, 2)
