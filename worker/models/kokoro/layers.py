"""The layers that Kokoro's networks share. All mask their padding, so that batching doesn't change a row's result."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import rnn

from speechfleet.worker.models.kokoro.checkpoint import Checkpoint
from speechfleet.worker.models.kokoro.convolutions import Convolution
from speechfleet.worker.models.kokoro.transfers import to_device
from speechfleet.worker.models.runtime.torch_layers import Linear

_EPSILON = 1e-5


@dataclass(frozen=True)
class Lengths:
    """The unpadded length of each row of a batch."""

    sizes: tuple[int, ...]
    #: As [rows, 1, time], one for each real position and zero for padding.
    weights: Tensor

    @classmethod
    def of(cls, sizes: Sequence[int], device: torch.device) -> "Lengths":
        is_real = np.arange(max(sizes)) < np.array(sizes)[:, None, None]
        return cls(tuple(sizes), to_device(is_real, device).float())

    def doubled(self) -> "Lengths":
        return Lengths(tuple(2 * each for each in self.sizes), self.weights.repeat_interleave(2, 2))

    @cached_property
    def mask(self) -> Tensor | None:
        return None if len(set(self.sizes)) == 1 else self.weights.transpose(1, 2) > 0

    def zero_padding(self, x: Tensor) -> Tensor:
        """Zero the padding in place."""
        return x if self.mask is None else x.masked_fill_(~self.mask, 0)

    def mean(self, x: Tensor) -> Tensor:
        return self.weights @ x / self._counts

    @cached_property
    def _counts(self) -> Tensor:
        return self.weights.sum(2, keepdim=True)


class StyleNorm:
    """Adaptive instance normalisation (AdaIN), whose scale and shift come from the style vector."""

    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        weight, bias = checkpoint.layer(f"{name}/fc")
        # The checkpoint's layer predicts the scale less one.
        bias[: len(bias) // 2] += 1
        self._linear = Linear(weight, bias)

    def affine(self, style: Tensor) -> tuple[Tensor, Tensor]:
        scale, shift = self._linear(style).chunk(2, -1)
        return scale, shift

    def for_variance(self, variance: Tensor, style: Tensor) -> tuple[Tensor, Tensor]:
        """The scale and shift that apply AdaIN to a signal with this variance and a mean of zero."""
        scale, shift = self.affine(style)
        return scale * (variance + _EPSILON).rsqrt_(), shift

    def __call__(self, x: Tensor, style: Tensor, lengths: Lengths) -> Tensor:
        # Subtract the mean before squaring. The mean of a pitch curve is far larger than its spread, so a variance from
        # the raw sums would lose precision.
        x = x - lengths.mean(x)
        scale, shift = self.for_variance(lengths.mean(x.square()), style[:, None])
        return torch.addcmul(shift, x, scale)


class BiLstm:
    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        inputs, states, biases = checkpoint.layer(name)[:3]
        self._lstm = nn.LSTM(
            inputs.shape[2], states.shape[2], batch_first=True, bidirectional=True, device=checkpoint.device
        ).requires_grad_(False)
        stored = (each[direction] for direction in (0, 1) for each in (inputs, states, *biases.chunk(2, 1)))
        for parameter, gates in zip(self._lstm.parameters(), stored, strict=True):
            # Reorder gates from ONNX's (input, output, forget, cell) to torch's (input, forget, cell, output).
            parameter.copy_(torch.cat([gates.chunk(4)[index] for index in (0, 2, 3, 1)]))

    def __call__(self, x: Tensor, lengths: Lengths) -> Tensor:
        if lengths.mask is None:
            return self._lstm(x)[0]
        packed = rnn.pack_padded_sequence(x, lengths.sizes, batch_first=True, enforce_sorted=False)
        return rnn.pad_packed_sequence(self._lstm(packed)[0], batch_first=True)[0]


class StyleBlock:
    """A residual block of two convolutions with AdaIN. If its weights include a `pool`, it upsamples by two."""

    def __init__(self, checkpoint: Checkpoint, name: str, precision: torch.dtype = torch.float32) -> None:
        """Only the convolutions' products are in `precision`."""
        self._norms = [StyleNorm(checkpoint, f"{name}/norm{number}") for number in (1, 2)]
        self._convolutions = [
            Convolution(*checkpoint.layer(f"{name}/conv{number}", precision)) for number in (1, 2)
        ]
        skip, pool = f"{name}/conv1x1", f"{name}/pool"
        self._skip = Convolution(*checkpoint.layer(skip, precision)) if skip in checkpoint else None
        self._pool = checkpoint.layer(pool) if pool in checkpoint else None

    def __call__(self, x: Tensor, style: Tensor, lengths: Lengths) -> tuple[Tensor, Lengths]:
        y = self._activate(0, x, style, lengths)
        skipped = self._skip(x) if self._skip else x
        if self._pool:
            # Upsample by `pool`, a depthwise transposed convolution (three taps, stride two), as elementwise products.
            before, centre, after = self._pool[0][:, 0].T
            bias = self._pool[1]
            between = y * after + functional.pad(y[:, 1:], (0, 0, 0, 1)) * before
            lengths = lengths.doubled()
            skipped = skipped.repeat_interleave(2, 1)
            y = lengths.zero_padding(torch.stack([y * centre, between], 2).flatten(1, 2) + bias)
        y = self._convolutions[1](self._activate(1, self._convolutions[0](y), style, lengths))
        return y.add_(skipped).div_(math.sqrt(2)), lengths

    def _activate(self, number: int, x: Tensor, style: Tensor, lengths: Lengths) -> Tensor:
        return lengths.zero_padding(functional.leaky_relu_(self._norms[number](x, style, lengths), 0.2))
