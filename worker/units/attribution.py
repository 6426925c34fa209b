"""Giving each word of a transcript the speaker whose turn it lies in."""

import itertools
from collections.abc import Sequence

import numpy as np

from speechfleet.contract.results import Segment, Turn
from speechfleet.contract.words import locate

#: Where turns overlap or a word lies across two, it stays with the speaker of the word before.
_LOYALTY = 0.2
_NOBODY = "SPEAKER_00"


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
        if not (spans := locate([each.word for each in words], segment.text)):
            return [segment.model_copy(update={"speaker": speaker, "words": words})]
        runs = [list(run) for _, run in itertools.groupby(range(len(words)), lambda at: words[at].speaker)]
        return [
            Segment(
                start=words[run[0]].start,
                end=words[run[-1]].end,
                text=segment.text[spans[run[0]][0] : spans[run[-1]][1]],
                speaker=words[run[0]].speaker,
                words=[words[at] for at in run],
            )
            for run in runs
        ]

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
