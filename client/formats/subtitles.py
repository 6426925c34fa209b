"""Cutting a transcript into cues that fit a screen and can be read in their time."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from speechfleet.client.formats.chunks import Boundary, Chunk, make_chunks
from speechfleet.client.formats.cue_times import (
    CHARACTER_TIME,
    GAP,
    MAX_DURATION,
    MIN_DURATION,
    Spoken,
    reading_time,
    schedule,
)
from speechfleet.contract.results import Transcript

#: Even with no limit on its lines, a cue is bounded, so that the time to cut a text stays proportional to its length.
_MAX_CUE_CHUNKS = 300
#: A pause of this many milliseconds always ends a cue.
_PAUSE = 1000
#: In a cue that two speakers share, each has one line, which begins with this.
_DASH = "- "

# The costs whose sum `_Cutter` minimises. A cut at a sentence's end has a negative cost that outweighs the extra cue's,
# so sentences get cues of their own where there is time to read them.
_CUE_COST = 2.0
_CUT_COSTS = {
    Boundary.LABEL: 200.0,
    Boundary.WORD: 5.0,
    Boundary.CLAUSE: 0.5,
    Boundary.SENTENCE: -2.5,
    Boundary.SEGMENT: -2.5,
}
#: Added inside a segment with no word times, where a cut's time is a guess.
_ESTIMATED_CUT_COST = 6.0
_SHARED_CUE_COST = 2.0
_TOO_SHORT_COST = 20.0
_TOO_FAST_COST = 5.0
_MISSING_SECOND_COST = 10.0


@dataclass(frozen=True)
class CueText:
    """What one speaker says in a cue."""

    speaker: str | None
    lines: list[str]


@dataclass(frozen=True)
class Cue:
    #: A cue's start and end are in milliseconds.
    start: int
    end: int
    #: One text, or two if speakers share the cue.
    texts: list[CueText]

    @property
    def lines(self) -> list[str]:
        return [line for text in self.texts for line in text.lines]


def make_cues(transcript: Transcript, width: float, height: float, *, labelled: bool) -> list[Cue]:
    """Cues of up to `height` lines of `width` characters. With `labelled`, a new speaker's name begins the text."""
    chunks = make_chunks(transcript.segments, width, labelled=labelled)
    if not chunks:
        return []
    due = _due_times(chunks)
    recording_end = round(1000 * transcript.duration)
    if recording_end <= due[-1]:  # The transcript doesn't say how long its recording is.
        recording_end = due[-1] + MAX_DURATION
    texts, spoken = [], []
    for first, until in _Cutter(chunks, [*due, recording_end + GAP], width, height).cheapest_cuts():
        texts.append(_texts(chunks[first:until], width))
        characters = len("\n".join(line for text in texts[-1] for line in text.lines))
        spoken.append(Spoken(due[first], max(each.end for each in chunks[first:until]), characters))
    times = schedule(spoken, max(recording_end, spoken[-1].end))
    return [Cue(start, end, own) for (start, end), own in zip(times, texts, strict=True)]


def _due_times(chunks: Sequence[Chunk]) -> list[int]:
    """When a cue that begins with each chunk should appear. That is when it is said, unless people speak at once.

    Then the words before it first get time to be read, and less the further the subtitles have fallen behind.
    """
    due = [chunks[0].start]
    for before, chunk in itertools.pairwise(chunks):
        seconds_behind = (due[-1] - before.start) / 1000
        to_read = min(before.end - before.start, CHARACTER_TIME * len(before.gap + before.text))
        due.append(max(chunk.start, due[-1] + int(to_read / max(1, seconds_behind**2))))
    return due


@dataclass(frozen=True)
class _Cutter:
    chunks: Sequence[Chunk]
    #: Each chunk's due time, and last that of a cue after the recording's end.
    due: Sequence[int]
    width: float
    height: float

    def cheapest_cuts(self) -> list[tuple[int, int]]:
        """Each cue's range of chunks, at the lowest total cost, by dynamic programming."""
        # `best[n]` has the lowest cost for the first n chunks, and the index at which the last of their cues starts.
        best: list[tuple[float, int]] = [(0, 0)] + [(math.inf, 0)] * len(self.chunks)
        cut_costs = [0, *map(_cut_cost, self.chunks)]
        for first in range(len(self.chunks)):
            cost_before = best[first][0] + _CUE_COST
            for until, cost in enumerate(self._costs_from(first), start=first + 1):
                total = cost_before + cost + cut_costs[until]
                if total < best[until][0]:
                    best[until] = total, first
        cuts = [len(self.chunks)]
        while cuts[-1]:
            cuts.append(best[cuts[-1]][1])
        return list(itertools.pairwise(reversed(cuts)))

    def _costs_from(self, first: int) -> Iterator[float]:
        """The cost of each cue that starts with this chunk, from the shortest to the longest that is allowed."""
        start = self.due[first]
        spoken_until = 0
        for last, (lines, used, characters, is_shared) in enumerate(self._layouts_from(first), first):
            chunk = self.chunks[last]
            if last > first and (chunk.end - start > MAX_DURATION or chunk.start - spoken_until >= _PAUSE):
                return
            spoken_until = max(spoken_until, chunk.end)
            # `fill` is the share of a cue's time or space that is used. Squaring it in the cost favours cues of similar
            # size, so that no word is left on its own.
            fill = max((spoken_until - start) / MAX_DURATION, (lines - 1 + used / self.width) / self.height)
            room = min(self.due[last + 1] - GAP - start, MAX_DURATION)
            yield 2 * fill**2 + is_shared * _SHARED_CUE_COST + _haste_cost(characters, room)

    def _layouts_from(self, first: int) -> Iterator[tuple[int, int, int, bool]]:
        """After each chunk that still fits: the lines, the last one's length, all characters, and if it is shared."""
        speaker = self.chunks[first].speaker
        lines, is_shared = 1, False
        used = characters = len(self.chunks[first].text)
        yield lines, used, characters, is_shared
        for index in range(first + 1, min(first + _MAX_CUE_CHUNKS, len(self.chunks))):
            chunk = self.chunks[index]
            added = len(chunk.gap) + len(chunk.text)
            if chunk.speaker != speaker:
                if lines > 1 or len(_DASH) + used > self.width:
                    return
                speaker, lines, is_shared = chunk.speaker, 2, True
                used = len(_DASH + chunk.text)
                added = len(_DASH) + 1 + used
            elif is_shared or used + added <= self.width:
                used += added
            else:
                lines += 1
                used = len(chunk.text)
            if lines > self.height or used > self.width:
                return
            characters += added
            yield lines, used, characters, is_shared


def _haste_cost(characters: int, room: int) -> float:
    missing = reading_time(characters) - room
    if missing <= 0:
        return 0
    return (
        _TOO_SHORT_COST if room < MIN_DURATION else _TOO_FAST_COST
    ) + _MISSING_SECOND_COST * missing / 1000


def _cut_cost(before: Chunk) -> float:
    is_guess = before.is_estimated and before.boundary != Boundary.SEGMENT
    return _CUT_COSTS[before.boundary] + is_guess * _ESTIMATED_CUT_COST


def _texts(chunks: Sequence[Chunk], width: float) -> list[CueText]:
    turns = [list(own) for _, own in itertools.groupby(chunks, lambda chunk: chunk.speaker)]
    if len(turns) == 1:
        return [CueText(chunks[0].speaker, _lines(chunks, width))]
    return [CueText(own[0].speaker, [_DASH + _join(own)]) for own in turns]


def _lines(chunks: Sequence[Chunk], width: float) -> list[str]:
    """Break a cue into the fewest lines, of similar length, and at punctuation where some is near."""
    count = _count_lines(chunks, width)
    if count == 1:
        return [_join(chunks)]
    even_length = len(_join(chunks)) / count

    def cost(index: int) -> float:
        unevenness = abs(len(_join(chunks[:index])) / even_length - 1)
        return max(0, _CUT_COSTS[chunks[index - 1].boundary]) + 10 * unevenness

    fitting = itertools.takewhile(lambda index: len(_join(chunks[:index])) <= width, range(1, len(chunks)))
    cut = min((index for index in fitting if _count_lines(chunks[index:], width) < count), key=cost)
    return [_join(chunks[:cut]), *_lines(chunks[cut:], width)]


def _count_lines(chunks: Iterable[Chunk], width: float) -> int:
    lines, used = 0, 0
    for chunk in chunks:
        used += len(chunk.gap + chunk.text)
        if not lines or used > width:
            lines += 1
            used = len(chunk.text)
    return lines


def _join(chunks: Sequence[Chunk]) -> str:
    return "".join(chunk.gap + chunk.text for chunk in chunks).lstrip()
