"""The log-mel spectrogram that Whisper was trained on."""

from dataclasses import dataclass

import numpy as np

from speechfleet.worker.audio.mel import FFT, HOP, MelPower
from speechfleet.worker.audio.samples import Samples

#: The encoder has a position for every two frames of 30 s.
POSITIONS = 1500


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
        mel = self._power(samples, min(2 * POSITIONS, (len(samples) + FFT) // HOP))
        logs = np.log10(np.maximum(mel, 1e-10))
        floor = max(float(logs.max()) - 8, -10)
        return Spectrogram((np.maximum(logs, floor) + 4) / 4, (floor + 4) / 4)
