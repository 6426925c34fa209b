"""Word times, from the decoder's cross-attention."""

import itertools
import re
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from speechfleet.contract.results import Segment, Word
from speechfleet.contract.words import word_spans
from speechfleet.worker.audio.samples import RATE, Samples, level
from speechfleet.worker.audio.windows import Window
from speechfleet.worker.models.whisper.vocabulary import SECONDS_PER_TIMESTAMP, Vocabulary

_STEP = round(SECONDS_PER_TIMESTAMP * RATE)
#: A word is drawn back from a quiet stretch this long, in steps. Shorter ones are stops inside words.
_PAUSE_STEPS = 8
#: Quiet is within this share of the way from the window's noise to its speech, in decibels.
_QUIET_SHARE = 0.35

#: `Engine.align`, for one window.
Align = Callable[[list[int], int], tuple[NDArray[np.int64], list[float]]]


def time_words(
    align: Align, vocabulary: Vocabulary, window: Window, segments: list[Segment], lead: int
) -> list[Segment]:
    """`window` is the encoded one, up to where the segments' speech ends. `lead` is the model's, in steps."""
    text = " " + " ".join(segment.text for segment in segments)
    tokens, offsets = vocabulary.encode_with_offsets(text)
    steps = max(1, len(window.samples) // _STEP)
    edges, probabilities = align(tokens, steps)
    edges = np.clip(edges + lead, 0, steps)
    # Several tokens may share a character, and one token may hold several words of a script without spaces.
    starts, firsts = np.unique([*(start for start, _ in offsets), len(text)], return_index=True)
    is_quiet = _quiet(window, steps)

    def timed(first: int, last: int) -> tuple[int, int, float]:
        own = [
            probability
            for probability, (start, end) in zip(probabilities, offsets, strict=True)
            if start < last and end > first
        ]
        spoken = first + len(re.sub(r"\W+$", "", text[first:last]) or text[first:last])
        start, end = (
            np.interp([first - (text[first - 1] == " "), spoken], starts, edges[firsts]).round().astype(int)
        )
        return *_sounding(int(start), int(end), is_quiet), float(np.mean(own)) if own else 0

    found, place, free = [], 1, 0
    for segment in segments:
        words = []
        for first, last in word_spans(segment.text):
            start, end, probability = timed(place + first, place + last)
            start = max(start, free)
            free = max(end, start + 1)
            begins, ends = (
                round(window.start + min(each, steps) * SECONDS_PER_TIMESTAMP, 3) for each in (start, free)
            )
            words.append(
                Word(word=segment.text[first:last], start=begins, end=ends, confidence=round(probability, 3))
            )
        found.append(Segment(start=words[0].start, end=words[-1].end, text=segment.text, words=words))
        place += len(segment.text) + 1
    return found


def read_attention(weights: Samples) -> NDArray[np.int64]:
    """From heads by tokens by steps, the step at which each token begins."""
    weights = weights / (weights.sum(axis=2, keepdims=True) + np.float32(1e-20))
    scores = weights.mean(axis=0)
    gained = np.pad(scores.cumsum(axis=1), ((0, 0), (1, 0)))
    # For each token and step, the best score of the tokens before it if it begins there, less what it then forgoes.
    openings, best = [], np.where(np.arange(gained.shape[1]) == 0, 0, -np.inf)
    for row in gained:
        openings.append(best - row)
        best = row + np.maximum.accumulate(openings[-1])
    edges = [gained.shape[1] - 1]
    for opening in reversed(openings):
        edges.append(int(opening[: edges[-1] + 1].argmax()))
    return np.array(edges[:0:-1])


def _quiet(window: Window, steps: int) -> NDArray[np.bool_]:
    frames = np.resize(level(window.samples), steps * _STEP).reshape(steps, _STEP)
    # The difference favours the weak, high consonants that words begin and end with.
    loudness = np.log(np.diff(frames).std(axis=1) + 1e-5)
    speech = np.percentile(loudness, 95)
    noise = max(np.percentile(loudness, 3), speech - 6)
    is_quiet: NDArray[np.bool_] = loudness < noise + _QUIET_SHARE * (speech - noise)
    for first, last in np.flatnonzero(np.diff(is_quiet, prepend=False, append=False)).reshape(-1, 2).tolist():
        is_quiet[first:last] = last - first >= _PAUSE_STEPS or first == 0 or last == steps
    return is_quiet


def _sounding(start: int, end: int, is_quiet: Sequence[bool] | NDArray[np.bool_]) -> tuple[int, int]:
    """The decoder assigns a pause to a neighbouring word, so the word is the longest sound within its span."""
    runs = [
        list(run) for quiet, run in itertools.groupby(range(start, end), is_quiet.__getitem__) if not quiet
    ]
    longest = max(reversed(runs), key=len, default=[start, end - 1])
    return longest[0], longest[-1] + 1
