"""Assigning a speaker to each word of a transcript, from the diarizer's turns."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from speechfleet.contract.results import Segment, Turn, Word
from speechfleet.contract.words import locate

#: A word keeps the previous word's speaker, unless another speaker's turn overlaps the word more by at least this
#: fraction of the word's duration.
_SWITCH_MARGIN = 0.2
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


class Attribution:
    def __init__(self, turns: Sequence[Turn]) -> None:
        self._names = [turn.speaker for turn in turns]
        self._starts, self._ends = np.array([(turn.start, turn.end) for turn in turns]).reshape(-1, 2).T

    def split(self, segment: Segment) -> list[Segment]:
        """Label the segment's words with speakers, and split it wherever the speaker changes."""
        words = []
        speaker = self._speaker(segment.start, segment.end, None)
        for word in segment.words or []:
            speaker = self._speaker(word.start, word.end, speaker)
            words.append(word.model_copy(update={"speaker": speaker}))
        labelled = segment.model_copy(update={"speaker": speaker, "words": words})
        return split_between(labelled, lambda one, other: one.speaker != other.speaker)

    def _speaker(self, start: float, end: float, previous: str | None) -> str:
        if not self._names:
            return _DEFAULT_SPEAKER
        # A negative overlap is the distance to a turn, so a word outside all turns gets the nearest.
        overlaps = np.minimum(self._ends, end) - np.maximum(self._starts, start)
        near = np.flatnonzero(overlaps >= overlaps.max() - _SWITCH_MARGIN * (end - start))
        if previous and previous in {self._names[at] for at in near}:
            return previous
        return self._names[int(overlaps.argmax())]
