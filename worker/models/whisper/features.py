"""The encoder's input: the log-mel spectrogram that Whisper was trained on, and the positions to compute."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from speechfleet.worker.audio.mel import FFT, HOP, MelPower
from speechfleet.worker.audio.samples import Samples

#: The number of encoder positions in Whisper's full 30 s input: one for every two spectrogram frames.
POSITIONS = 1500
#: Of the encoder positions that pad a short window to 30 s, only one in this many is computed.
_PADDING_STRIDE = 12
#: The computed padding positions get sparser away from the audio, by this exponent.
_THINNING_EXPONENT = 1.5


def frames_in(samples: int) -> int:
    """The number of spectrogram frames that this many samples reach into."""
    return min(2 * POSITIONS, (samples + FFT) // HOP)


def positions_in(samples: int) -> int:
    return (frames_in(samples) + 1) // 2


@cache
def sample_positions(audio_positions: int) -> tuple[NDArray[np.int64], Samples]:
    """The encoder positions to compute for a window that fills `audio_positions`, and their attention biases.

    Whisper expects 30 s, and loops or drops words when the padding after a short window is cut off. So a sample of
    the padding positions stays, and the bias makes attention count each as often as the positions it stands for.
    """
    padding = POSITIONS - audio_positions
    fractions = np.linspace(0, 1, padding // _PADDING_STRIDE + 2) ** _THINNING_EXPONENT
    edges = np.union1d(
        np.arange(audio_positions), np.round(audio_positions + padding * fractions).astype(np.int64)
    )
    return (edges[:-1] + edges[1:]) // 2, np.log(np.diff(edges), dtype=np.float32)


@dataclass(frozen=True)
class Spectrogram:
    #: The log-mel values, as [bands, frames].
    values: Samples
    #: The log-mel value of silence, for padding. It varies, since Whisper clips a spectrogram relative to its peak.
    floor: float

    @property
    def audio_positions(self) -> int:
        """How many encoder positions hold audio."""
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
