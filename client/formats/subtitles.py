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

_MAX_SECONDS = 7
#: A cue ends at any pause this long, and gladly at a third of it.
_PAUSE_SECONDS = 1.0
#: The least that a cue stays when the next is already due, as when two people speak at once.
_MIN_MILLISECONDS = 700
#: What each cue costs. Ending one after a sentence pays for that, and ending one anywhere costs the most.
_CUE, _AFTER_SENTENCE, _AFTER_CLAUSE, _ANYWHERE = 2.0, -2.5, 0.5, 5.0
_CLOSING = r"[\"'”’»)\]」』）]*$"
#: BudouX's models, each with the letters that show its language.
_SCRIPTS = {
    "japanese": r"[\u3040-\u30ff]",
    "thai": r"[\u0e00-\u0e7f]",
    "simplified_chinese": r"[\u3400-\u9fff]",
}


@dataclass(frozen=True)
class Cue:
    #: Milliseconds.
    start: int
    end: int
    speaker: str | None
    lines: list[str]


@dataclass(frozen=True)
class _Bit:
    """A word, or as much of one as fits a line."""

    text: str
    start: float
    end: float
    #: The space before it, if any.
    gap: str


def cues(segments: Sequence[Segment], width: float, height: float, *, labelled: bool) -> list[Cue]:
    """Of up to `height` lines of `width` characters. With `labelled`, a new speaker's name begins the text."""
    starts = sorted(segment.start for segment in segments)
    groups = [
        (group, segment)
        for segment in segments
        for run in _uninterrupted(segment, _bits(segment, width), starts)
        for group in _cut(run, segment, width, height)
    ]
    found, speaker = [], None
    for group, segment in sorted(groups, key=lambda each: each[0][0].start):
        parts = [group]
        if labelled and segment.speaker not in (None, speaker):
            label = Segment(start=group[0].start, end=group[0].start, text=f"{segment.speaker}:")
            parts = _cut(
                [*_bits(label, width), replace(group[0], gap=" "), *group[1:]], segment, width, height
            )
        for part in parts:
            start, end = round(1000 * part[0].start), round(1000 * part[-1].end)
            # A label may have no room for a word beside it.
            found.append(
                Cue(
                    start,
                    end if end > start else start + _MIN_MILLISECONDS,
                    segment.speaker,
                    _lines(part, width),
                )
            )
        speaker = segment.speaker
    return list(_in_turn(found))


def _uninterrupted(segment: Segment, bits: list[_Bit], starts: Sequence[float]) -> Iterator[list[_Bit]]:
    """Cut a segment's words wherever another segment begins, so that its cues can resume after the interruption."""
    own = bisect.bisect_right(starts, segment.start)
    for _, run in itertools.groupby(bits, lambda bit: max(own, bisect.bisect_left(starts, bit.start))):
        yield list(run)


def _cut(bits: Sequence[_Bit], segment: Segment, width: float, height: float) -> list[Sequence[_Bit]]:
    """Cut words into cues. Without word times, cut only for room, since the cuts' times would be guesses."""
    if segment.words:
        return _group(bits, width, height, _MAX_SECONDS)
    return [bits] if _count_lines(bits, width) <= height else _group(bits, width, height, math.inf)


def _in_turn(ordered: Sequence[Cue]) -> Iterator[Cue]:
    """Remove overlaps. Two people who speak at once share the time, so no cue flashes by or falls behind."""
    free = 0
    for cue, following in itertools.zip_longest(ordered, ordered[1:]):
        length, start = cue.end - cue.start, max(cue.start, free)
        least = max(min(length, _MIN_MILLISECONDS), length // 2)
        free = max(start + least, min(cue.end, following.start if following else cue.end))
        yield replace(cue, start=start, end=free)


def _bits(segment: Segment, width: float) -> list[_Bit]:
    text, words = " ".join(segment.text.split()), segment.words or []
    if spans := locate([each.word for each in words], text):
        times = [(each.start, each.end) for each in words]
    else:
        spans, pace = word_spans(text), max(0, segment.end - segment.start) / (len(text) or 1)
        times = [(segment.start + pace * first, segment.start + pace * last) for first, last in spans]
    bits = []
    for (first, last), (start, end) in _phrases(text, spans, times, width):
        step, pace = int(min(width, last - first)), (end - start) / (last - first)
        for at in range(first, last, step):
            until, gap = min(at + step, last), " " if at and text[at - 1] == " " else ""
            bits.append(
                _Bit(text[at:until], start + pace * (at - first), start + pace * (until - first), gap)
            )
    return bits


def _phrases(
    text: str, spans: Sequence[Span], times: Sequence[tuple[float, float]], width: float
) -> list[tuple[Span, tuple[float, float]]]:
    """Where a script has no spaces, each character has its own time. Join those of a word, if it fits a line."""
    script = next((name for name, letters in _SCRIPTS.items() if re.search(letters, text)), None)
    cuts = {0, *itertools.accumulate(map(len, _parser(script).parse(text)))} if script else None
    runs: list[list[int]] = []
    for at, (first, _) in enumerate(spans):
        if cuts is None or first in cuts or not at or spans[at - 1][1] != first:
            runs.append([])
        runs[-1].append(at)
    fitting = (
        each
        for run in runs
        for each in ([run] if spans[run[-1]][1] - spans[run[0]][0] <= width else ([at] for at in run))
    )
    return [((spans[run[0]][0], spans[run[-1]][1]), (times[run[0]][0], times[run[-1]][1])) for run in fitting]


@cache
def _parser(script: str) -> Any:
    import budoux

    return getattr(budoux, f"load_default_{script}_parser")()


def _group(bits: Sequence[_Bit], width: float, height: float, longest: float) -> list[Sequence[_Bit]]:
    """The cheapest way to cut them into cues."""
    best: list[tuple[float, int]] = [(0, 0)] + [(math.inf, 0)] * len(bits)
    for first in range(len(bits)):
        for last, (lines, used) in enumerate(_wrap(itertools.islice(bits, first, None), width), first):
            seconds = bits[last].end - bits[first].start
            if last > first and (
                lines > height or seconds > longest or bits[last].start - bits[last - 1].end >= _PAUSE_SECONDS
            ):
                break
            # The squares keep neighbours of a size, so that no word is left on its own.
            fill = max(seconds / longest, (lines - 1 + used / width) / height)
            cost = best[first][0] + _CUE + _cut_cost(bits, last + 1) + 2 * fill**2 + 0.25 / max(seconds, 0.1)
            best[last + 1] = min(best[last + 1], (cost, first))
    groups, end = [], len(bits)
    while end:
        groups.append(bits[best[end][1] : end])
        end = best[end][1]
    return groups[::-1]


def _lines(bits: Sequence[_Bit], width: float) -> list[str]:
    """As few as hold them, of like lengths, and broken at punctuation where that is near."""
    count = _count_lines(bits, width)
    if count == 1:
        return [_join(bits)]
    share = len(_join(bits)) / count
    fitting = itertools.takewhile(lambda at: len(_join(bits[:at])) <= width, range(1, len(bits)))
    cut = min(
        (at for at in fitting if _count_lines(bits[at:], width) < count),
        key=lambda at: max(0, _cut_cost(bits, at)) + 10 * abs(len(_join(bits[:at])) / share - 1),
    )
    return [_join(bits[:cut]), *_lines(bits[cut:], width)]


def _wrap(bits: Iterator[_Bit], width: float) -> Iterator[tuple[int, int]]:
    """After each, the lines so far and the length of the last."""
    lines, used = 0, 0
    for bit in bits:
        longer = used + len(bit.gap + bit.text)
        lines, used = (lines, longer) if lines and longer <= width else (lines + 1, len(bit.text))
        yield lines, used


def _count_lines(bits: Sequence[_Bit], width: float) -> int:
    return max(_wrap(iter(bits), width))[0]


def _join(bits: Sequence[_Bit]) -> str:
    return "".join(bit.gap + bit.text for bit in bits).lstrip()


def _cut_cost(bits: Sequence[_Bit], at: int) -> float:
    before = bits[at - 1]
    if at == len(bits):
        return 0
    if re.search(rf"[.!?…。！？؟।]{_CLOSING}", before.text) and not re.fullmatch(
        r"([A-Z][a-z]{0,2}\.)+", before.text
    ):
        return _AFTER_SENTENCE
    is_clause = re.search(rf"[,;:—–，、；：،]{_CLOSING}", before.text) and before.end > before.start
    return _AFTER_CLAUSE if is_clause or bits[at].start - before.end >= _PAUSE_SECONDS / 3 else _ANYWHERE
