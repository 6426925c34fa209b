"""The vocoder's source signal: harmonics of the pitch, plus noise."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from speechfleet.worker.models.kokoro.checkpoint import Checkpoint
from speechfleet.worker.models.kokoro.frames import FRAME, RATE
from speechfleet.worker.models.kokoro.tiles import Tile

#: A frame with a lower pitch, in Hz, is unvoiced.
_MIN_PITCH = 10
#: The amplitude of the harmonics.
_AMPLITUDE = 0.1
#: The amplitude of the noise, in voiced and unvoiced frames.
_VOICED_NOISE, _UNVOICED_NOISE = 0.003, 0.1 / 3
_NOISE_SAMPLES = 2**17


class Excitation:
    def __init__(self, checkpoint: Checkpoint) -> None:
        device = checkpoint.device
        (gains,) = checkpoint.layer("/decoder/decoder/generator/m_source/l_linear")
        self._amplitudes = gains.T * _AMPLITUDE
        self._radians_per_cycle = 2 * math.pi * torch.arange(1, len(gains) + 1, device=device)[:, None]
        self._offset = checkpoint.tensor("decoder.decoder.generator.m_source.l_linear.bias")
        # The noise has a fixed seed, so that the same text always gives the same audio.
        noise = torch.randn(_NOISE_SAMPLES, generator=torch.Generator().manual_seed(0))
        self._noise = noise.to(device) * gains.norm()
        self._samples = torch.arange(FRAME, device=device)
        #: Each sample's time from the middle of its half frame, in seconds.
        self._seconds = (self._samples[: FRAME // 2] + 0.5 - FRAME / 4) / RATE

    def __call__(self, tile: Tile) -> Tensor:
        """The signal, as [samples, 1]."""
        pitch = tile.pitch.view(-1, 1)
        # The model interpolates the phase linearly, so from a half frame's middle it advances at the next one's pitch.
        next_pitch = functional.pad(pitch[1:], (0, 0, 0, 1))
        cycles = tile.phase.view(-1, 1) + self._seconds * torch.where(self._seconds < 0, pitch, next_pitch)
        tone = (self._amplitudes @ (self._radians_per_cycle * cycles.flatten()).sin()).view_as(cycles)
        noise = self._noise[(tile.positions[:, None] * FRAME + self._samples) % _NOISE_SAMPLES].view_as(tone)
        wave = torch.where(pitch > _MIN_PITCH, tone + _VOICED_NOISE * noise, _UNVOICED_NOISE * noise)
        return wave.add_(self._offset).tanh_().view(-1, 1)
