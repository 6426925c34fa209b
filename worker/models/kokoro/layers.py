"""The layers that Kokoro's networks share. A batch gives each row what it would get alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import rnn

from speechfleet.worker.models.kokoro.checkpoint import Checkpoint
from speechfleet.worker.models.kokoro.convolutions import Convolution
from speechfleet.worker.models.runtime.torch_layers import Linear

_EPSILON = 1e-5


@dataclass(frozen=True)
class Lengths:
    """How much of each row of a batch is not padding."""

    steps: tuple[int, ...]
    #: How many steps each stands for in the statistics, as [rows, 1, time]. Zero for padding.
    weights: Tensor

    @classmethod
    def of(cls, steps: Sequence[int], device: torch.device) -> "Lengths":
        is_real = torch.arange(max(steps)) < torch.tensor(steps)[:, None, None]
        return cls(tuple(steps), is_real.float().to(device))

    def times(self, factor: int, more: int = 0) -> "Lengths":
        weights = functional.pad(self.weights.repeat_interleave(factor, 2), (more, 0), value=1)
        return Lengths(tuple(each * factor + more for each in self.steps), weights)

    @cached_property
    def counts(self) -> Tensor:
        return self.weights.sum(2, keepdim=True)

    @cached_property
    def mask(self) -> Tensor | None:
        return None if len(set(self.steps)) == 1 else self.weights.transpose(1, 2) > 0

    def clear(self, x: Tensor, start: int = 0) -> Tensor:
        """Zero the padding in place. `x` holds the steps from `start` on."""
        return x if self.mask is None else x.masked_fill_(~self.mask[:, start : start + x.shape[1]], 0)

    def moments(self, x: Tensor, start: int = 0) -> Tensor:
        """The sums over time of the values and of their squares."""
        weights = self.weights[..., start : start + x.shape[1]]
        return torch.stack([weights @ x, weights @ x.square()])


class StyleNorm:
    """Instance normalisation, with a scale and a shift that the style sets."""

    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        self._linear = Linear(*checkpoint.layer(f"{name}/fc"))

    def affine(self, style: Tensor) -> tuple[Tensor, Tensor]:
        scale, shift = self._linear(style)[:, None].chunk(2, -1)
        return scale + 1, shift

    def terms(self, sums: Tensor, style: Tensor, lengths: Lengths) -> tuple[Tensor, Tensor]:
        """What to multiply a signal with these `moments` by, and then to add."""
        (scale, shift), (mean, square) = self.affine(style), sums / lengths.counts
        scale = scale * ((square - mean * mean).clamp_(min=0) + _EPSILON).rsqrt_()
        return scale, shift - mean * scale

    def __call__(self, x: Tensor, style: Tensor, lengths: Lengths) -> Tensor:
        # Centred first, since the pitch's mean is far larger than its spread.
        x = x - lengths.weights @ x / lengths.counts
        scale, shift = self.terms(lengths.moments(x), style, lengths)
        return torch.addcmul(shift, x, scale)


class Recurrent:
    """An LSTM in both directions."""

    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        inputs, states, biases = checkpoint.layer(name)[:3]
        self._lstm = nn.LSTM(
            inputs.shape[2], states.shape[2], batch_first=True, bidirectional=True, device=checkpoint.device
        ).requires_grad_(False)
        given = (each[way] for way in (0, 1) for each in (inputs, states, *biases.chunk(2, 1)))
        for own, gates in zip(self._lstm.parameters(), given, strict=True):
            own.copy_(
                torch.cat([gates.chunk(4)[index] for index in (0, 2, 3, 1)])
            )  # ONNX's order of gates differs.

    def __call__(self, x: Tensor, lengths: Lengths) -> Tensor:
        if lengths.mask is None:
            return self._lstm(x)[0]
        packed = rnn.pack_padded_sequence(x, lengths.steps, batch_first=True, enforce_sorted=False)
        return rnn.pad_packed_sequence(self._lstm(packed)[0], batch_first=True)[0]


class StyleBlock:
    """A residual block of two convolutions. One that has a `pool` doubles the rate."""

    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        self._norms = [StyleNorm(checkpoint, f"{name}/norm{number}") for number in (1, 2)]
        self._convolutions = [Convolution(*checkpoint.layer(f"{name}/conv{number}")) for number in (1, 2)]
        self._skip = (
            Convolution(*checkpoint.layer(skip)) if (skip := f"{name}/conv1x1") in checkpoint else None
        )
        self._pool = checkpoint.layer(pool) if (pool := f"{name}/pool") in checkpoint else None

    def __call__(self, x: Tensor, style: Tensor, lengths: Lengths) -> tuple[Tensor, Lengths]:
        y, skipped = self._activate(0, x, style, lengths), self._skip(x) if self._skip else x
        if self._pool:
            (before, centre, after), bias = self._pool[0][:, 0].T, self._pool[1]
            between = y * after + functional.pad(y[:, 1:], (0, 0, 0, 1)) * before
            lengths, skipped = lengths.times(2), skipped.repeat_interleave(2, 1)
            y = lengths.clear(torch.stack([y * centre, between], 2).flatten(1, 2) + bias)
        y = self._convolutions[1](self._activate(1, self._convolutions[0](y), style, lengths))
        return y.add_(skipped).div_(math.sqrt(2)), lengths

    def _activate(self, number: int, x: Tensor, style: Tensor, lengths: Lengths) -> Tensor:
        return lengths.clear(functional.leaky_relu_(self._norms[number](x, style, lengths), 0.2))
