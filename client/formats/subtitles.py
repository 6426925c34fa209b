"""Cutting a transcript into cues that fit a screen."""

import bisect
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from speechfleet.contract.results import Segment
from speechfleet.contract.words import Span, locate, word_spans

_MAX_CUE_SECONDS = 7
#: Even with no limit on its lines, a cue is bounded, so that the time to cut a text stays proportional to its length.
_MAX_CUE_CHUNKS = 300
#: A pause this long always ends a cue. A pause a third as long is as good a place to cut as a comma.
_PAUSE_SECONDS = 1.0
#: How long a cue stays on screen even when the next is already due, as when two people speak at once.
_MIN_CUE_MILLISECONDS = 700
# The costs whose sum `_cheapest_cuts` minimises. A cut at a sentence's end has a negative cost that outweighs the extra
# cue's, so sentences tend to get cues of their own.
_CUE_COST = 2.0
_SENTENCE_CUT_COST = -2.5
_CLAUSE_CUT_COST = 0.5
_OTHER_CUT_COST = 5.0
_CLOSING_MARKS = r"[\"'”’»)\]」』）]*$"
_SENTENCE_END = rf"[.!?…。！？؟।]{_CLOSING_MARKS}"
_CLAUSE_END = rf"[,;:—–，、；：،]{_CLOSING_MARKS}"
_ABBREVIATION = r"([A-Z][a-z]{0,2}\.)+"
#: BudouX's phrase-breaking models, each with a pattern for the characters of its script.
_SCRIPTS = {
    "japanese": r"[\u3040-\u30ff]",
    "thai": r"[\u0e00-\u0e7f]",
    "simplified_chinese": r"[\u3400-\u9fff]",
}


@dataclass(frozen=True)
class Cue:
    #: A cue's start and end are in milliseconds.
    start: int
    end: int
    speaker: str | None
    lines: list[str]


@dataclass(frozen=True)
class _Chunk:
    """The smallest text that a cut keeps whole: a word, or as much of a long word as fits a line."""

    text: str
    start: float
    end: float
    #: The space that comes before the chunk, or an empty string.
    gap: str


def make_cues(segments: Sequence[Segment], width: float, height: float, *, labelled: bool) -> list[Cue]:
    """Cues of up to `height` lines of `width` characters. With `labelled`, a new speaker's name begins the text."""
    starts = sorted(segment.start for segment in segments)
    groups: list[tuple[Sequence[_Chunk], Segment]] = []
    for segment in segments:
        for chunks in _split_at_interruptions(segment, _chunks(segment, width), starts):
            groups += [(group, segment) for group in _cut(chunks, segment, width, height)]
    cues = []
    last_speaker = None
    for group, segment in sorted(groups, key=lambda each: each[0][0].start):
        final_groups = [group]
        if labelled and segment.speaker not in (None, last_speaker):
            # The speaker's name takes up room in the cue, so the cue's words are split again with the name in front.
            label = Segment(start=group[0].start, end=group[0].start, text=f"{segment.speaker}:")
            with_label = [*_chunks(label, width), replace(group[0], gap=" "), *group[1:]]
            final_groups = _cut(with_label, segment, width, height)
        cues += [_cue(each, segment.speaker, width) for each in final_groups]
        last_speaker = segment.speaker
    return list(_without_overlaps(cues))


def _cue(chunks: Sequence[_Chunk], speaker: str | None, width: float) -> Cue:
    start, end = round(1000 * chunks[0].start), round(1000 * chunks[-1].end)
    # A cue that holds only a speaker's name, because no word fits beside it, has no duration and must be given one.
    if end <= start:
        end = start + _MIN_CUE_MILLISECONDS
    return Cue(start, end, speaker, _lines(chunks, width))


def _split_at_interruptions(
    segment: Segment, chunks: list[_Chunk], starts: Sequence[float]
) -> Iterator[list[_Chunk]]:
    """Cut a segment's words wherever another segment begins, so that its cues can resume after the interruption."""
    own_index = bisect.bisect_right(starts, segment.start)
    for _, group in itertools.groupby(
        chunks, lambda chunk: max(own_index, bisect.bisect_left(starts, chunk.start))
    ):
        yield list(group)


def _cut(chunks: Sequence[_Chunk], segment: Segment, width: float, height: float) -> list[Sequence[_Chunk]]:
    """Cut words into cues. Without word times, cut only text that doesn't fit, since the cuts' times are guesses."""
    if segment.words:
        return _cheapest_cuts(chunks, width, height, _MAX_CUE_SECONDS)
    if len(chunks) <= _MAX_CUE_CHUNKS and _count_lines(chunks, width) <= height:
        return [chunks]
    return _cheapest_cuts(chunks, width, height, math.inf)


def _without_overlaps(ordered: Sequence[Cue]) -> Iterator[Cue]:
    """Shorten and delay overlapping cues, as when two people speak at once, while leaving each time to be read."""
    last_end = 0
    for cue, following in itertools.zip_longest(ordered, ordered[1:]):
        length = cue.end - cue.start
        min_length = max(min(length, _MIN_CUE_MILLISECONDS), length // 2)
        start = max(cue.start, last_end)
        wanted_end = min(cue.end, following.start) if following else cue.end
        last_end = max(start + min_length, wanted_end)
        yield replace(cue, start=start, end=last_end)


def _chunks(segment: Segment, width: float) -> list[_Chunk]:
    """A segment's text as timed chunks. Where word times are missing, time is spread evenly over the characters."""
    text = " ".join(segment.text.split())
    words = segment.words or []
    if spans := locate([each.word for each in words], text):
        times = [(each.start, each.end) for each in words]
    else:
        spans = word_spans(text)
        char_seconds = max(0, segment.end - segment.start) / (len(text) or 1)
        times = [
            (segment.start + char_seconds * first, segment.start + char_seconds * last)
            for first, last in spans
        ]
    chunks = []
    for (first, last), (start, end) in _join_phrases(text, spans, times, width):
        chunk_chars = int(min(width, last - first))
        char_seconds = (end - start) / (last - first)
        for index in range(first, last, chunk_chars):
            until = min(index + chunk_chars, last)
            gap = " " if index and text[index - 1] == " " else ""
            chunk_start = start + char_seconds * (index - first)
            chunk_end = start + char_seconds * (until - first)
            chunks.append(_Chunk(text[index:until], chunk_start, chunk_end, gap))
    return chunks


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


def _cheapest_cuts(
    chunks: Sequence[_Chunk], width: float, height: float, max_seconds: float
) -> list[Sequence[_Chunk]]:
    """Group chunks into cues at the lowest total cost, by dynamic programming."""
    # `best[n]` has the lowest cost for the first n chunks, and the index at which the last of their cues starts.
    best: list[tuple[float, int]] = [(0, 0)] + [(math.inf, 0)] * len(chunks)
    cut_costs = [_cut_cost(chunks, last + 1) for last in range(len(chunks))]
    for first in range(len(chunks)):
        candidates = chunks[first : first + _MAX_CUE_CHUNKS]
        for last, (lines, used) in enumerate(_wrap(iter(candidates), width), first):
            seconds = chunks[last].end - chunks[first].start
            if last > first and (
                lines > height
                or seconds > max_seconds
                or chunks[last].start - chunks[last - 1].end >= _PAUSE_SECONDS
            ):
                break
            # `fill` is the share of a cue's time or space that is used. Squaring it in the cost favours cues of similar
            # size, so that no word is left on its own.
            fill = max(seconds / max_seconds, (lines - 1 + used / width) / height)
            cost = best[first][0] + _CUE_COST + cut_costs[last] + 2 * fill**2 + 0.25 / max(seconds, 0.1)
            best[last + 1] = min(best[last + 1], (cost, first))
    groups = []
    end = len(chunks)
    while end:
        groups.append(chunks[best[end][1] : end])
        end = best[end][1]
    return groups[::-1]


def _lines(chunks: Sequence[_Chunk], width: float) -> list[str]:
    """Break a cue into the fewest lines, of similar length, and at punctuation where some is near."""
    count = _count_lines(chunks, width)
    if count == 1:
        return [_join(chunks)]
    even_length = len(_join(chunks)) / count
    fitting = itertools.takewhile(lambda index: len(_join(chunks[:index])) <= width, range(1, len(chunks)))
    cut = min(
        (index for index in fitting if _count_lines(chunks[index:], width) < count),
        key=lambda index: (
            max(0, _cut_cost(chunks, index)) + 10 * abs(len(_join(chunks[:index])) / even_length - 1)
        ),
    )
    return [_join(chunks[:cut]), *_lines(chunks[cut:], width)]


def _wrap(chunks: Iterator[_Chunk], width: float) -> Iterator[tuple[int, int]]:
    """Wrap greedily. After each chunk, yields the number of lines so far and the length of the last line."""
    lines, used = 0, 0
    for chunk in chunks:
        longer = used + len(chunk.gap + chunk.text)
        if lines and longer <= width:
            used = longer
        else:
            lines += 1
            used = len(chunk.text)
        yield lines, used


def _count_lines(chunks: Sequence[_Chunk], width: float) -> int:
    return max(_wrap(iter(chunks), width))[0]


def _join(chunks: Sequence[_Chunk]) -> str:
    return "".join(chunk.gap + chunk.text for chunk in chunks).lstrip()


def _cut_cost(chunks: Sequence[_Chunk], index: int) -> float:
    """The cost of ending a cue or a line just before `chunks[index]`."""
    if index == len(chunks):
        return 0
    before = chunks[index - 1]
    if re.search(_SENTENCE_END, before.text) and not re.fullmatch(_ABBREVIATION, before.text):
        return _SENTENCE_CUT_COST
    # The colon after a speaker's name doesn't end a clause. The name is recognised by having no duration.
    ends_clause = re.search(_CLAUSE_END, before.text) and before.end > before.start
    is_pause = chunks[index].start - before.end >= _PAUSE_SECONDS / 3
    return _CLAUSE_CUT_COST if ends_clause or is_pause else _OTHER_CUT_COST
