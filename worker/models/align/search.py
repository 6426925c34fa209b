"""Forced alignment of any length, in bounded memory.

Where the greedy transcript agrees with the text for a while, the text is anchored (pinned). Viterbi search runs between
the pins.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from rapidfuzz.distance import Levenshtein

from speechfleet.worker.models.align.emissions import MAX_COST, Emissions

#: A pin lies between two words, with this many agreeing letters on each side, and this many frames after the last.
_PIN_LETTERS, _PIN_FRAMES = 8, 500
#: Frames times states. A stretch with no pin that is larger is cut by the letters heard.
_MAX_CELLS = 20_000_000
#: What a frame of other speech costs between two words, and in a word that the model has no letters for.
_STRAY, _WILD = 3.0, 1.0


@dataclass(frozen=True)
class Placed:
    """A word's frames."""

    first: int
    last: int
    confidence: float


def align(words: Sequence[Sequence[int]], emissions: Emissions, silent: Sequence[int]) -> Iterator[Placed]:
    """Each word is its tokens, and may have none. `silent` has the blank, and any token for a space."""
    pins = [(0, 0), *_pins(words, emissions, silent), (len(words), len(emissions.tokens))]
    for (first_word, first), (last_word, last) in itertools.pairwise(pins):
        yield from _place(words[first_word:last_word], emissions, silent, first, last)


def _pins(
    words: Sequence[Sequence[int]], emissions: Emissions, silent: Sequence[int]
) -> Iterator[tuple[int, int]]:
    """A word's number, and a frame between it and the word before."""
    frames, heard = emissions.heard(silent)
    written, starts = [token for word in words for token in word], np.cumsum([0, *map(len, words)])
    latest = 0
    for run in Levenshtein.opcodes(written, heard.tolist(), score_hint=len(written) // 20):
        inside = np.searchsorted(starts, [run.src_start + _PIN_LETTERS, run.src_end - _PIN_LETTERS])
        for word in range(*inside) if run.tag == "equal" else ():
            # A letter's sound lasts a frame or two, so this is after the one and not after the other.
            before, after = frames[run.dest_start + starts[word] - run.src_start - 1 :][:2].tolist()
            if after - before > 3 and after >= latest + _PIN_FRAMES and words[word] and words[word - 1]:
                yield word, (latest := after - 1)


def _place(
    words: Sequence[Sequence[int]], emissions: Emissions, silent: Sequence[int], first: int, last: int
) -> Iterator[Placed]:
    needs = np.cumsum([0, *(2 * len(word) or 1 for word in words)])
    if len(words) > 1 and (last - first) * needs[-1] > _MAX_CELLS:
        half = len(words) // 2
        sounding = first + np.flatnonzero(~np.isin(emissions.tokens[first:last, 0], silent))
        share = needs[half] / needs[-1]
        cut = int(sounding[int(share * len(sounding))] if len(sounding) else first + share * (last - first))
        yield from _place(words[:half], emissions, silent, first, cut)
        yield from _place(words[half:], emissions, silent, cut, last)
    elif (last - first) * needs[-1] <= 4 * _MAX_CELLS and (
        found := _viterbi(words, emissions, silent, first, last)
    ):
        yield from found
    else:  # There are more letters than frames.
        edges = (first + needs * (last - first) // max(1, needs[-1])).tolist()
        yield from (Placed(start, end, 0) for start, end in itertools.pairwise(edges))


def _viterbi(
    words: Sequence[Sequence[int]], emissions: Emissions, silent: Sequence[int], first: int, last: int
) -> list[Placed] | None:
    # Every other state is a letter's. Before each stands one that may be skipped: a blank, or a gap between words.
    wanted, letters = np.unique([token for word in words for token in word or [-1]], return_inverse=True)
    quiet = emissions.of(np.array(silent), first, last).min(axis=1)
    table = np.column_stack([emissions.of(wanted, first, last), quiet, np.minimum(quiet, _STRAY)])
    table[:, np.flatnonzero(wanted == -1)] = np.where(quiet < _WILD, _WILD, _WILD / 2)[:, None]
    starts = np.cumsum([0, *(len(word) or 1 for word in words)])
    columns = np.full(2 * len(letters) + 1, len(wanted))
    columns[1::2], columns[2 * starts] = letters, len(wanted) + 1
    leaps = np.full(len(columns), np.inf, np.float32)
    leaps[3::2] = np.where(letters[1:] != letters[:-1], 0, np.inf)

    moves = np.zeros((last - first, len(columns)), np.int8)
    costs = np.full(len(columns) + 2, np.inf, np.float32)
    costs[2] = 0
    for frame, row in enumerate(table):
        stay, step, leap = costs[2:], costs[1:-1], costs[:-2] + leaps
        best = np.minimum(stay, step)
        moves[frame] = np.where(leap < best, 2, step < stay)
        costs[2:] = np.minimum(best, leap) + row[columns]
    state = len(columns) - 1 - int(costs[-2] < costs[-1])
    if not np.isfinite(costs[state + 2]):
        return None
    path = np.zeros(last - first, np.int64)
    for frame in reversed(range(last - first)):
        path[frame] = state
        state -= int(moves[frame, state])

    probabilities = np.exp(-np.minimum(table[np.arange(len(path)), columns[path]], MAX_COST))
    edges = np.searchsorted(path, np.arange(len(columns) + 1))
    sure = np.array(
        [probabilities[start:end].max() for start, end in zip(edges[1::2], edges[2::2], strict=False)]
    )
    return [
        Placed(
            first + int(edges[2 * start + 1]),
            first + int(edges[2 * end]),
            float(sure[start:end].mean()) * bool(word),
        )
        for word, (start, end) in zip(words, itertools.pairwise(starts), strict=True)
    ]
