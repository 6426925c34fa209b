"""Assigning a speaker to each word of a transcript, from the diarizer's turns."""

import itertools
import re
from collections.abc import Callable, Sequence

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


class Attribution:
    def __init__(self, turns: Sequence[Turn]) -> None:
        self._names = [turn.speaker for turn in turns]
        self._starts, self._ends = np.array([(turn.start, turn.end) for turn in turns]).reshape(-1, 2).T
        lengths = self._ends - self._starts
        spoken_until = np.maximum.accumulate(np.append(-np.inf, self._ends))[:-1]
        next_starts = np.append(self._starts, np.inf)[1:]
        overlapped = np.maximum(spoken_until - self._starts, self._ends - next_starts)
        self._is_interjection = (overlapped >= lengths / 2) & (lengths <= _MAX_INTERJECTION_SECONDS)

    def split(self, segment: Segment) -> list[Segment]:
        """Label the segment's words with speakers, and split it wherever the speaker changes."""
        words = []
        speaker = self._speaker(segment.start, segment.end, None)
        for phrase in _phrases(segment.words or []):
            interjector = self._interjector(phrase[0].start, phrase[-1].end)
            for word in phrase:
                if not interjector:
                    speaker = self._speaker(word.start, word.end, speaker)
                words.append(word.model_copy(update={"speaker": interjector or speaker}))
        labelled = segment.model_copy(update={"speaker": speaker, "words": words})
        return split_between(labelled, lambda one, other: one.speaker != other.speaker)

    def _interjector(self, start: float, end: float) -> str | None:
        overlaps = (np.minimum(self._ends, end) - np.maximum(self._starts, start)) * self._is_interjection
        if overlaps.max(initial=0) <= _MIN_INTERJECTED_SHARE * (end - start):
            return None
        return self._names[int(overlaps.argmax())]

    def _speaker(self, start: float, end: float, previous: str | None) -> str:
        if not self._names:
            return _DEFAULT_SPEAKER
        # A negative overlap is the distance to a turn, so a word outside all turns gets the nearest.
        overlaps = np.minimum(self._ends, end) - np.maximum(self._starts, start)
        near = np.flatnonzero(overlaps >= overlaps.max() - _SWITCH_MARGIN * (end - start))
        if previous and previous in {self._names[at] for at in near}:
            return previous
        return self._names[int(overlaps.argmax())]
