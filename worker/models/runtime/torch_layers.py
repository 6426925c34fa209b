"""Layers for the networks that run on plain torch, which load quickly since transformers is not imported."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from speechfleet.worker.models.runtime.weights import SavedModel


@dataclass(frozen=True)
class Linear:
    weight: Tensor
    bias: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    bias: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, self.weight.shape, self.weight, self.bias)


class TorchWeights:
    """Reads a saved model's tensors straight to a device, one at a time."""

    def __init__(self, model: SavedModel, device: torch.device, dtype: torch.dtype) -> None:
        self._readers = model.readers("pt")
        self.device = device
        self.dtype = dtype

    def __contains__(self, name: str) -> bool:
        return name in self._readers

    def __getitem__(self, name: str) -> Tensor:
        # Move first and convert second, or torch would convert on the host. The copy detaches the tensor from the
        # memory-mapped file, which may change later.
        return self._readers[name]().to(self.device).to(self.dtype, copy=True)

    def layer(self, name: str) -> tuple[Tensor, Tensor]:
        weight = self[f"{name}.weight"]
        bias = self[f"{name}.bias"] if f"{name}.bias" in self else weight.new_zeros(len(weight))
        return weight, bias

    def linear(self, *names: str) -> Linear:
        """Fuse layers that read the same input into one linear layer. A pointwise convolution counts as linear."""
        weights, biases = zip(*map(self.layer, names), strict=True)
        return Linear(torch.cat(weights).flatten(1), torch.cat(biases))

    def norm(self, name: str) -> Norm:
        return Norm(*self.layer(name))


@contextmanager
def inference() -> Iterator[None]:
    """Inference mode, with every attention backend but cuDNN's, which compiles a kernel for each new shape."""
    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with torch.inference_mode(), sdpa_kernel(kernels):
        yield


def attend(
    queries: Tensor, stacked: Tensor, bias: Tensor | None = None, *, is_causal: bool = False
) -> Tensor:
    """Scaled dot-product attention. `stacked` holds the keys and the values, along its first axis."""
    return functional.scaled_dot_product_attention(queries, stacked[0], stacked[1], bias, is_causal=is_causal)


def capability(device: torch.device) -> int:
    """A GPU's major compute capability, and zero for any other device."""
    return int(torch.cuda.get_device_capability(device)[0]) if device.type == "cuda" else 0


def split_heads(x: Tensor, parts: int, heads: int) -> Tensor:
    """Reshape [rows, length, parts * width] to [parts, rows, heads, length, width / heads], with no copy."""
    return x.unflatten(-1, (parts, heads, -1)).permute(2, 0, 3, 1, 4)


def join_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def noise_like(x: Tensor) -> Tensor:
    """Gaussian noise from a fixed seed, to compare a fast path with the plain one on."""
    return x.new_empty(x.shape).normal_(generator=torch.Generator(x.device).manual_seed(0))
