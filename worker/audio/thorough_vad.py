"""Silero's VAD, with second passes for the speech that it misses: whispering, and speech under music."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from speechfleet.worker.audio.music import without_sustained_notes
from speechfleet.worker.audio.samples import FRAME, Samples, loudness
from speechfleet.worker.audio.vad import SileroVad
from speechfleet.worker.audio.whispering import may_be_whispered, with_pitch

#: A chunk gets a second pass only if it has this many frames beyond `_SPEECH_REACH_FRAMES` of any detected speech.
_MIN_UNEXPLAINED_FRAMES = 10
_SPEECH_REACH_FRAMES = 8
#: Such a frame may hide speech if it reaches this fraction of the chunk's loud level. A pause doesn't.
_MIN_MASKING_FRACTION = 0.25
#: A second pass finds speech in a span where it exceeds this probability in so many frames.
_MIN_PROBABILITY = 0.9
_MIN_WHISPERED_FRAMES, _MIN_MASKED_FRAMES = 10, 6


class ThoroughVad:
    def __init__(self, silero_graph: Path | None = None) -> None:
        self._silero = SileroVad(silero_graph)

    def probabilities(self, samples: Samples) -> Samples:
        return np.concatenate([np.zeros(0, np.float32), *(found for _, found in self.scan([samples]))])

    def scan(self, chunks: Iterable[Samples]) -> Iterator[tuple[Samples, Samples]]:
        for chunk, probabilities in self._silero.scan(chunks):
            if len(chunk) > (2 * _SPEECH_REACH_FRAMES + 1) * FRAME:
                self._look_again(chunk, probabilities)
            yield chunk, probabilities

    def _look_again(self, chunk: Samples, probabilities: Samples) -> None:
        is_near_speech = np.convolve(probabilities > 0.5, np.ones(2 * _SPEECH_REACH_FRAMES + 1), "same") > 0
        if np.count_nonzero(~is_near_speech) < _MIN_UNEXPLAINED_FRAMES:
            return
        if may_be_whispered(chunk, is_near_speech):
            self._add_speech(with_pitch(chunk), probabilities, _MIN_WHISPERED_FRAMES)
        if _may_be_masked(chunk, is_near_speech):
            self._add_speech(without_sustained_notes(chunk), probabilities, _MIN_MASKED_FRAMES)

    def _add_speech(self, altered: Samples, probabilities: Samples, min_frames: int) -> None:
        """Raise `probabilities` wherever Silero is sure of speech in the altered audio."""
        second_pass = self._silero.probabilities(altered)
        edges = np.flatnonzero(np.diff(second_pass > 0.5, prepend=False, append=False))
        for first, last in edges.reshape(-1, 2).tolist():
            if np.count_nonzero(second_pass[first:last] > _MIN_PROBABILITY) >= min_frames:
                probabilities[first:last] = np.maximum(probabilities, second_pass)[first:last]


def _may_be_masked(chunk: Samples, is_near_speech: NDArray[np.bool_]) -> bool:
    levels = loudness(chunk)
    is_loud = levels > _MIN_MASKING_FRACTION * np.sort(levels)[len(levels) * 9 // 10]
    return bool(np.count_nonzero(is_loud & ~is_near_speech[: len(levels)]) >= _MIN_UNEXPLAINED_FRAMES)
