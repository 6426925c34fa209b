"""Timing the written words of a text from the times of its phonemes.

A sentence's phonemes are not simply its words' in a row, since numbers are spelt out and short words merge. So each
word is also phonemised alone, and the two sequences are aligned.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from rapidfuzz.distance import Levenshtein

from speechfleet.contract.results import Segment, Word
from speechfleet.contract.script import Reading
from speechfleet.worker.text.lines import HYPHENATED
from speechfleet.worker.text.reading import Phonemes

_WORD = re.compile(rf"(?:{HYPHENATED.pattern}|\S)+")


@dataclass(frozen=True)
class WordSymbols:
    """A written word, and the range of its utterance's symbols that it covers."""

    word: str
    first: float
    last: float


def place_words(
    text: str,
    span: tuple[int, int],
    readings: Sequence[Reading],
    symbols: Sequence[str],
    read: Callable[[int, int], Phonemes],
    dehyphenate: Callable[[str], str],
) -> list[WordSymbols]:
    """Find each word of `span` among `symbols`. A token with no phonemes, such as a dash, joins the word beside it."""
    groups: list[list[str]] = []
    alone: list[str] = []
    starts = []
    leading = ""
    for match in _WORD.finditer(text, *span):
        word = dehyphenate(match[0])
        phonemes = read(*match.span()).symbols
        if phonemes:
            starts.append(len(alone) + next(at for at, each in enumerate(phonemes) if each.isalnum()))
            groups.append([leading + word])
            alone += [*phonemes, " "]
            leading = ""
        elif not groups:
            leading += f"{word} "
        elif any(each.start < match.start() < each.end for each in readings):
            # A custom pronunciation of several words gives all its symbols to the first, so the others share those.
            groups[-1].append(word)
        else:
            groups[-1][-1] += f" {word}"
    if not groups:
        return [WordSymbols(leading.strip(), 0, len(symbols))]
    blocks = [each for each in Levenshtein.opcodes(alone, list(symbols)) if each.src_end > each.src_start]
    known = [(each.src_start, each.dest_start) for each in blocks] + [(len(alone), len(symbols) + 1)]
    edges = [0, *np.interp(starts[1:], *np.transpose(known)).round().astype(int).tolist(), len(symbols)]
    placed = []
    for words, (first, last) in zip(groups, pairwise(np.minimum(edges, len(symbols)).tolist()), strict=True):
        letters = [at for at in range(first, last) if symbols[at].isalnum()] or [first]
        shares = np.linspace(letters[0], min(letters[-1] + 1, last), len(words) + 1).tolist()
        placed += [WordSymbols(word, *share) for word, share in zip(words, pairwise(shares), strict=True)]
    return placed


def time_words(placed: Sequence[WordSymbols], edges: Sequence[float], speaker: str) -> Segment:
    """A segment with each word's times. `edges` has each symbol's start time, followed by the last one's end."""
    times = (
        np.interp([(each.first, each.last) for each in placed], range(len(edges)), edges).round(3).tolist()
    )
    words = [
        Word(word=each.word, start=start, end=end, speaker=speaker)
        for each, (start, end) in zip(placed, times, strict=True)
    ]
    text = " ".join(each.word for each in placed)
    return Segment(start=words[0].start, end=words[-1].end, text=text, speaker=speaker, words=words)
