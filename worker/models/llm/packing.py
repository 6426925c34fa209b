"""Linear layers that store their weights in float16 and compute in float32.

Decoding on the CPU is bound by reading the weights, so these layers have float16's speed and float32's precision.
"""

from functools import cached_property
from typing import Any

import torch

_MAX_FLOAT16 = torch.finfo(torch.float16).max


class _Fp16Linear(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.in_features = layer.in_features
        self.out_features = layer.out_features
        self.bias = layer.bias
        self._packed = torch.ops.quantized.linear_prepack_fp16(layer.weight, layer.bias)

    @cached_property
    def weight(self) -> Any:
        """The unpacked weight, for the few models that read a layer's weight directly."""
        return torch.ops.quantized.linear_unpack_fp16(self._packed)[0]

    def forward(self, inputs: Any) -> Any:
        return torch.ops.quantized.linear_dynamic_fp16(inputs, self._packed)


def pack_weights(model: Any) -> None:
    """Pack each linear layer whose weights fit float16. Does nothing without torch's kernel, which needs x86."""
    if not (
        torch.backends.quantized.engine in ("x86", "fbgemm")
        and hasattr(torch.ops.quantized, "linear_prepack_fp16")
    ):
        return
    names = [name for name, layer in model.named_modules() if type(layer) is torch.nn.Linear]
    with torch.no_grad():
        for name in names:
            layer = model.get_submodule(name)
            if layer.weight.abs().max() <= _MAX_FLOAT16:
                model.set_submodule(name, _Fp16Linear(layer))
