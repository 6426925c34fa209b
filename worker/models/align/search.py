"""Forced alignment of any length, in bounded memory.

The text is anchored to the audio where the greedy transcript agrees with it, and Viterbi search runs between anchors.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from rapidfuzz.distance import Levenshtein

from speechfleet.worker.models.align.emissions import MAX_COST, Emissions

#: An anchor pins a boundary between two words to a frame, which splits the search. This many letters on each side of
#: the boundary must match the greedy transcript.
_ANCHOR_LETTERS = 8
#: Anchors are at least this many frames apart.
_MIN_ANCHOR_GAP_FRAMES = 500
#: The max size of a Viterbi table, as frames times states. A larger search is split in two.
_MAX_CELLS = 20_000_000
#: The max cost of a frame between two words, so that the search can pass over speech that the text lacks.
_EXTRA_SPEECH_COST = 3.0
#: A word that the model has no letters for is aligned as a wildcard, which costs this much for each silent frame. A
#: frame of speech costs half as much, so that the word is drawn to speech.
_WILDCARD_COST = 1.0


@dataclass(frozen=True)
class WordFrames:
    """The frames that a word is aligned to, from `first` up to `last`."""

    first: int
    last: int
    confidence: float


def align(
    words: Sequence[Sequence[int]], emissions: Emissions, blanks: Sequence[int]
) -> Iterator[WordFrames]:
    """Yield each word's frames. A word is a list of tokens, which may be empty. `blanks` spell no letter."""
    anchors = [(0, 0), *_find_anchors(words, emissions, blanks), (len(words), len(emissions.tokens))]
    for (first_word, first), (last_word, last) in itertools.pairwise(anchors):
        yield from _align_between(words[first_word:last_word], emissions, blanks, first, last)


def _find_anchors(
    words: Sequence[Sequence[int]], emissions: Emissions, blanks: Sequence[int]
) -> Iterator[tuple[int, int]]:
    """Yield each anchor as a word's index, and a frame between that word and the one before."""
    frames, recognized = emissions.greedy_decode(blanks)
    written = [token for word in words for token in word]
    starts = np.cumsum([0, *map(len, words)])
    latest = 0
    for match in Levenshtein.opcodes(written, recognized.tolist(), score_hint=len(written) // 20):
        if match.tag != "equal":
            continue
        inside = np.searchsorted(starts, [match.src_start + _ANCHOR_LETTERS, match.src_end - _ANCHOR_LETTERS])
        for word in range(*inside):
            # CTC emits a letter for a frame or two, so put an anchor only where two words are over three frames apart.
            before, after = frames[match.dest_start + starts[word] - match.src_start - 1 :][:2].tolist()
            is_far_enough = after >= latest + _MIN_ANCHOR_GAP_FRAMES
            if after - before > 3 and is_far_enough and words[word] and words[word - 1]:
                latest = after - 1
                yield word, latest


def _align_between(
    words: Sequence[Sequence[int]], emissions: Emissions, blanks: Sequence[int], first: int, last: int
) -> Iterator[WordFrames]:
    states = np.cumsum([0, *(2 * len(word) or 1 for word in words)])
    cells = (last - first) * states[-1]
    if len(words) > 1 and cells > _MAX_CELLS:
        # The search is too large and has no anchor, so halve the words, and divide the frames that have letters between
        # the halves in proportion to their lengths.
        half = len(words) // 2
        letter_frames = first + np.flatnonzero(~np.isin(emissions.tokens[first:last, 0], blanks))
        share = states[half] / states[-1]
        cut = int(
            letter_frames[int(share * len(letter_frames))]
            if len(letter_frames)
            else first + share * (last - first)
        )
        yield from _align_between(words[:half], emissions, blanks, first, cut)
        yield from _align_between(words[half:], emissions, blanks, cut, last)
    elif cells <= 4 * _MAX_CELLS and (found := _viterbi(words, emissions, blanks, first, last)):
        yield from found
    else:
        # No path fits, as when there are more letters than frames. Spread the words evenly, with zero confidence.
        edges = (first + states * (last - first) // max(1, states[-1])).tolist()
        yield from (WordFrames(start, end, 0) for start, end in itertools.pairwise(edges))


def _viterbi(
    words: Sequence[Sequence[int]], emissions: Emissions, blanks: Sequence[int], first: int, last: int
) -> list[WordFrames] | None:
    """The best CTC path for `words` through the frames from `first` up to `last`, or None if no path fits."""
    # Odd states are letters. Even states may be skipped, and are a blank or the gap between two words.
    # The token -1 is a wildcard, for a word that the model can't spell.
    wanted, letters = np.unique([token for word in words for token in word or [-1]], return_inverse=True)
    blank_costs = emissions.costs_of(np.array(blanks), first, last).min(axis=1)
    gap_costs = np.minimum(blank_costs, _EXTRA_SPEECH_COST)
    table = np.column_stack([emissions.costs_of(wanted, first, last), blank_costs, gap_costs])
    table[:, np.flatnonzero(wanted == -1)] = np.where(
        blank_costs < _WILDCARD_COST, _WILDCARD_COST, _WILDCARD_COST / 2
    )[:, None]
    starts = np.cumsum([0, *(len(word) or 1 for word in words)])
    columns = np.full(2 * len(letters) + 1, len(wanted))
    columns[1::2] = letters
    columns[2 * starts] = len(wanted) + 1
    skip_costs = np.full(len(columns), np.inf, np.float32)
    skip_costs[3::2] = np.where(letters[1:] != letters[:-1], 0, np.inf)

    moves = np.zeros((last - first, len(columns)), np.int8)
    costs = np.full(len(columns) + 2, np.inf, np.float32)
    costs[2] = 0
    for frame, row in enumerate(table):
        stay, advance, skip = costs[2:], costs[1:-1], costs[:-2] + skip_costs
        best = np.minimum(stay, advance)
        moves[frame] = np.where(skip < best, 2, advance < stay)
        costs[2:] = np.minimum(best, skip) + row[columns]
    state = len(columns) - 1 - int(costs[-2] < costs[-1])
    if not np.isfinite(costs[state + 2]):
        return None
    path = np.zeros(last - first, np.int64)
    for frame in reversed(range(last - first)):
        path[frame] = state
        state -= int(moves[frame, state])

    probabilities = np.exp(-np.minimum(table[np.arange(len(path)), columns[path]], MAX_COST))
    edges = np.searchsorted(path, np.arange(len(columns) + 1))
    peaks = np.array(
        [probabilities[start:end].max() for start, end in zip(edges[1::2], edges[2::2], strict=False)]
    )
    return [
        WordFrames(
            first + int(edges[2 * start + 1]),
            first + int(edges[2 * end]),
            float(peaks[start:end].mean()) if word else 0.0,
        )
        for word, (start, end) in zip(words, itertools.pairwise(starts), strict=True)
    ]
