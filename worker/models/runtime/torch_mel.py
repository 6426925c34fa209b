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


def stack_audio(windows: Sequence[Samples], length: int, device: torch.device) -> Tensor:
    """Copy windows to the device as one [windows, length] tensor, each truncated or padded with zeros."""
    if device.type != "cuda":
        return _stack(windows, length, device)
    # On a stream of its own, the copy overlaps with the GPU's work on the previous group.
    copy_stream = _copy_stream(device)
    with on_stream(copy_stream):
        stacked = _stack(windows, length, device)
    current = torch.cuda.current_stream(device)
    current.wait_stream(copy_stream)
    stacked.record_stream(current)
    return stacked


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _stack(windows: Sequence[Samples], length: int, device: torch.device) -> Tensor:
    stacked = torch.zeros(len(windows), length, device=device)
    for row, window in zip(stacked, windows, strict=True):
        samples = torch.from_numpy(np.require(window[:length], np.float32, ["C", "W"]))
        row[: len(samples)].copy_(samples, non_blocking=device.type == "cuda")
    return stacked


class TorchMel:
    """A mel power spectrogram. Its Fourier transform is a matrix product, since cuFFT replans for each batch size."""

    def __init__(self, filters: Samples, taper: Samples, hop: int, device: torch.device) -> None:
        angles = 2 * np.pi * np.outer(np.arange(len(taper)), np.fft.rfftfreq(len(taper)))
        basis = taper[:, None] * np.hstack([np.cos(angles), np.sin(angles)])
        self._basis = torch.tensor(basis.astype(np.float32), device=device)
        self._filters = torch.tensor(np.vstack([filters.T, filters.T]), device=device)
        self._hop = hop

    def __call__(self, windows: Tensor) -> Tensor:
        """The power as [windows, frames, bands]. The first frame begins at the first sample."""
        return (windows.unfold(1, len(self._basis), self._hop) @ self._basis).square_() @ self._filters


class TorchMelPower:
    """`MelPower` on torch, for a batch."""

    def __init__(self, bands: int, device: torch.device) -> None:
        self._mel = TorchMel(mel_filters(bands, FFT), TAPER, HOP, device)
        self._device = device

    def __call__(self, windows: Sequence[Samples], count: int) -> Tensor:
        """The power in the first `count` frames, as [windows, frames, bands]."""
        stacked = stack_audio(windows, (count - 1) * HOP + FFT // 2, self._device)
        return self._mel(functional.pad(stacked[:, None], (FFT // 2, 0), "reflect")[:, 0])
