"""Convolutions as matrix products on [rows, time, channels], since cuDNN would build a plan for each new length."""

import math

import torch
from torch import Tensor
from torch.nn import functional

#: The length of the tiles that `FastConvolution` takes a Fourier transform of.
_FOURIER_TILE = 32


class Convolution:
    def __init__(self, weight: Tensor, bias: Tensor | None = None, *, stride: int = 1) -> None:
        """`weight` is [out, in, taps]."""
        self._weight = weight.permute(2, 1, 0).flatten(0, 1).contiguous()
        self._bias = bias
        self._stride = stride
        #: How much shorter an unpadded convolution's output is than its input, at a stride of one.
        self.context = weight.shape[2] - 1

    def __call__(self, x: Tensor, padding: int | None = None) -> Tensor:
        padding = (self.context + 2 - self._stride) // 2 if padding is None else padding
        return self.valid(functional.pad(x, (0, 0, padding, padding)) if padding else x)

    def valid(self, x: Tensor) -> Tensor:
        """Convolve with no padding."""
        windows = x.unfold(1, self.context + 1, self._stride)
        return functional.linear(windows.transpose(2, 3).flatten(2).contiguous(), self._weight.T, self._bias)


class Upsampling:
    """A transposed convolution with twice as many taps as its stride."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        self.stride = stride = weight.shape[2] // 2
        halves = weight.unflatten(2, (2, stride)).flip(2).permute(3, 1, 0, 2).flatten(0, 1)
        self._convolution = Convolution(halves, bias.repeat(stride))

    def __call__(self, x: Tensor) -> Tensor:
        y = self._convolution(x, 1).view(len(x), (x.shape[1] + 1) * self.stride, -1)
        return y[:, self.stride // 2 : -self.stride // 2]


class FastConvolution:
    """The same result as a `Convolution` with no bias, in a third to a half of the multiplications.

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

    def valid(self, x: Tensor) -> Tensor:
        """Convolve with no padding. The length of `x` must be `self.context` plus a multiple of `self.multiple`."""
        rows, _, channels = x.shape
        # Dilation is done by folding every `dilation` time steps into one, and convolving the result without dilation.
        tiles = x.view(rows, -1, self._dilation * channels).unfold(1, self._tile, self._outputs)
        spectra = self._forward @ tiles.permute(3, 0, 1, 2).reshape(self._tile, -1)
        products = torch.bmm(spectra.view(len(spectra), -1, channels), self._weight)
        y = (self._backward @ products.flatten(1)).view(self._outputs, rows, tiles.shape[1], -1)
        return y.permute(1, 2, 0, 3).reshape(rows, -1, channels)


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
