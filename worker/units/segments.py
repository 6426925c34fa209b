"""Grouping timed words into a segment for each sentence."""

import bisect
import itertools
from collections.abc import Collection, Iterator, Sequence

from speechfleet.contract.results import Segment, Word
from speechfleet.worker.text.sentences import Break, Cut, cuts

_SEGMENT_CHARACTERS = 300


def sentence_segments(
    text: str, spans: Sequence[tuple[int, int]], words: Sequence[Word], apart: Collection[int] = ()
) -> Iterator[Segment]:
    """`spans` has each word's place in the text. A segment also begins at each word whose number is in `apart`."""
    ends = [cut.at for cut in cuts(text, 0, Cut(len(text), Break.SENTENCE), _SEGMENT_CHARACTERS)]
    ends = sorted([*ends, *(spans[at][0] for at in apart if at < len(spans))]) if apart else ends
    for _, run in itertools.groupby(range(len(words)), lambda at: bisect.bisect_right(ends, spans[at][0])):
        own = list(run)
        written = " ".join(text[spans[own[0]][0] : spans[own[-1]][1]].split())
        yield Segment(
            start=words[own[0]].start, end=words[own[-1]].end, text=written, words=[words[at] for at in own]
        )
