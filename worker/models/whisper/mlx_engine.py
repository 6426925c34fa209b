"""Whisper on MLX, for Apple's GPU.

The network is written here, since mlx-whisper's classes take only whole 30 s windows and no attention bias. Short
windows and detecting the language of a span need both.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn

from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.runtime.mlx_weights import load_weights, mlx_device, to_numpy
from speechfleet.worker.models.runtime.weights import Weights
from speechfleet.worker.models.whisper.checkpoint import Checkpoint, Shape
from speechfleet.worker.models.whisper.features import POSITIONS, Spectrogram, sample_positions
from speechfleet.worker.models.whisper.host_search import HostSearchEngine
from speechfleet.worker.models.whisper.vocabulary import Vocabulary

#: The memory for a batch's cross-attention keys and values.
_BATCH_BYTES = 2**30
_MAX_BATCH_SECONDS = 480
Array = Any


@dataclass(frozen=True)
class MlxEncoderOutput:
    """A window's encoder output as [positions, width], and each position's attention bias."""

    states: Array
    bias: Samples


class MlxEngine(HostSearchEngine[MlxEncoderOutput]):
    def __init__(self, checkpoint: Checkpoint, vocabulary: Vocabulary, cache: Path, device: str) -> None:
        shape = checkpoint.shape
        super().__init__(shape, vocabulary)
        self._device = mlx_device(device)
        precision = precision_on(device)

        def read() -> Iterator[tuple[str, Weights, Any]]:
            for name in checkpoint.names():
                values = checkpoint[name]
                yield name, values.swapaxes(1, 2) if values.ndim == 3 else values, precision

        with mx.stream(self._device):
            self._network = _Network(load_weights(checkpoint, cache, precision, read), shape, precision)
        full_window_bytes = 2 * shape.decoder_layers * shape.d_model * POSITIONS * precision.size
        self.batch_seconds = max(30, min(_MAX_BATCH_SECONDS, 30 * _BATCH_BYTES // full_window_bytes))

    def encode(self, features: Sequence[Spectrogram], *, short: bool) -> list[MlxEncoderOutput]:
        # Windows are encoded one by one, so that none is padded to another's length.
        encoded = []
        with mx.stream(self._device):
            for spectrogram in features:
                positions, bias = sample_positions(spectrogram.audio_positions if short else POSITIONS)
                states = self._network.encode(spectrogram.padded(len(positions)), positions, bias)
                mx.eval(states)
                encoded.append(MlxEncoderOutput(states, bias))
        return encoded

    def release_memory(self) -> None:
        mx.clear_cache()

    def _batch(self, windows: Sequence[MlxEncoderOutput]) -> "_MlxDecoderBatch":
        return _MlxDecoderBatch(self._network, self._device, windows)


def precision_on(device: str) -> Any:
    return mx.float32 if device == "cpu" else mx.float16


class _Network:
    def __init__(self, weights: dict[str, Array], shape: Shape, precision: Any) -> None:
        self._weights = weights
        self.shape = shape
        self.precision = precision

    def encode(self, features: Samples, positions: Any, bias: Samples) -> Array:
        x = self.array(features.T)[None]
        heads = self.shape.encoder_attention_heads
        for stride in (1, 2):
            weight, shift = (self._weights[f"encoder.conv{stride}.{each}"] for each in ("weight", "bias"))
            x = nn.gelu(mx.conv1d(x, weight, stride, padding=1) + shift)
        x = x + self._weights["encoder.embed_positions.weight"][mx.array(positions)]
        mask = self.array(bias)[None] if bias.any() else None
        for layer in (f"encoder.layers.{number}" for number in range(self.shape.encoder_layers)):
            normed = self._norm(f"{layer}.self_attn_layer_norm", x)
            projected = (self._project(f"{layer}.self_attn.{each}_proj", normed, heads) for each in "qkv")
            x = self._feed_forward(layer, x + self._attend(f"{layer}.self_attn", *projected, mask=mask))
        return self._norm("encoder.layer_norm", x)[0]

    def cross_keys_values(self, states: Array) -> list[list[Array]]:
        """The cross-attention keys and values of each decoder layer."""
        heads = self.shape.decoder_attention_heads
        return [
            [
                self._project(f"decoder.layers.{number}.encoder_attn.{each}_proj", states, heads)
                for each in "kv"
            ]
            for number in range(self.shape.decoder_layers)
        ]

    def decode(
        self, tokens: Array, pasts: list[list[Array]], cross_cache: list[list[Array]], bias: Array
    ) -> tuple[Array, list[Array]]:
        """Run the decoder, and extend the self-attention KV cache `pasts` in place.

        Returns the hidden states and each layer's cross-attention weights. MLX is lazy, so those cost nothing unless
        read.
        """
        start = pasts[0][0].shape[2] if pasts[0] else 0
        heads = self.shape.decoder_attention_heads
        x = self._weights["decoder.embed_tokens.weight"][tokens]
        x = x + self._weights["decoder.embed_positions.weight"][start : start + tokens.shape[1]]
        attentions = []
        for number, (past, (keys, values)) in enumerate(zip(pasts, cross_cache, strict=True)):
            layer = f"decoder.layers.{number}"
            normed = self._norm(f"{layer}.self_attn_layer_norm", x)
            queries, *new = (self._project(f"{layer}.self_attn.{each}_proj", normed, heads) for each in "qkv")
            past[:] = [mx.concatenate(list(both), 2) for both in zip(past, new, strict=True)] if past else new
            x = x + self._attend(f"{layer}.self_attn", queries, *past, mask="causal")
            normed = self._norm(f"{layer}.encoder_attn_layer_norm", x)
            queries = self._project(f"{layer}.encoder_attn.q_proj", normed, heads)
            scores = (queries * keys.shape[-1] ** -0.5) @ keys.swapaxes(2, 3) + bias
            attentions.append(mx.softmax(scores.astype(mx.float32), -1))
            x = self._feed_forward(
                layer, x + self._attend(f"{layer}.encoder_attn", queries, keys, values, mask=bias)
            )
        return self._norm("decoder.layer_norm", x), attentions

    def logits(self, states: Array) -> Array:
        head = "proj_out" if "proj_out.weight" in self._weights else "decoder.embed_tokens"
        return self._linear(head, states)

    def array(self, values: Samples) -> Array:
        return mx.array(np.ascontiguousarray(values)).astype(self.precision)

    def _attend(self, name: str, *inputs: Array, mask: Any) -> Array:
        mixed = mx.fast.scaled_dot_product_attention(*inputs, scale=inputs[0].shape[-1] ** -0.5, mask=mask)
        return self._linear(f"{name}.out_proj", mixed.swapaxes(1, 2).flatten(2))

    def _feed_forward(self, layer: str, x: Array) -> Array:
        up = self._linear(f"{layer}.fc1", self._norm(f"{layer}.final_layer_norm", x))
        return x + self._linear(f"{layer}.fc2", nn.gelu(up))

    def _project(self, name: str, x: Array, heads: int) -> Array:
        """Apply a linear layer, and split its output into [rows, heads, positions, head size]."""
        return mx.unflatten(self._linear(name, x), -1, (heads, -1)).swapaxes(1, 2)

    def _linear(self, name: str, x: Array) -> Array:
        weight, bias = self._weights[f"{name}.weight"], self._weights.get(f"{name}.bias")
        return x @ weight.T if bias is None else mx.addmm(bias, x, weight.T)

    def _norm(self, name: str, x: Array) -> Array:
        return mx.fast.layer_norm(x, self._weights[f"{name}.weight"], self._weights[f"{name}.bias"], 1e-5)


class _MlxDecoderBatch:
    def __init__(self, network: _Network, device: Any, windows: Sequence[MlxEncoderOutput]) -> None:
        self._network = network
        self._device = device
        length = max(len(window.bias) for window in windows)
        self._bias = np.full((len(windows), 1, 1, length), -np.inf, np.float32)
        for row, window in zip(self._bias, windows, strict=True):
            row[..., : len(window.bias)] = window.bias
        with mx.stream(device):
            padded = [mx.pad(each.states, [(0, length - len(each.bias)), (0, 0)]) for each in windows]
            self._cross_cache = network.cross_keys_values(mx.stack(padded))
        self._pasts: list[list[Array]] = [[] for _ in self._cross_cache]
        #: The rows that are still decoding, in their new order. The arrays are reordered at the next decode step.
        self._rows = list(range(len(windows)))

    def attend_to(self, spans: Sequence[range], audio_positions: int) -> None:
        self._rows = [0] * len(spans)
        with mx.stream(self._device):
            self._take_rows()
        for bias, span in zip(self._bias, spans, strict=True):
            bias[..., : span.start] = bias[..., span.stop : audio_positions] = -np.inf

    def decode_step(self, tokens: Sequence[list[int]]) -> Samples:
        with mx.stream(self._device):
            self._take_rows()
            return to_numpy(self._network.logits(self._decode(tokens)[0][:, -1]))

    def teacher_force(self, tokens: list[int], first: int) -> tuple[Samples, list[Samples]]:
        with mx.stream(self._device):
            states, attentions = self._decode([tokens])
            return to_numpy(self._network.logits(states[0, first:])), list(map(to_numpy, attentions))

    def replace_with_last(self, row: int) -> None:
        self._rows[row] = self._rows[-1]
        self._rows.pop()

    def _decode(self, tokens: Sequence[list[int]]) -> tuple[Array, list[Array]]:
        bias = self._network.array(self._bias)
        return self._network.decode(mx.array(list(tokens)), self._pasts, self._cross_cache, bias)

    def _take_rows(self) -> None:
        if len(self._rows) != len(self._bias):
            for layer in (*self._cross_cache, *self._pasts):
                layer[:] = [each[mx.array(self._rows)] for each in layer]
            self._bias = self._bias[self._rows]
            self._rows = list(range(len(self._rows)))
