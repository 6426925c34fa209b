"""The encoder's input: the log-mel spectrogram that Whisper was trained on, and the positions to compute."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from speechfleet.worker.audio.mel import FFT, HOP, MelPower
from speechfleet.worker.audio.samples import Samples

#: The encoder has a position for every two frames of 30 s.
POSITIONS = 1500
#: One in this many silent positions is computed. They thin out away from the sound, by this power.
_SAMPLING, _THINNING = 12, 1.5


def frames_in(samples: int) -> int:
    """The frames that a sound of this length reaches."""
    return min(2 * POSITIONS, (samples + FFT) // HOP)


def positions_in(samples: int) -> int:
    return (frames_in(samples) + 1) // 2


@cache
def sample_positions(heard: int) -> tuple[NDArray[np.int64], Samples]:
    """The encoder positions to compute for a window that fills `heard` of them, and their attention biases.

    Whisper expects 30 s, and loops or drops words when the silence after a short window is cut off. So a
    sample of the silent positions stays, and attention counts each as many times as the ones it stands for.
    """
    shares = np.linspace(0, 1, (POSITIONS - heard) // _SAMPLING + 2) ** _THINNING
    edges = np.union1d(np.arange(heard), np.round(heard + (POSITIONS - heard) * shares).astype(np.int64))
    return (edges[:-1] + edges[1:]) // 2, np.log(np.diff(edges), dtype=np.float32)


@dataclass(frozen=True)
class Spectrogram:
    #: Bands by frames.
    values: Samples
    #: The value that silence has beside this sound.
    floor: float

    @property
    def heard(self) -> int:
        """How many encoder positions hold sound."""
        return (len(self.values[0]) + 1) // 2

    def padded(self, positions: int) -> Samples:
        return np.pad(
            self.values, ((0, 0), (0, 2 * positions - self.values.shape[1])), constant_values=self.floor
        )


class LogMel:
    def __init__(self, bands: int) -> None:
        self._power = MelPower(bands)

    def __call__(self, samples: Samples) -> Spectrogram:
        mel = self._power(samples, frames_in(len(samples)))
        logs = np.log10(np.maximum(mel, 1e-10))
        floor = max(float(logs.max()) - 8, -10)
        return Spectrogram((np.maximum(logs, floor) + 4) / 4, (floor + 4) / 4)
