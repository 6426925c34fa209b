"""A VAD that goes by loudness alone, at a small fraction of Silero's cost."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from speechfleet.worker.audio.samples import FRAME, Samples, loudness

#: A frame counts as speech if it is this many times louder than the quietest nearby. Hiss, hum and tones never are.
_MIN_RISE = 1.35
_REACH_FRAMES = 64
_MARGIN_FRAMES = 16
#: The lowest probability that a speech frame gets, however quiet it is. It is just over the VAD threshold of 0.5.
_MIN_SPEECH_PROBABILITY = 0.55
#: A speech frame's probability falls from 1 to the minimum as it gets this many times quieter than the loudest nearby.
_LOUDNESS_RANGE = 100


class LoudnessVad:
    """A VAD that takes all but steady noise for speech, so it suits models that write no text for noise.

    Quieter frames get lower probabilities, so that audio is still cut at its quietest pauses.
    """

    def probabilities(self, samples: Samples) -> Samples:
        count = math.ceil(len(samples) / FRAME)
        if len(samples) < FRAME:
            return np.zeros(count, np.float32)
        # Loudness is also measured on the samples' differences, a high-pass filter that reveals speech under loud hum.
        slopes = np.empty_like(samples)
        np.subtract(samples[1:], samples[:-1], out=slopes[1:])
        slopes[0] = slopes[1]
        levels = np.array([loudness(samples), loudness(slopes)]) + 1e-12
        stands_out = (levels > _MIN_RISE * _nearby(np.minimum, levels, _REACH_FRAMES)).any(axis=0)
        relative = 1 + np.log(levels / _nearby(np.maximum, levels, _REACH_FRAMES)).max(axis=0) / np.log(
            _LOUDNESS_RANGE
        )
        values = _MIN_SPEECH_PROBABILITY + (1 - _MIN_SPEECH_PROBABILITY) * relative.clip(0, 1)
        probabilities: Samples = (values * _nearby(np.maximum, stands_out, _MARGIN_FRAMES)).astype(np.float32)
        return np.pad(probabilities, (0, count - len(probabilities)), "edge")

    def scan(self, chunks: Iterable[Samples]) -> Iterator[tuple[Samples, Samples]]:
        return ((chunk, self.probabilities(chunk)) for chunk in chunks)


def _nearby(pick: np.ufunc, values: NDArray[Any], reach: int) -> NDArray[Any]:
    """The running minimum or maximum (`pick`) over `reach` frames on each side. `reach` must be a power of two."""
    values = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(reach, reach)], "edge")
    for shift in (1, *2 ** np.arange(reach.bit_length())):
        values = pick(values[..., shift:], values[..., :-shift])
    return values
