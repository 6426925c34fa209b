"""A transcript as one series of timed words, in the order in which subtitles show them."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache
from typing import Any

from speechfleet.client.formats.cue_times import MAX_DURATION
from speechfleet.contract.results import Segment
from speechfleet.contract.words import Span, ends_clause, ends_sentence, join_texts, locate, word_spans

#: A pause of this many milliseconds is as good a place to cut as a comma.
_CLAUSE_PAUSE = 333
#: When people speak at once they are shown in turn, each for a clause or at most this many milliseconds.
_MAX_TURN_IN_OVERLAP = 2500
_SLOWEST_WORD_SECONDS = 1
#: BudouX's phrase-breaking models, each with a pattern for the characters of its script.
_SCRIPTS = {
    "japanese": r"[\u3040-\u30ff]",
    "thai": r"[\u0e00-\u0e7f]",
    "simplified_chinese": r"[\u3400-\u9fff]",
}


class Boundary(Enum):
    """What ends with a chunk."""

    LABEL = auto()
    WORD = auto()
    CLAUSE = auto()
    SENTENCE = auto()
    SEGMENT = auto()


@dataclass(frozen=True, slots=True)
class Chunk:
    """The smallest text that a cut keeps whole: a word, or as much of a long word as fits a line."""

    text: str
    #: The space that comes before the chunk, or an empty string.
    gap: str
    #: Its start and end are in milliseconds.
    start: int
    end: int
    speaker: str | None
    boundary: Boundary
    #: Whether the times are estimates, because the segment has no word times.
    is_estimated: bool


def make_chunks(segments: Sequence[Segment], width: float, *, labelled: bool) -> list[Chunk]:
    """No chunk is longer than `width`. With `labelled`, each new speaker's name comes before their words."""
    chunks: list[Chunk] = []
    for clause in _clauses_in_order(segments, width):
        first = clause[0]
        if labelled and first.speaker and not (chunks and chunks[-1].speaker == first.speaker):
            label = _chunks(Segment(start=0, end=0, text=f"{first.speaker}:"), width)
            untimed = replace(first, end=first.start, boundary=Boundary.LABEL)
            chunks += [replace(untimed, text=each.text, gap=each.gap) for each in label]
            clause[0] = replace(first, gap=" ")
        chunks += clause
    return chunks


def _clauses_in_order(segments: Sequence[Segment], width: float) -> list[list[Chunk]]:
    """Each speaker's words keep their order, even if their times don't. Speakers who overlap alternate."""
    by_speaker: defaultdict[str | None, list[Chunk]] = defaultdict(list)
    for segment in sorted(segments, key=lambda each: each.start):
        own = by_speaker[segment.speaker]
        chunks = _chunks(segment, width)
        if own and chunks and " " in join_texts([own[-1].text, chunks[0].text]):
            chunks[0] = replace(chunks[0], gap=" ")
        own += chunks
    clauses = []
    for own in by_speaker.values():
        latest_start = 0
        for clause in _clauses(own):
            latest_start = max(latest_start, clause[0].start)
            clauses.append((latest_start, clause))
    return [clause for _, clause in sorted(clauses, key=lambda each: each[0])]


def _clauses(chunks: Sequence[Chunk]) -> Iterator[list[Chunk]]:
    """Cut at every clause's end, and cut a long clause into equal shares."""
    ends = (index for index, chunk in enumerate(chunks, start=1) if chunk.boundary != Boundary.WORD)
    for first, until in itertools.pairwise([0, *ends]):
        shares = 1 + max(0, chunks[until - 1].end - chunks[first].start) // _MAX_TURN_IN_OVERLAP
        size = math.ceil((until - first) / shares)
        for index in range(first, until, size):
            yield list(chunks[index : min(index + size, until)])


def _chunks(segment: Segment, width: float) -> list[Chunk]:
    """A segment's text as timed chunks. Where word times are missing, time is spread evenly over the characters."""
    text = " ".join(segment.text.split())
    words = segment.words or []
    located = locate([each.word for each in words], text)
    spans = located or word_spans(text)
    if located:
        times = [(each.start, each.end) for each in words]
    else:
        # A few words in a long segment would each get a cue of their own, so they are put at its start.
        seconds = min(
            segment.end - segment.start, max(MAX_DURATION / 1000, _SLOWEST_WORD_SECONDS * len(spans))
        )
        char_seconds = max(0, seconds) / (len(text) or 1)
        times = [
            (segment.start + char_seconds * first, segment.start + char_seconds * last)
            for first, last in spans
        ]
    timed = list(_within_width(_join_phrases(text, spans, times, width), width))
    chunks = []
    for ((first, last), start, end), following in itertools.zip_longest(timed, timed[1:]):
        gap = " " if first and text[first - 1] == " " else ""
        boundary = _boundary(text[first:last], following[1] - end) if following else Boundary.SEGMENT
        chunks.append(Chunk(text[first:last], gap, start, end, segment.speaker, boundary, not located))
    return chunks


def _boundary(word: str, pause: int) -> Boundary:
    if not word[-1].isalnum() and ends_sentence(word):
        return Boundary.SENTENCE
    return Boundary.CLAUSE if pause >= _CLAUSE_PAUSE or ends_clause(word) else Boundary.WORD


def _within_width(
    words: Sequence[tuple[Span, tuple[float, float]]], width: float
) -> Iterator[tuple[Span, int, int]]:
    """Cut each word that is longer than a line. Yields spans, with their start and end in milliseconds."""
    for (first, last), (start, end) in words:
        step = int(min(width, last - first))
        char_seconds = max(0, end - start) / (last - first)
        for index in range(first, last, step):
            until = min(index + step, last)
            begins, ends = start + char_seconds * (index - first), start + char_seconds * (until - first)
            yield (index, until), round(1000 * begins), round(1000 * ends)


def _join_phrases(
    text: str, spans: Sequence[Span], times: Sequence[tuple[float, float]], width: float
) -> list[tuple[Span, tuple[float, float]]]:
    """In a script without spaces, each character is timed alone. Join a phrase's characters if they fit a line."""
    script = next((name for name, letters in _SCRIPTS.items() if re.search(letters, text)), None)
    if script is None:
        return list(zip(spans, times, strict=True))
    phrase_starts = {0, *itertools.accumulate(map(len, _phrase_parser(script).parse(text)))}
    phrases: list[list[int]] = []
    for index, (first_char, _) in enumerate(spans):
        if not index or first_char in phrase_starts or spans[index - 1][1] != first_char:
            phrases.append([])
        phrases[-1].append(index)
    joined = []
    for phrase in phrases:
        first, last = phrase[0], phrase[-1]
        if spans[last][1] - spans[first][0] <= width:
            joined.append(((spans[first][0], spans[last][1]), (times[first][0], times[last][1])))
        else:
            joined += [(spans[index], times[index]) for index in phrase]
    return joined


@cache
def _phrase_parser(script: str) -> Any:
    import budoux

    return getattr(budoux, f"load_default_{script}_parser")()
