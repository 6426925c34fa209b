"""Giving each word of a transcript the speaker whose turn it lies in."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from speechfleet.contract.results import Segment, Turn, Word
from speechfleet.contract.words import locate

#: Where turns overlap or a word lies across two, it stays with the speaker of the word before.
_LOYALTY = 0.2
_NOBODY = "SPEAKER_00"


def split_between(segment: Segment, are_apart: Callable[[Word, Word], bool]) -> list[Segment]:
    words = segment.words or []
    if not (spans := locate([each.word for each in words], segment.text)):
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


class Attribution:
    def __init__(self, turns: Sequence[Turn]) -> None:
        self._names = [turn.speaker for turn in turns]
        self._starts, self._ends = np.array([(turn.start, turn.end) for turn in turns]).reshape(-1, 2).T

    def split(self, segment: Segment) -> list[Segment]:
        """A segment for each run of one speaker's words."""
        words, speaker = [], self._speaker(segment.start, segment.end, None)
        for word in segment.words or []:
            speaker = self._speaker(word.start, word.end, speaker)
            words.append(word.model_copy(update={"speaker": speaker}))
        timed = segment.model_copy(update={"speaker": speaker, "words": words})
        return split_between(timed, lambda one, other: one.speaker != other.speaker)

    def _speaker(self, start: float, end: float, before: str | None) -> str:
        if not self._names:
            return _NOBODY
        # Below zero, it is how far off the turn is.
        shared = np.minimum(self._ends, end) - np.maximum(self._starts, start)
        near = np.flatnonzero(shared >= shared.max() - _LOYALTY * (end - start))
        return (
            before
            if before and before in {self._names[at] for at in near}
            else self._names[int(shared.argmax())]
        )
