"""Convolutions as matrix products on [..., time, channels], since cuDNN would build a plan for each new length."""

import math
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

#: The length of the tiles that `FastConvolution` takes a Fourier transform of.
_FOURIER_TILE = 32


class Convolution:
    """Multiplies in its weight's precision, and returns its input's."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None, *, stride: int = 1) -> None:
        """`weight` is [out, in, taps]."""
        self._weight = weight.permute(2, 1, 0).flatten(0, 1).contiguous()
        self._bias = bias
        self._taps = weight.shape[2]
        self._stride = stride

    def __call__(self, x: Tensor, padding: tuple[int, int] | None = None) -> Tensor:
        """`padding` is the zeros before and after `x`. By default, the output has one step for each stride."""
        before, after = padding or 2 * ((self._taps + 1 - self._stride) // 2,)
        padded = x.to(self._weight.dtype)
        if before or after:
            padded = functional.pad(padded, (0, 0, before, after))
        windows = padded.unfold(-2, self._taps, self._stride).transpose(-2, -1).flatten(-2)
        return functional.linear(windows.contiguous(), self._weight.T, self._bias).to(x.dtype)


class Upsampling:
    """A transposed convolution with twice as many taps as its stride."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        self._stride = stride = weight.shape[2] // 2
        halves = weight.unflatten(2, (2, stride)).flip(2).permute(3, 1, 0, 2).flatten(0, 1)
        self._convolution = Convolution(halves, bias.repeat(stride))

    def __call__(self, x: Tensor) -> Tensor:
        y = self._convolution(x, (1, 1)).view((len(x) + 1) * self._stride, -1)
        return y[self._stride // 2 : -self._stride // 2]


class ValidConvolution(Protocol):
    """A convolution of a contiguous [time, channels] signal, with no padding and no bias.

    The signal's length must be `context` plus a multiple of `multiple`. The output is shorter by `context`.
    """

    context: int
    multiple: int

    def __call__(self, x: Tensor) -> Tensor: ...


class PolyphaseConvolution:
    """A direct convolution that copies no windows. It suits tensor cores, for which bytes cost more than products.

    Windows that start `taps` steps apart lie end to end in memory, and so already form a matrix. One batched product
    takes that matrix at each of the `taps` phases, and writes its rows between the other phases'.
    """

    def __init__(self, weight: Tensor, *, dilation: int = 1) -> None:
        self._taps = taps = weight.shape[2]
        self._weight = weight.permute(2, 1, 0).flatten(0, 1).contiguous().expand(taps, -1, -1)
        self._dilation = dilation
        self.context = (taps - 1) * dilation
        self.multiple = taps * dilation

    def __call__(self, x: Tensor) -> Tensor:
        channels = x.shape[1]
        y = x.new_empty(len(x) - self.context, self._weight.shape[2])
        # A dilated convolution is an undilated one on each of `dilation` interleaved signals.
        for offset in range(self._dilation):
            signal = x[offset :: self._dilation].contiguous()
            windows = signal.flatten().unfold(0, self._taps * channels, channels)
            torch.bmm(self._by_phase(windows), self._weight, out=self._by_phase(y[offset :: self._dilation]))
        return y

    def _by_phase(self, steps: Tensor) -> Tensor:
        return steps.unflatten(0, (-1, self._taps)).transpose(0, 1)


class FastConvolution:
    """A convolution in a third to a half of the multiplications. Its transforms need float32's precision.

    The input is cut into overlapping tiles, each of which is convolved by a product in the Winograd or Fourier domain.
    """

    def __init__(self, weight: Tensor, *, dilation: int = 1) -> None:
        taps = weight.shape[2]
        transforms = _winograd() if taps == 3 else _fourier(taps)
        self._forward, weight_transform, self._backward = (
            each.to(weight).contiguous() for each in transforms
        )
        self._weight = torch.einsum("ft,oit->fio", weight_transform, weight).contiguous()
        self._tile = self._forward.shape[1]
        self._outputs = len(self._backward)
        self._dilation = dilation
        self.context = (taps - 1) * dilation
        self.multiple = self._outputs * dilation

    def __call__(self, x: Tensor) -> Tensor:
        channels = x.shape[1]
        # Dilation is done by folding every `dilation` time steps into one, and convolving the result without dilation.
        tiles = x.view(-1, self._dilation * channels).unfold(0, self._tile, self._outputs)
        spectra = self._forward @ tiles.permute(2, 0, 1).reshape(self._tile, -1)
        products = torch.bmm(spectra.view(len(spectra), -1, channels), self._weight)
        y = (self._backward @ products.flatten(1)).view(self._outputs, len(tiles), -1)
        return y.transpose(0, 1).reshape(-1, channels)


def _fourier(taps: int) -> tuple[Tensor, Tensor, Tensor]:
    """The matrices of a Fourier convolution: the tile's transform, the taps' transform, and the inverse.

    The frequencies are offset by half a bin, so that there are no purely real bins to treat apart. Each bin's complex
    product takes three real ones.
    """
    positions = torch.arange(_FOURIER_TILE, dtype=torch.float64)
    angles = torch.outer(positions[: _FOURIER_TILE // 2] + 0.5, positions) * (2 * math.pi / _FOURIER_TILE)
    cos, sin = angles.cos(), angles.sin()
    backward = torch.cat([cos - sin, -sin, -cos])[:, : _FOURIER_TILE - taps + 1].T * 2 / _FOURIER_TILE
    return torch.cat([cos - sin, cos, -sin]), torch.cat([cos, sin - cos, cos + sin])[:, :taps], backward


def _winograd() -> tuple[Tensor, Tensor, Tensor]:
    """The matrices of a Winograd convolution with three taps, at eight points. More would lose precision."""
    points = torch.tensor([0, 1, -1, 2, -2, 0.5, -0.5], dtype=torch.float64)

    def powers(count: int) -> Tensor:
        """The Vandermonde matrix of the points, with a last row for the point at infinity."""
        return torch.cat(
            [torch.vander(points, count, increasing=True), torch.eye(count, dtype=points.dtype)[-1:]]
        )

    return powers(8).inverse().T, powers(3), powers(6).T
