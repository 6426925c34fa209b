"""Kokoro's frames: their size, their decoder, and which of a sentence's frames are vocoded."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.kokoro.checkpoint import Checkpoint
from speechfleet.worker.models.kokoro.convolutions import Convolution
from speechfleet.worker.models.kokoro.layers import Lengths, StyleBlock

RATE = 24_000
#: The samples in one frame of the duration predictor. Pitch, energy and features have a value for each half frame.
FRAME = 600
#: The channels of the features that the decoder makes.
FEATURES = 512
_DECODER = "/decoder/decoder"
#: A frame with less predicted energy is silence, about 50 dB below speech.
_SILENT_ENERGY = -3
#: The frames of silence that are kept at each end of a sentence.
_MARGIN_FRAMES = 3
#: The silence around a sentence is cut from the audio, so only one in this many of its frames is vocoded.
_SILENCE_STRIDE = 4


class Frames(NamedTuple):
    """A sentence as the vocoder takes it."""

    #: [frames, 2, FEATURES], on the device.
    features: Tensor
    #: [frames, 2], in Hz.
    pitch: Samples
    #: The weight of each frame in the vocoder's normalisation.
    weights: np.ndarray
    style: Samples


class FrameDecoder:
    """Decodes each frame's phoneme, pitch and energy into two vectors of features for the vocoder."""

    def __init__(self, checkpoint: Checkpoint, precision: torch.dtype) -> None:
        self._curves = [
            Convolution(*checkpoint.layer(f"{_DECODER}/{name}_conv"), stride=2) for name in ("F0", "N")
        ]
        self._text = Convolution(*checkpoint.layer(f"{_DECODER}/asr_res/asr_res.0"))
        self._first = StyleBlock(checkpoint, f"{_DECODER}/encode", precision)
        self._blocks = [
            StyleBlock(checkpoint, f"{_DECODER}/decode.{number}", precision) for number in range(4)
        ]

    def __call__(self, text: Tensor, pitch: Tensor, energy: Tensor, style: Tensor, frames: Lengths) -> Tensor:
        curves = [shorten(curve) for shorten, curve in zip(self._curves, (pitch, energy), strict=True)]
        x, _ = self._first(torch.cat([text, *curves], 2), style, frames)
        guides = [self._text(text), *curves]
        for block in self._blocks:
            x, _ = block(torch.cat([x, *guides], 2), style, frames)
        return x.unflatten(1, (-1, 2))


def speech_frames(energy: Samples) -> range:
    """The frames of speech, without the 0.25 to 0.5 s of silence at each end, which costs as much to vocode."""
    loud = np.flatnonzero(energy > _SILENT_ENERGY)
    if not len(loud):
        return range(len(energy))
    return range(max(0, loud[0] - _MARGIN_FRAMES), min(len(energy), loud[-1] + 1 + _MARGIN_FRAMES))


def thin_silence(speech: range, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The frames to vocode: all of `speech` and a few of the silence, and how many frames each stands for.

    The vocoder normalises over all frames, so with no silence it would lose a sentence's weak first and last phonemes.
    """
    starts = np.r_[
        : speech.start : _SILENCE_STRIDE, speech.start : speech.stop, speech.stop : count : _SILENCE_STRIDE
    ]
    weights = np.diff(starts, append=count)
    return starts + weights // 2, weights
