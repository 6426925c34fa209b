"""Finding sound and pauses by loudness alone, at a small share of a voice model's cost."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from speechfleet.worker.audio.samples import FRAME, Samples, loudness

#: A frame stands out if it is this much louder than the quietest within reach. Hiss, hum and tones never do.
_RISE, _REACH_FRAMES = 1.35, 64
_MARGIN_FRAMES = 16
#: A frame's value grows from the least that counts as speech, over this ratio of loudness below the loudest in reach.
_LEAST, _RANGE = 0.55, 100


class LoudnessActivity:
    """Voice activity for a model that writes nothing for noise. It drops only steady sound, and ranks the pauses."""

    def probabilities(self, samples: Samples) -> Samples:
        count = math.ceil(len(samples) / FRAME)
        if len(samples) < FRAME:
            return np.zeros(count, np.float32)
        # Under a loud hum, speech shows only in the differences between samples.
        slopes = np.empty_like(samples)
        np.subtract(samples[1:], samples[:-1], out=slopes[1:])
        slopes[0] = slopes[1]
        levels = np.array([loudness(samples), loudness(slopes)]) + 1e-12
        stands_out = (levels > _RISE * _nearby(np.minimum, levels, _REACH_FRAMES)).any(axis=0)
        share = 1 + np.log(levels / _nearby(np.maximum, levels, _REACH_FRAMES)).max(axis=0) / np.log(_RANGE)
        values = _LEAST + (1 - _LEAST) * share.clip(0, 1)
        probabilities: Samples = (values * _nearby(np.maximum, stands_out, _MARGIN_FRAMES)).astype(np.float32)
        return np.pad(probabilities, (0, count - len(probabilities)), "edge")

    def scan(self, runs: Iterable[Samples]) -> Iterator[tuple[Samples, Samples]]:
        return ((run, self.probabilities(run)) for run in runs)


def _nearby(pick: np.ufunc, values: NDArray[Any], reach: int) -> NDArray[Any]:
    """The least or the greatest within `reach` of each, which is a power of two."""
    values = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(reach, reach)], "edge")
    for shift in (1, *2 ** np.arange(reach.bit_length())):
        values = pick(values[..., shift:], values[..., :-shift])
    return values
