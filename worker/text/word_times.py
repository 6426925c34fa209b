"""Timing the text's own words by their phonemes.

A sentence's phonemes are not its words' in a row: numbers are spelt out, and short words run together. So each word is
also read alone, and the two readings are aligned.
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
class Placed:
    """A word of the text, and where it lies among its utterance's symbols."""

    word: str
    first: float
    last: float


def place_words(
    text: str,
    span: tuple[int, int],
    readings: Sequence[Reading],
    symbols: Sequence[str],
    read: Callable[[int, int], Phonemes],
    shown: Callable[[str], str],
) -> list[Placed]:
    """What has no sound, such as a dash, joins the word beside it."""
    groups: list[list[str]] = []
    alone: list[str] = []
    starts, waiting = [], ""
    for found in _WORD.finditer(text, *span):
        word, own = shown(found[0]), read(*found.span()).symbols
        if own:
            starts.append(len(alone) + next(at for at, each in enumerate(own) if each.isalnum()))
            groups.append([waiting + word])
            alone, waiting = [*alone, *own, " "], ""
        elif not groups:
            waiting += f"{word} "
        elif any(each.start < found.start() < each.end for each in readings):
            groups[-1].append(word)
        else:
            groups[-1][-1] += f" {word}"
    if not groups:
        return [Placed(waiting.strip(), 0, len(symbols))]
    blocks = [each for each in Levenshtein.opcodes(alone, list(symbols)) if each.src_end > each.src_start]
    known = [(each.src_start, each.dest_start) for each in blocks] + [(len(alone), len(symbols) + 1)]
    edges = [0, *np.interp(starts[1:], *np.transpose(known)).round().astype(int).tolist(), len(symbols)]
    placed = []
    for words, (first, last) in zip(groups, pairwise(np.minimum(edges, len(symbols)).tolist()), strict=True):
        sounding = [at for at in range(first, last) if symbols[at].isalnum()] or [first]
        shares = np.linspace(sounding[0], min(sounding[-1] + 1, last), len(words) + 1).tolist()
        placed += [Placed(word, *share) for word, share in zip(words, pairwise(shares), strict=True)]
    return placed


def time_words(placed: Sequence[Placed], edges: Sequence[float], speaker: str) -> Segment:
    """`edges` has the time at which each symbol starts, and then the last one's end."""
    times = (
        np.interp([(each.first, each.last) for each in placed], range(len(edges)), edges).round(3).tolist()
    )
    words = [
        Word(word=each.word, start=start, end=end, speaker=speaker)
        for each, (start, end) in zip(placed, times, strict=True)
    ]
    text = " ".join(each.word for each in placed)
    return Segment(start=words[0].start, end=words[-1].end, text=text, speaker=speaker, words=words)
