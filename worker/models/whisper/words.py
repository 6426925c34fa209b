"""Word times, from the decoder's cross-attention."""

import bisect
import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from speechfleet.contract.results import Segment, Word
from speechfleet.contract.words import word_spans
from speechfleet.worker.audio.samples import FRAME, RATE, level
from speechfleet.worker.audio.windows import Window
from speechfleet.worker.models.whisper.engine import Alignment, KnownText
from speechfleet.worker.models.whisper.vocabulary import SECONDS_PER_TIMESTAMP, Vocabulary

#: The samples in one encoder position of 20 ms.
_POSITION_SAMPLES = round(SECONDS_PER_TIMESTAMP * RATE)
#: Quiet that lasts this many positions is a pause, which is trimmed from words. Shorter quiet is a stop consonant.
_MIN_PAUSE_POSITIONS = 8
#: Audio is quiet below this fraction of the way from the window's noise level to its speech level, in decibels.
_QUIET_FRACTION = 0.35


@dataclass(frozen=True)
class WordTiming:
    """The alignment of some segments' text to the audio between two times of the recording."""

    alignment: Alignment
    start: float
    end: float

    def window_in(self, whole: Window) -> Window:
        first, last = (round((time - whole.start) * RATE) / FRAME for time in (self.start, self.end))
        return whole.frames(round(first), math.ceil(last))


def known_text(
    vocabulary: Vocabulary, prompt: list[int], window: Window, segments: Sequence[Segment]
) -> KnownText:
    """What to align for `time_words`. `window` is the one that was encoded, up to where the segments' speech ends."""
    tokens, _ = vocabulary.encode_with_offsets(_text_of(segments))
    return KnownText(prompt, tokens, max(1, len(window.samples) // _POSITION_SAMPLES))


def time_words(
    alignment: Alignment, vocabulary: Vocabulary, window: Window, segments: Sequence[Segment], lead: int
) -> list[Segment]:
    """Add timed words to segments. `window` is the aligned audio, and `lead` is `Shape.attention_lead`."""
    text = _text_of(segments)
    _, offsets = vocabulary.encode_with_offsets(text)
    attention, probabilities = alignment.attention, alignment.probabilities
    positions = attention.shape[1]
    edges = _token_start_positions(attention)
    edges = np.clip(edges + lead, 0, positions)
    # Map character offsets to times, to interpolate between. Words need not begin at tokens: several tokens may share a
    # character, and in a script without spaces one token may hold several words.
    starts, firsts = np.unique([*(start for start, _ in offsets), len(text)], return_index=True)
    is_quiet = _quiet(window, positions).tolist()
    token_starts, token_ends = zip(*offsets, strict=True)

    def timed(first: int, last: int) -> tuple[int, int, float]:
        """The start and end positions and the mean probability of the word `text[first:last]`."""
        own = probabilities[bisect.bisect_right(token_ends, first) : bisect.bisect_left(token_starts, last)]
        # A word's time includes the space before it, but not the punctuation after it.
        spoken_first = first - 1 if text[first - 1] == " " else first
        spoken_last = first + len(re.sub(r"\W+$", "", text[first:last]) or text[first:last])
        start, end = np.interp([spoken_first, spoken_last], starts, edges[firsts]).round().astype(int)
        start, end = _trim_to_audio(int(start), int(end), is_quiet)
        return start, end, sum(own) / len(own) if own else 0

    found = []
    offset = 1  # The segment's offset in `text`.
    previous_end = 0  # The position at which the previous word ended.
    for segment in segments:
        words = []
        for first, last in word_spans(segment.text):
            start, end, probability = timed(offset + first, offset + last)
            start = max(start, previous_end)
            previous_end = max(end, start + 1)
            begins, ends = (
                round(window.start + min(each, positions) * SECONDS_PER_TIMESTAMP, 3)
                for each in (start, previous_end)
            )
            words.append(
                Word(word=segment.text[first:last], start=begins, end=ends, confidence=round(probability, 3))
            )
        found.append(
            segment.model_copy(update={"start": words[0].start, "end": words[-1].end, "words": words})
        )
        offset += len(segment.text) + 1
    return found


def _text_of(segments: Sequence[Segment]) -> str:
    return " " + " ".join(segment.text for segment in segments)


def _token_start_positions(attention: NDArray[np.floating[Any]]) -> NDArray[np.int64]:
    """The position at which each token begins, from `Alignment.attention`.

    Dynamic programming finds the monotonic alignment that collects the most attention.
    """
    cumulative = np.pad(attention.cumsum(axis=1, dtype=np.float32), ((0, 0), (1, 0)))
    # `openings[token][position]` is the best score of the earlier tokens if this one begins there, minus this token's
    # attention before that position.
    openings = []
    best = np.where(np.arange(cumulative.shape[1]) == 0, 0, -np.inf)
    for row in cumulative:
        openings.append(best - row)
        best = row + np.maximum.accumulate(openings[-1])
    edges = [cumulative.shape[1] - 1]
    for opening in reversed(openings):
        edges.append(int(opening[: edges[-1] + 1].argmax()))
    return np.array(edges[:0:-1])


def _quiet(window: Window, positions: int) -> NDArray[np.bool_]:
    """Whether each position lies in a pause."""
    samples = np.resize(level(window.samples), positions * _POSITION_SAMPLES)
    frames = samples.reshape(positions, _POSITION_SAMPLES)
    # Differencing the samples boosts the weak, high-pitched consonants that words begin and end with.
    loudness = np.log(np.diff(frames).std(axis=1) + 1e-5)
    speech = np.percentile(loudness, 95)
    noise = max(np.percentile(loudness, 3), speech - 6)
    is_quiet: NDArray[np.bool_] = loudness < noise + _QUIET_FRACTION * (speech - noise)
    for first, last in np.flatnonzero(np.diff(is_quiet, prepend=False, append=False)).reshape(-1, 2).tolist():
        is_quiet[first:last] = last - first >= _MIN_PAUSE_POSITIONS or first == 0 or last == positions
    return is_quiet


def _trim_to_audio(start: int, end: int, is_quiet: Sequence[bool]) -> tuple[int, int]:
    """Trim a word to its longest run of positions that aren't quiet, since alignment counts pauses as part of words."""
    spans = [
        list(span) for quiet, span in itertools.groupby(range(start, end), is_quiet.__getitem__) if not quiet
    ]
    longest = max(reversed(spans), key=len, default=[start, end - 1])
    return longest[0], longest[-1] + 1
