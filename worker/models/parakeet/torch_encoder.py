"""Parakeet's spectrogram and conformer on torch, for a padded batch. No window changes another's result."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.parakeet.checkpoint import (
    BATCH_NORM_GUARD,
    DEVIATION_GUARD,
    LOG_GUARD,
    Activation,
    Checkpoint,
    EncoderShape,
)
from speechfleet.worker.models.runtime.compiled import Compiled, Compiling
from speechfleet.worker.models.runtime.float8 import Float8Linear
from speechfleet.worker.models.runtime.padding import round_up
from speechfleet.worker.models.runtime.torch_layers import (
    Linear,
    TorchWeights,
    join_heads,
    noise_like,
    split_heads,
)
from speechfleet.worker.models.runtime.torch_mel import TorchMel, stack_audio

#: The activation functions by name. Some work in place, and so overwrite their input.
ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu_,
    "silu": partial(functional.silu, inplace=True),
    "swish": partial(functional.silu, inplace=True),
    "gelu": functional.gelu,
    "tanh": torch.tanh,
}
#: A batch's frame count is padded to a multiple of this, as a GPU's fast kernels need.
_ALIGNMENT = 8
#: The relative error that a compiled block may have against the eager one.
_TOLERANCE, _FLOAT8_TOLERANCE = 0.03, 0.12


class _ConformerBlock:
    def __init__(
        self,
        weights: TorchWeights,
        float32_weights: TorchWeights,
        name: str,
        shape: EncoderShape,
        quantised: Callable[[Linear], Linear],
    ) -> None:
        self._heads = shape.num_attention_heads
        self._activate = ACTIVATIONS[shape.hidden_act]
        self._feed_forwards = [
            (
                weights.norm(f"{name}.norm_feed_forward{number}"),
                quantised(weights.linear(f"{name}.feed_forward{number}.linear1")),
                quantised(weights.linear(f"{name}.feed_forward{number}.linear2")),
            )
            for number in (1, 2)
        ]
        attention = f"{name}.self_attn"
        convolution = f"{name}.conv"
        self._attention_norm = weights.norm(f"{name}.norm_self_att")
        # Attention adds a learned bias to the queries: u for the content term, and v for the position term. u is folded
        # into the queries' projection, so the position term adds only v - u.
        projections = float32_weights.linear(*(f"{attention}.{each}_proj" for each in "qkv"))
        content_bias, distance_bias = (float32_weights[f"{attention}.bias_{each}"] for each in "uv")
        projections.bias[: shape.hidden_size] += content_bias.flatten()
        self._projections = quantised(
            Linear(projections.weight.to(weights.dtype), projections.bias.to(weights.dtype))
        )
        self._distance_bias = (distance_bias - content_bias)[:, None].to(weights.dtype)
        scale = (shape.hidden_size // self._heads) ** -0.5
        self._distance_keys = (float32_weights[f"{attention}.relative_k_proj.weight"] * scale).to(
            weights.dtype
        )
        self._out = quantised(weights.linear(f"{attention}.o_proj"))
        self._convolution_norm = weights.norm(f"{name}.norm_conv")
        self._gated, self._mix = (weights.linear(f"{convolution}.pointwise_conv{each}") for each in (1, 2))
        # Batch normalisation is folded into the convolution before it.
        taps, bias = float32_weights.layer(f"{convolution}.depthwise_conv")
        gain, shift = float32_weights.layer(f"{convolution}.norm")
        gain = gain * (float32_weights[f"{convolution}.norm.running_var"] + BATCH_NORM_GUARD).rsqrt()
        shift = shift + (bias - float32_weights[f"{convolution}.norm.running_mean"]) * gain
        self._taps = (taps * gain[:, None, None])[:, :, None].to(weights.dtype)
        self._shift = shift.to(weights.dtype)
        self._last_norm = weights.norm(f"{name}.norm_out")

    def __call__(self, x: Tensor, distances: Tensor, is_kept: Tensor, key_bias: Tensor) -> Tensor:
        x = x.add(self._feed_forward(x, 0), alpha=0.5)
        x += self._attention(x, distances, key_bias)
        x += self._convolution(x, is_kept)
        return self._last_norm(x.add_(self._feed_forward(x, 1), alpha=0.5))

    def _feed_forward(self, x: Tensor, number: int) -> Tensor:
        norm, up, down = self._feed_forwards[number]
        return down(self._activate(up(norm(x))))

    def _convolution(self, x: Tensor, is_kept: Tensor) -> Tensor:
        """The conformer's convolution module.

        The depthwise convolution needs channels first. The matrix products around it use that layout, to save copies.
        """
        rows, count, width = x.shape
        frames = self._convolution_norm(x).view(-1, width)
        gated = functional.glu(torch.addmm(self._gated.bias[:, None], self._gated.weight, frames.T), dim=0)
        gated = gated.view(1, width, rows, count).mul_(is_kept)
        mixed = functional.conv2d(
            gated, self._taps, self._shift, padding=(0, self._taps.shape[-1] // 2), groups=width
        )
        return self._mix(self._activate(mixed).reshape(width, -1).T).view_as(x)

    def _attention(self, x: Tensor, distances: Tensor, key_bias: Tensor) -> Tensor:
        rows, count, _ = x.shape
        queries, keys, values = split_heads(self._projections(self._attention_norm(x)), 3, self._heads)
        # All windows share the relative positions' keys, so each head needs only one matrix product.
        distance_keys = (self._distance_keys @ distances.T).unflatten(0, (self._heads, -1))
        by_head = (queries + self._distance_bias).transpose(0, 1).flatten(1, 2)
        by_distance = (by_head @ distance_keys).view(self._heads, rows, -1).transpose(0, 1)
        # Transformer-XL's relative shift turns scores by relative position into scores by key frame. Reshaping to rows
        # that are one element shorter moves each row one column further than the row above.
        by_frame = by_distance[..., count - 1 : -1].unflatten(-1, (count, -1))[..., :count]
        bias = torch.add(by_frame, key_bias, out=by_frame.new_empty(by_frame.shape))
        mixed = functional.scaled_dot_product_attention(queries, keys, values, bias)
        return self._out(join_heads(mixed))


class Encoder:
    def __init__(
        self,
        checkpoint: Checkpoint,
        float32_weights: TorchWeights,
        precision: torch.dtype,
        compiling: Compiling | None,
        *,
        has_float8: bool,
    ) -> None:
        self._features = checkpoint.features
        self._shape = checkpoint.shape.encoder
        self._device = float32_weights.device
        self._precision = precision
        weights = TorchWeights(checkpoint, float32_weights.device, precision)
        shape = self._shape
        name = "encoder.subsampling"
        self._mel = TorchMel(
            checkpoint.mel_filters(), checkpoint.taper(), self._features.hop_length, float32_weights.device
        )
        # The first convolution has one input channel, so it runs as a matrix product over patches.
        first = torch.column_stack(
            [each.reshape(len(each), -1) for each in weights.layer(f"{name}.layers.0")]
        )
        self._first = functional.pad(first, (0, -first.shape[1] % _ALIGNMENT))
        #: The later subsampling layers: a strided depthwise convolution, followed by a pointwise one.
        self._subsampling = [
            (weights.layer(f"{name}.layers.{3 * layer - 1}"), weights.linear(f"{name}.layers.{3 * layer}"))
            for layer in range(1, shape.convolutions)
        ]
        scale = math.sqrt(shape.hidden_size) if shape.scale_input else 1
        self._embed = Linear(
            *((each * scale).to(precision) for each in float32_weights.layer(f"{name}.linear"))
        )
        quantised = Float8Linear.of if has_float8 else lambda linear: linear
        self._blocks = [
            _ConformerBlock(weights, float32_weights, f"encoder.layers.{number}", shape, quantised)
            for number in range(shape.num_hidden_layers)
        ]
        self.run_block = Compiled(
            _ConformerBlock.__call__,
            lambda: (self._example(16, 384), self._example(3, 96)),
            compiling,
            variant=(shape, precision, has_float8),
            tolerance=_FLOAT8_TOLERANCE if has_float8 else _TOLERANCE,
        )
        self._project = float32_weights.linear("encoder_projector")

    def embed(self, windows: Sequence[Samples]) -> tuple[Tensor, Tensor]:
        """Returns the conformer's input [windows, frames, width], and each window's frame count [windows, 1]."""
        hop = self._features.hop_length
        frames = round_up(max(map(len, windows)) // hop, _ALIGNMENT * self._shape.stride)
        audio = stack_audio(windows, (frames - 1) * hop + self._features.n_fft // 2, self._device)
        # A copy from pinned memory doesn't wait for the GPU, so the next group is queued while this one runs.
        is_gpu = self._device.type == "cuda"
        lengths = torch.tensor([[len(window)] for window in windows], pin_memory=is_gpu)
        lengths = lengths.to(self._device, non_blocking=is_gpu)
        counts = lengths // hop
        return self._subsample(self._spectrogram(audio, lengths, counts), counts)

    def conformer(self, x: Tensor, counts: Tensor) -> Tensor:
        """Returns the joint network's input, as [windows, frames, width]."""
        shared = self._shared_inputs(x, counts)
        for block in self._blocks:
            x = self.run_block(block, x, *shared)
        return self._project(x.float())

    def _shared_inputs(self, x: Tensor, counts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """What every block takes besides `x`: the relative positions, and the padding as a mask and as a bias."""
        is_kept = self._length_mask(counts, x.shape[1])
        key_bias = x.new_zeros(is_kept.shape).masked_fill(~is_kept, -math.inf)[:, None, None]
        return self._distances(x.shape[1]), is_kept, key_bias

    def _example(self, rows: int, length: int) -> tuple[Any, ...]:
        x = noise_like(self._first.new_empty(rows, length, self._shape.hidden_size))
        counts = length - torch.arange(rows, device=self._device)[:, None]
        return self._blocks[-1], x, *self._shared_inputs(x, counts)

    def _spectrogram(self, audio: Tensor, lengths: Tensor, counts: Tensor) -> Tensor:
        audio = audio - (self._features.preemphasis or 0) * functional.pad(audio[:, :-1], (1, 0))
        audio = functional.pad(
            audio * self._length_mask(lengths, audio.shape[1]), (self._features.n_fft // 2, 0)
        )
        logs = torch.log(self._mel(audio) + LOG_GUARD)
        kept = self._length_mask(counts, logs.shape[1])[..., None]
        counts = counts[..., None]
        centred = (logs - (logs * kept).sum(dim=1, keepdim=True) / counts) * kept
        deviation = (centred.square().sum(dim=1, keepdim=True) / (counts - 1)).sqrt()
        return (centred / (deviation + DEVIATION_GUARD)).to(self._precision)

    def _subsample(self, features: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        """Subsample with channels first, since with channels last cuDNN would compile a kernel for each new shape."""
        shape = self._shape
        kernel, stride = shape.subsampling_conv_kernel_size, shape.subsampling_conv_stride
        padding = (kernel - 1) // 2
        activate = ACTIVATIONS[shape.subsampler_hidden_act]

        def masked(x: Tensor) -> Tensor:
            nonlocal counts
            counts = (counts + 2 * padding - kernel) // stride + 1
            return x.mul_(self._length_mask(counts, x.shape[2])[:, None, :, None])

        def mixed(weight: Tensor, x: Tensor) -> Tensor:
            return torch.bmm(weight.expand(len(x), -1, -1), x.flatten(2)).view(len(x), -1, *x.shape[2:])

        patches = functional.pad(features, [padding] * 4).unfold(1, kernel, stride).unfold(2, kernel, stride)
        patches = patches.permute(0, 3, 4, 1, 2).flatten(1, 2)
        # The patches are padded with ones, which multiply the bias column of `_first`. The length mask goes on the
        # patches, which are far smaller than the output. That is equivalent, as every activation maps zero to zero.
        patches = functional.pad(patches, (0, 0, 0, 0, 0, self._first.shape[1] - kernel**2), value=1)
        x = activate(mixed(self._first, masked(patches)))
        for strided, mix in self._subsampling:
            x = functional.conv2d(x, *strided, stride, padding, groups=x.shape[1])
            x = masked(activate(mixed(mix.weight, x).add_(mix.bias[:, None, None])))
        return self._embed(x.transpose(1, 2).flatten(2)), counts

    def _distances(self, count: int) -> Tensor:
        """The sinusoidal encodings of the relative positions from `count - 1` down to `-count`.

        No two frames are `count` apart, but the relative shift in attention needs the extra position for its reshape.
        """
        width = self._shape.hidden_size
        rates = 10_000 ** -(torch.arange(0, width, 2, device=self._device) / width)
        angles = torch.arange(count - 1, -count - 1, -1, device=self._device)[:, None] * rates
        return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1).to(self._precision)

    def _length_mask(self, ends: Tensor, length: int) -> Tensor:
        return torch.arange(length, device=self._device) < ends
