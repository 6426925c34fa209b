"""From a window's tokens to words and segments on the recording's clock."""

import bisect
import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from speechfleet.contract.results import Segment, Word
from speechfleet.contract.words import word_spans
from speechfleet.worker.audio.windows import FRAME_SECONDS, Window
from speechfleet.worker.models.parakeet.engine import EmittedToken
from speechfleet.worker.models.parakeet.vocabulary import is_spoken
from speechfleet.worker.models.recognition.segments import sentence_ranges

_PAUSE_SECONDS = 1.0
#: A word that was emitted in a pause moves to the next loud frame, if that comes within this time of the word's end.
_MAX_EARLY_SECONDS = 0.3
#: A word's times are trimmed to its loud frames, plus this margin.
_MARGIN_SECONDS = 0.06
_MIN_WORD_SECONDS = 0.05


def to_segments(
    tokens: Sequence[EmittedToken],
    texts: Sequence[str],
    window: Window,
    frame_seconds: float,
    is_loud: NDArray[np.bool_],
    *,
    with_words: bool = True,
) -> list[Segment]:
    """Build segments, each of which ends with a sentence or at a pause. `texts` has the text that each token adds."""
    # Punctuation doesn't count towards a word's times, since it is emitted in the pause after the word.
    is_spoken_token = list(map(is_spoken, texts))
    if not any(is_spoken_token):
        return []
    text = "".join(texts)
    ends = list(itertools.accumulate(map(len, texts)))
    spans = word_spans(text)
    word_tokens = []
    for first, last in spans:
        low, high = bisect.bisect_right(ends, first), bisect.bisect_left(ends, last) + 1
        own = list(itertools.compress(tokens[low:high], is_spoken_token[low:high]))
        word_tokens.append(own or [tokens[low]])
    frames = np.array([(own[0].frame, own[-1].frame + max(1, own[-1].duration)) for own in word_tokens])
    times = (_trim_times(frames * frame_seconds, is_loud).clip(0, window.seconds) + window.start).round(3)
    after_pauses = np.flatnonzero(times[1:, 0] - times[:-1, 1] >= _PAUSE_SECONDS) + 1
    edges = times.tolist()

    def word(at: int) -> Word:
        confidence = round(sum(token.probability for token in word_tokens[at]) / len(word_tokens[at]), 3)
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


def _trim_times(edges: NDArray[np.float64], is_loud: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Trim words' start and end times to their loud frames.

    The model starts a word too early after a pause, and lets it run on into the following pause.
    """
    starts, ends = edges.T
    limits = np.append(starts[1:], np.inf)
    loud = np.flatnonzero(is_loud) * FRAME_SECONDS
    if len(loud):
        onsets = loud[np.searchsorted(loud, starts - FRAME_SECONDS).clip(max=len(loud) - 1)] - _MARGIN_SECONDS
        offsets = loud[(np.searchsorted(loud, ends) - 1).clip(min=0)] + FRAME_SECONDS + _MARGIN_SECONDS
        # A word with no loud frame in it or soon after it was spoken quietly, so its start is not moved.
        has_onset = onsets < ends + _MAX_EARLY_SECONDS
        starts = np.where(has_onset, np.minimum(onsets, limits - _MIN_WORD_SECONDS), 0).clip(min=starts)
        ends = np.where(offsets > starts, np.minimum(ends, offsets), ends)
    ends = np.minimum(np.maximum(ends, starts + _MIN_WORD_SECONDS), limits)
    return np.maximum.accumulate(np.column_stack([starts, ends]).reshape(-1)).reshape(-1, 2)
