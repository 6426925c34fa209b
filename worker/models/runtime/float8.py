"""Linear layers that multiply in FP8, with a scale for each row of the weights and of the activations."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from speechfleet.worker.models.runtime.torch_layers import Linear

_FLOAT8 = torch.float8_e4m3fn
_MAX_VALUE = torch.finfo(_FLOAT8).max


@dataclass(frozen=True)
class Float8Linear(Linear):
    """It uses FP8 only when compiled. Run eagerly, quantising the activations would cost more than FP8 saves."""

    quantised: Tensor
    scales: Tensor

    @classmethod
    def of(cls, linear: Linear) -> Self:
        return cls(linear.weight, linear.bias, *_quantise(linear.weight))

    def __call__(self, x: Tensor) -> Tensor:
        return self.in_float8(x) if torch.compiler.is_compiling() else Linear.__call__(self, x)

    def in_float8(self, x: Tensor) -> Tensor:
        rows, scales = _quantise(x.flatten(0, -2))
        y = torch._scaled_mm(
            rows, self.quantised.T, scales, self.scales.T, self.bias, out_dtype=x.dtype, use_fast_accum=True
        )
        return y.unflatten(0, x.shape[:-1])


def _quantise(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = rows.abs().amax(dim=1, keepdim=True).float().clamp(min=1e-12) / _MAX_VALUE
    return (rows / scales).clamp(-_MAX_VALUE, _MAX_VALUE).to(_FLOAT8), scales
