"""Convolutions as matrix products, on [rows, time, channels]. They need no plan for each new length, as cuDNN does."""

import math

import torch
from torch import Tensor
from torch.nn import functional

#: The steps that a Fourier transform takes.
_TILE = 32


class Convolution:
    def __init__(self, weight: Tensor, bias: Tensor | None = None, *, stride: int = 1) -> None:
        """`weight` is [out, in, taps]."""
        self._weight, self._bias = weight.permute(2, 1, 0).flatten(0, 1).contiguous(), bias
        self._stride, self.reach = stride, weight.shape[2] - 1

    def __call__(self, x: Tensor, padding: int | None = None) -> Tensor:
        padding = (self.reach + 2 - self._stride) // 2 if padding is None else padding
        return self.valid(functional.pad(x, (0, 0, padding, padding)) if padding else x)

    def valid(self, x: Tensor) -> Tensor:
        """With no padding."""
        windows = x.unfold(1, self.reach + 1, self._stride)
        return functional.linear(windows.transpose(2, 3).flatten(2).contiguous(), self._weight.T, self._bias)


class Upsampling:
    """A transposed convolution with twice as many taps as its stride."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        self.stride = stride = weight.shape[2] // 2
        halves = weight.unflatten(2, (2, stride)).flip(2).permute(3, 1, 0, 2).flatten(0, 1)
        self._convolution = Convolution(halves, bias.repeat(stride))

    def __call__(self, x: Tensor) -> Tensor:
        steps = self._convolution(x, 1).view(len(x), (x.shape[1] + 1) * self.stride, -1)
        return steps[:, self.stride // 2 : -self.stride // 2]


class FastConvolution:
    """The same result as a `Convolution` with no bias, in a third to a half of the multiplications.

    It transforms overlapping tiles so that convolving them becomes multiplying, and transforms the products back.
    """

    def __init__(self, weight: Tensor, *, dilation: int = 1) -> None:
        taps = weight.shape[2]
        transforms = _winograd() if taps == 3 else _fourier(taps)
        self._forward, of_weight, self._backward = (each.to(weight).contiguous() for each in transforms)
        self._weight = torch.einsum("ft,oit->fio", of_weight, weight).contiguous()
        self._tile, self._outputs, self._dilation = self._forward.shape[1], len(self._backward), dilation
        self.reach, self.multiple = (taps - 1) * dilation, self._outputs * dilation

    def valid(self, x: Tensor) -> Tensor:
        """With no padding. `x` has the `reach` more than a `multiple` of steps."""
        rows, _, channels = x.shape
        # A dilated convolution is a plain one over each of several interleaved series.
        tiles = x.view(rows, -1, self._dilation * channels).unfold(1, self._tile, self._outputs)
        spectra = self._forward @ tiles.permute(3, 0, 1, 2).reshape(self._tile, -1)
        products = torch.bmm(spectra.view(len(spectra), -1, channels), self._weight)
        steps = (self._backward @ products.flatten(1)).view(self._outputs, rows, tiles.shape[1], -1)
        return steps.permute(1, 2, 0, 3).reshape(rows, -1, channels)


def _fourier(taps: int) -> tuple[Tensor, Tensor, Tensor]:
    """The transforms of a tile, of the taps, and back.

    The frequencies lie halfway between the usual ones, so that all are complex, and each takes three real products.
    """
    steps = torch.arange(_TILE, dtype=torch.float64)
    angles = torch.outer(steps[: _TILE // 2] + 0.5, steps) * (2 * math.pi / _TILE)
    cos, sin = angles.cos(), angles.sin()
    backward = torch.cat([cos - sin, -sin, -cos])[:, : _TILE - taps + 1].T * 2 / _TILE
    return torch.cat([cos - sin, cos, -sin]), torch.cat([cos, sin - cos, cos + sin])[:, :taps], backward


def _winograd() -> tuple[Tensor, Tensor, Tensor]:
    """The same for three taps, by the values of polynomials at eight points. More points would lose precision."""
    points = torch.tensor([0, 1, -1, 2, -2, 0.5, -0.5], dtype=torch.float64)

    def powers(count: int) -> Tensor:
        """The last row is for the point at infinity."""
        return torch.cat(
            [torch.vander(points, count, increasing=True), torch.eye(count, dtype=points.dtype)[-1:]]
        )

    return powers(8).inverse().T, powers(3), powers(6).T
