"""Cutting a transcript into cues that fit a screen."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from speechfleet.contract.results import Segment
from speechfleet.contract.words import locate, word_spans

_MOST_SECONDS = 7
#: A cue ends at any pause this long, and gladly at a third of it.
_PAUSE_SECONDS = 1.0
#: How long a cue stays when the next is already due, as when two people speak at once.
_LEAST_MILLISECONDS = 700
#: What each cue costs. Ending one after a sentence pays for that, and ending one anywhere costs the most.
_CUE, _AFTER_SENTENCE, _AFTER_CLAUSE, _ANYWHERE = 2.0, -2.5, 0.5, 5.0
_CLOSING = r"[\"'”’»)\]」』）]*$"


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
    found, speaker = [], None
    for segment in segments:
        label = f"{segment.speaker}:" if labelled and segment.speaker not in (None, speaker) else ""
        bits = list(_bits(segment, " ".join(label.split()), width))
        speaker = segment.speaker if bits else speaker
        # With no word times, a segment is cut only for room, since the times of its cuts are guesses.
        fits = bits and not segment.words and _count_lines(bits, width) <= height
        for group in (
            [bits] if fits else _group(bits, width, height, _MOST_SECONDS if segment.words else math.inf)
        ):
            times = (round(1000 * each) for each in (group[0].start, group[-1].end))
            found.append(Cue(next(times), next(times), segment.speaker, _lines(group, width)))
    ordered = sorted(found, key=lambda cue: cue.start)
    if labelled and any(one.speaker != other.speaker for one, other in zip(found, ordered, strict=True)):
        return _interleaved(segments, width, height)
    return list(_in_turn(ordered))


def _interleaved(segments: Sequence[Segment], width: float, height: float) -> list[Cue]:
    """Where speakers' cues alternate, each needs its own label. So each becomes a segment, and is cut again."""
    parts = [
        Segment(start=cue.start / 1000, end=cue.end / 1000, text=" ".join(cue.lines), speaker=cue.speaker)
        for cue in cues(segments, math.inf, 1, labelled=False)
    ]
    return cues(parts, width, height, labelled=True)


def _in_turn(ordered: Sequence[Cue]) -> Iterator[Cue]:
    free = 0
    for cue, following in itertools.zip_longest(ordered, ordered[1:]):
        start, least = max(cue.start, free), max(1, min(cue.end - cue.start, _LEAST_MILLISECONDS))
        free = max(start + least, min(cue.end, following.start if following else cue.end))
        yield replace(cue, start=start, end=free)


def _bits(segment: Segment, label: str, width: float) -> Iterator[_Bit]:
    text, words = " ".join(segment.text.split()), segment.words or []
    if spans := locate([each.word for each in words], text):
        times = [(each.start, each.end) for each in words]
    else:
        spans, pace = word_spans(text), max(0, segment.end - segment.start) / (len(text) or 1)
        times = [(segment.start + pace * first, segment.start + pace * last) for first, last in spans]
    whole = [
        _Bit(text[first:last], *time, " " if not first or text[first - 1] == " " else "")
        for (first, last), time in zip(spans, times, strict=True)
    ]
    for bit in [*(replace(each, text=label, end=each.start) for each in whole[: bool(label)]), *whole]:
        step, pace = int(min(width, len(bit.text))), (bit.end - bit.start) / len(bit.text)
        for at in range(0, len(bit.text), step):
            end = bit.start + pace * min(at + step, len(bit.text))
            yield _Bit(bit.text[at : at + step], bit.start + pace * at, end, "" if at else bit.gap)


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
