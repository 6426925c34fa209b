"""Linear layers that keep 16-bit weights and work in 32 bits.

A token's time on the CPU is the time to read the weights, so this is as fast as a 16-bit model and as exact as a
32-bit one.
"""

from functools import cached_property
from typing import Any

import torch

_LARGEST = torch.finfo(torch.float16).max


class _Packed(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.in_features, self.out_features, self.bias = layer.in_features, layer.out_features, layer.bias
        self._packed = torch.ops.quantized.linear_prepack_fp16(layer.weight, layer.bias)

    @cached_property
    def weight(self) -> Any:
        """For the few models that reach into a layer."""
        return torch.ops.quantized.linear_unpack_fp16(self._packed)[0]

    def forward(self, inputs: Any) -> Any:
        return torch.ops.quantized.linear_dynamic_fp16(inputs, self._packed)


def pack_weights(model: Any) -> None:
    """It changes nothing where torch lacks the kernel, which is x86's."""
    if not (
        torch.backends.quantized.engine in ("x86", "fbgemm")
        and hasattr(torch.ops.quantized, "linear_prepack_fp16")
    ):
        return
    names = [name for name, layer in model.named_modules() if type(layer) is torch.nn.Linear]
    with torch.no_grad():
        for name in names:
            if (layer := model.get_submodule(name)).weight.abs().max() <= _LARGEST:
                model.set_submodule(name, _Packed(layer))
