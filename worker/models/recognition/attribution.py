"""Assigning a speaker to each word of a transcript, from the diarizer's turns."""

import itertools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from speechfleet.contract.results import Segment, Turn, Word
from speechfleet.contract.words import locate

#: A word keeps the previous word's speaker, unless another speaker's turn overlaps the word more by at least this
#: fraction of the word's duration.
_SWITCH_MARGIN = 0.2
#: An interjection is a turn of up to this length that lies mostly in another speaker's. It gets each phrase that has
#: this share of its time in the interjection. Words in mid-phrase stay with the speaker who is talked over.
_MAX_INTERJECTION_SECONDS = 4
_MIN_INTERJECTED_SHARE = 0.6
#: A phrase ends with punctuation, or at a pause of this length.
_PHRASE_END = re.compile(r"[.,;:!?…。，？！]\W*$")
_PHRASE_PAUSE_SECONDS = 0.25
#: The speaker of every word when the diarizer found no turns.
_DEFAULT_SPEAKER = "SPEAKER_00"


def split_between(segment: Segment, are_apart: Callable[[Word, Word], bool]) -> list[Segment]:
    """Split a segment between each two neighbouring words for which `are_apart` is true."""
    words = segment.words or []
    spans = locate([word.word for word in words], segment.text)
    if not spans:
        return [segment]
    cuts = [at for at in range(1, len(words)) if are_apart(words[at - 1], words[at])]
    return [
        segment.model_copy(
            update={
                "start": words[first].start,
                "end": words[last - 1].end,
                "text": segment.text[spans[first][0] : spans[last - 1][1]],
                "speaker": words[first].speaker,
                "words": words[first:last],
            }
        )
        for first, last in itertools.pairwise([0, *cuts, len(words)])
    ]


def _phrases(words: Sequence[Word]) -> list[list[Word]]:
    phrases: list[list[Word]] = []
    for previous, word in zip([None, *words], words, strict=False):
        if (
            not previous
            or _PHRASE_END.search(previous.word)
            or word.start - previous.end >= _PHRASE_PAUSE_SECONDS
        ):
            phrases.append([])
        phrases[-1].append(word)
    return phrases


class _Turn(NamedTuple):
    start: float
    end: float
    speaker: str
    is_interjection: bool

    def overlap(self, start: float, end: float) -> float:
        """A negative overlap is the distance to the turn."""
        return min(self.end, end) - max(self.start, start)


class Attribution:
    def __init__(self, turns: Sequence[Turn]) -> None:
        self._turns = turns
        self._starts = np.array([turn.start for turn in turns])
        self._ends = np.array([turn.end for turn in turns])
        lengths = self._ends - self._starts
        spoken_until = np.maximum.accumulate(np.append(-np.inf, self._ends))[:-1]
        next_starts = np.append(self._starts, np.inf)[1:]
        overlapped = np.maximum(spoken_until - self._starts, self._ends - next_starts)
        self._is_interjection = (overlapped >= lengths / 2) & (lengths <= _MAX_INTERJECTION_SECONDS)

    def split(self, segment: Segment) -> list[Segment]:
        """Label the segment's words with speakers, and split it wherever the speaker changes."""
        words = []
        turns = self._turns_near([segment, *(segment.words or [])])
        speaker = _speaker(turns, segment.start, segment.end, None)
        for phrase in _phrases(segment.words or []):
            interjector = _interjector(turns, phrase[0].start, phrase[-1].end)
            for word in phrase:
                if not interjector:
                    speaker = _speaker(turns, word.start, word.end, speaker)
                words.append(word.model_copy(update={"speaker": interjector or speaker}))
        labelled = segment.model_copy(update={"speaker": speaker, "words": words})
        return split_between(labelled, lambda one, other: one.speaker != other.speaker)

    def _turns_near(self, spans: Sequence[Segment | Word]) -> list[_Turn]:
        """The few turns that could get any of these spans: from the last one before them to the first one after."""
        start, end = min(each.start for each in spans), max(each.end for each in spans)
        margin = _SWITCH_MARGIN * (end - start)
        since = self._ends.max(where=self._ends <= start, initial=-np.inf) - margin
        until = self._starts.min(where=self._starts >= end, initial=np.inf) + margin
        near = []
        for at in np.flatnonzero((self._ends >= since) & (self._starts <= until)).tolist():
            turn = self._turns[at]
            near.append(_Turn(turn.start, turn.end, turn.speaker, self._is_interjection[at]))
        return near


def _interjector(turns: Sequence[_Turn], start: float, end: float) -> str | None:
    interjections = (turn for turn in turns if turn.is_interjection)
    best = max(interjections, key=lambda turn: turn.overlap(start, end), default=None)
    if best is None or best.overlap(start, end) <= _MIN_INTERJECTED_SHARE * (end - start):
        return None
    return best.speaker


def _speaker(turns: Sequence[_Turn], start: float, end: float, previous: str | None) -> str:
    """The speaker whose turn overlaps a span most, or else is nearest. `previous` is favoured."""
    if not turns:
        return _DEFAULT_SPEAKER
    overlaps = [turn.overlap(start, end) for turn in turns]
    most = max(overlaps)
    for turn, overlap in zip(turns, overlaps, strict=True):
        if turn.speaker == previous and overlap >= most - _SWITCH_MARGIN * (end - start):
            return turn.speaker
    return turns[overlaps.index(most)].speaker
