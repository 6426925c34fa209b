"""The vocoder's residual blocks, which do nine tenths of Kokoro's arithmetic."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from speechfleet.worker.models.kokoro.checkpoint import Checkpoint
from speechfleet.worker.models.kokoro.convolutions import (
    FastConvolution,
    PolyphaseConvolution,
    ValidConvolution,
)
from speechfleet.worker.models.kokoro.layers import StyleNorm
from speechfleet.worker.models.kokoro.tiles import Layout
from speechfleet.worker.models.runtime.compiled import Compiled, Compiling
from speechfleet.worker.models.runtime.padding import round_up

#: On the CPU a layer works on slices of about this many steps, so that its data stays in the CPU's cache.
_CPU_SLICE_STEPS = 2400
#: The zeros around a convolution's input. They cover the widest context, and the rounding of a length to a `multiple`.
_ZEROS_BEFORE, _ZEROS_AFTER = 32, 160


@dataclass(frozen=True)
class Cores:
    """CPU threads that each run a whole layer on their own slices of time.

    torch's intra-op threads are slower here, since they synchronise after every small operator.
    """

    count: int = 1
    map: Callable[[Callable[[int], Tensor], range], Iterable[Tensor]] = map


class Signal(NamedTuple):
    #: [frames, steps, channels]
    values: Tensor
    #: Each frame's sum and sum of squares, for AdaIN. They are in float32, since float16 would overflow.
    sums: Tensor

    @classmethod
    def of(cls, values: Tensor) -> "Signal":
        if values.is_cpu:
            squares = values.float().square().sum(1)
        else:
            # On a GPU, a norm reads the values once and makes no float32 copy. On a CPU, it is not vectorised.
            squares = torch.linalg.vector_norm(values, dim=1, dtype=torch.float32).square()
        return cls(values, torch.cat([values.sum(1, dtype=torch.float32), squares], 1))


def activate(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """y + sin²(y), where y is `x` scaled and shifted by frame. The result is [time, channels], between zeros."""
    frames, steps, channels = x.shape
    padded = x.new_empty(_ZEROS_BEFORE + frames * steps + _ZEROS_AFTER, channels)
    padded[:_ZEROS_BEFORE].zero_()
    padded[-_ZEROS_AFTER:].zero_()
    y = padded[_ZEROS_BEFORE:-_ZEROS_AFTER].view_as(x)
    sine = torch.addcmul(shift[:, None], x, scale[:, None], out=y).sin()
    y.addcmul_(sine, sine)
    return padded


class Arithmetic:
    """What the layers at one of the vocoder's rates share: their precision, and a build of `activate`."""

    def __init__(
        self, steps: int, channels: int, precision: torch.dtype, compiling: Compiling | None
    ) -> None:
        def example(frames: int) -> tuple[Tensor, ...]:
            assert compiling
            shapes = ((frames, steps, channels), (frames, channels), (frames, channels))
            return tuple(torch.randn(each, dtype=precision, device=compiling.device) for each in shapes)

        self.precision = precision
        self.activate = Compiled(
            activate, lambda: (example(500), example(50)), compiling, variant=(steps, channels, precision)
        )


class SnakeLayer:
    """AdaIN, the Snake activation x + sin²(ax) / a, and a convolution whose bias is left to the caller."""

    def __init__(
        self, checkpoint: Checkpoint, block: str, suffix: str, dilation: int, arithmetic: Arithmetic
    ) -> None:
        precision, self._activate = arithmetic.precision, arithmetic.activate
        self._norm = StyleNorm(checkpoint, f"{block}/adain{suffix}")
        self._alpha = checkpoint.tensor(f"{block[1:].replace('/', '.')}.alpha{suffix}").flatten()
        weight, self.bias = checkpoint.layer(f"{block}/convs{suffix}")
        # With a folded into AdaIN's scale and 1 / a into the weights, the activation is y + sin²(y).
        weight = (weight / self._alpha[:, None]).to(precision)
        method = FastConvolution if precision == torch.float32 else PolyphaseConvolution
        self._convolution: ValidConvolution = method(weight, dilation=dilation)

    def __call__(self, x: Signal, layout: Layout, cores: Cores, residual: Tensor | None = None) -> Signal:
        frames, steps, _ = x.values.shape
        scale, shift = self._scale_and_shift(x, layout)

        def run(start: int, end: int) -> Signal:
            y = self._convolve(x.values, scale, shift, start, end)
            return Signal.of(y if residual is None else y.add_(residual[start:end]))

        if not x.values.is_cpu:
            return run(0, frames)

        slices = cores.count * math.ceil(frames * steps / cores.count / _CPU_SLICE_STEPS)
        size = math.ceil(frames / slices)
        values = torch.empty_like(x.values)

        def run_slice(start: int) -> Tensor:
            values[start : start + size], sums = run(start, min(start + size, frames))
            return sums

        sums = cores.map(torch.inference_mode()(run_slice), range(0, frames, size))
        return Signal(values, torch.cat(list(sums)))

    def _scale_and_shift(self, x: Signal, layout: Layout) -> tuple[Tensor, Tensor]:
        """What takes each frame to the activation's input. Both are zero in a gap, so a gap needs no mask."""
        mean, square = (layout.sentence_means(x.sums) / x.values.shape[1]).chunk(2, 1)
        variance = torch.addcmul(square, mean, mean, value=-1).clamp_(min=0)
        scale, shift = self._norm.for_variance(variance, layout.styles)
        both = torch.stack([scale, torch.addcmul(shift, mean, scale, value=-1)]) * self._alpha
        scale, shift = layout.to_frames(both).to(x.values.dtype)
        return scale, shift

    def _convolve(self, x: Tensor, scale: Tensor, shift: Tensor, start: int, end: int) -> Tensor:
        """The layer's output for the frames from `start` to `end`."""
        _, steps, channels = x.shape
        context = self._convolution.context
        halo = math.ceil(context / 2 / steps)
        read = slice(max(0, start - halo), end + halo)
        padded = self._activate(x[read], scale[read], shift[read])
        first = _ZEROS_BEFORE + (start - read.start) * steps - context // 2
        length = (end - start) * steps
        y = self._convolution(padded.narrow(0, first, round_up(length, self._convolution.multiple) + context))
        return y[:length].view(-1, steps, channels)


class SnakeBlock:
    def __init__(self, checkpoint: Checkpoint, name: str, arithmetic: Arithmetic) -> None:
        self._pairs = [
            (
                SnakeLayer(checkpoint, name, f"1.{number}", dilation, arithmetic),
                SnakeLayer(checkpoint, name, f"2.{number}", 1, arithmetic),
            )
            for number, dilation in enumerate((1, 3, 5))
        ]
        # AdaIN cancels any bias before it, so only the biases on the residual path matter. They are added at the end.
        self._bias = torch.stack([second.bias for _, second in self._pairs]).sum(0).to(arithmetic.precision)

    def __call__(self, x: Signal, layout: Layout, cores: Cores) -> Tensor:
        """The block's output, as [time, channels]."""
        for first, second in self._pairs:
            x = second(first(x, layout, cores), layout, cores, residual=x.values)
        return x.values.add_(self._bias).flatten(0, 1)
