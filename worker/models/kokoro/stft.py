"""The vocoder's short-time Fourier transform and its inverse, as convolutions in float32.

torch's own would plan an FFT for each new length, and its inverse waits for the device. A spectrogram here lacks the
column at sample zero that torch's has, so that every frame has as many columns as the next.
"""

import math

import torch
from torch import Tensor

from speechfleet.worker.models.kokoro.convolutions import Convolution

_WINDOW, _HOP = 20, 5
BINS = _WINDOW // 2 + 1
_OVERLAP = _WINDOW // _HOP


class Stft:
    def __init__(self, device: torch.device) -> None:
        window = torch.hann_window(_WINDOW, dtype=torch.float64)
        waves = torch.fft.rfft(torch.eye(_WINDOW, dtype=torch.float64)).T
        # The rows give each bin's real part, and then each bin's imaginary part.
        analysis = torch.cat([waves.real, waves.imag]) * window
        self._forward = Convolution(analysis[:, None].float().to(device), stride=_HOP)

        # Every bin but the first and the last also stands for its mirror image.
        counts = torch.tensor([1, *[2] * (BINS - 2), 1]).repeat(2)[:, None]
        synthesis = analysis * counts / _WINDOW / (window.square().sum() / _HOP)
        # Overlap-add: a hop's samples come from the last quarter of one window to the first quarter of another.
        quarters = synthesis.unflatten(1, (_OVERLAP, _HOP)).flip(1).permute(2, 0, 1)
        self._inverse = Convolution(quarters.float().to(device))

    def __call__(self, wave: Tensor) -> Tensor:
        """Take [samples, 1] to [columns, 2 * BINS]: the magnitudes, and then the phases."""
        real, imaginary = self._forward(wave, (_WINDOW // 2 - _HOP, _WINDOW // 2)).chunk(2, 1)
        # The first and last bins are real. A zero's sign would choose between π and -π, and the model expects π.
        phase = torch.where((imaginary == 0) & (real < 0), math.pi, torch.atan2(imaginary, real))
        return torch.cat([torch.hypot(real, imaginary), phase], 1)

    def inverse(self, magnitude: Tensor, phase: Tensor) -> Tensor:
        parts = torch.cat([magnitude * phase.cos(), magnitude * phase.sin()], 1)
        return self._inverse(parts, (_OVERLAP // 2, _OVERLAP // 2 - 1)).flatten()
