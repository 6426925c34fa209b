"""Grouping timed words into a segment for each sentence."""

import bisect
import itertools
from collections.abc import Collection, Iterator, Sequence

from speechfleet.contract.results import Segment, Word
from speechfleet.worker.text.sentences import Break, Cut, cuts

_MAX_SEGMENT_CHARACTERS = 300


def sentence_segments(
    text: str, spans: Sequence[tuple[int, int]], words: Sequence[Word], apart: Collection[int] = ()
) -> Iterator[Segment]:
    """Yield a segment for each sentence of `text`, also starting a new one at each word index in `apart`.

    `spans` has each word's character range in `text`.
    """
    for first, last, written in sentence_ranges(text, spans, apart):
        yield Segment(
            start=words[first].start, end=words[last - 1].end, text=written, words=list(words[first:last])
        )


def sentence_ranges(
    text: str, spans: Sequence[tuple[int, int]], apart: Collection[int]
) -> Iterator[tuple[int, int, str]]:
    """Yield each segment's first word index, the index after its last word, and its text."""
    ends = cuts(text, 0, Cut(len(text), Break.SENTENCE), _MAX_SEGMENT_CHARACTERS)
    firsts = {bisect.bisect_left(spans, (cut.at,)) for cut in ends}
    firsts.update(index for index in apart if index < len(spans))
    for first, last in itertools.pairwise(sorted({0, *firsts, len(spans)})):
        yield first, last, " ".join(text[spans[first][0] : spans[last - 1][1]].split())
