"""Mel spectrograms of a whole batch, on the model's device."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from speechfleet.worker.audio.mel import FFT, HOP, TAPER, mel_filters
from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.runtime.cuda_streams import on_stream


def stack_sounds(sounds: Sequence[Samples], length: int, device: torch.device) -> Tensor:
    """Each is cut or padded with zeros to `length`."""
    if device.type != "cuda":
        return _stack(sounds, length, device)
    # On a stream of its own, the copy runs while the GPU still works on the group before.
    with on_stream(copying := _copy_stream(device)):
        stacked = _stack(sounds, length, device)
    (usual := torch.cuda.current_stream(device)).wait_stream(copying)
    stacked.record_stream(usual)
    return stacked


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _stack(sounds: Sequence[Samples], length: int, device: torch.device) -> Tensor:
    stacked = torch.zeros(len(sounds), length, device=device)
    for row, sound in zip(stacked, sounds, strict=True):
        own = torch.from_numpy(np.require(sound[:length], np.float32, ["C", "W"]))
        row[: len(own)].copy_(own, non_blocking=device.type == "cuda")
    return stacked


class TorchMel:
    """The transform is a matrix product, since cuFFT would make a new plan for each size of batch."""

    def __init__(self, filters: Samples, taper: Samples, hop: int, device: torch.device) -> None:
        angles = 2 * np.pi * np.outer(np.arange(len(taper)), np.fft.rfftfreq(len(taper)))
        basis = taper[:, None] * np.hstack([np.cos(angles), np.sin(angles)])
        self._basis = torch.tensor(basis.astype(np.float32), device=device)
        self._filters = torch.tensor(np.vstack([filters.T, filters.T]), device=device)
        self._hop = hop

    def __call__(self, sounds: Tensor) -> Tensor:
        """The power, as sounds by frames by bands. The first frame begins with the first sample."""
        return (sounds.unfold(1, len(self._basis), self._hop) @ self._basis).square_() @ self._filters


class TorchMelPower:
    """Returns what `MelPower` does."""

    def __init__(self, bands: int, device: torch.device) -> None:
        self._mel, self._device = TorchMel(mel_filters(bands, FFT), TAPER, HOP, device), device

    def __call__(self, sounds: Sequence[Samples], count: int) -> Tensor:
        """Sounds by the first `count` frames by bands."""
        stacked = stack_sounds(sounds, (count - 1) * HOP + FFT // 2, self._device)
        return self._mel(functional.pad(stacked[:, None], (FFT // 2, 0), "reflect")[:, 0])
