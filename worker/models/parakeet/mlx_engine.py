"""Parakeet on MLX, for Apple's GPU. The encoder is parakeet-mlx's conformer, with transformers' weights."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx.utils import tree_flatten
from numpy.typing import ArrayLike
from parakeet_mlx.conformer import Conformer, ConformerArgs

from speechfleet.contract.errors import FleetError
from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.parakeet.checkpoint import DEVIATION_GUARD, LOG_GUARD, Checkpoint
from speechfleet.worker.models.parakeet.host_search import HostSearchEngine
from speechfleet.worker.models.parakeet.vocabulary import Vocabulary
from speechfleet.worker.models.runtime.mlx_weights import load_weights, mlx_device, to_numpy
from speechfleet.worker.models.runtime.weights import Weights

_BATCH_SECONDS = 480
_MAX_FRAMES = 1024
_ACTIVATIONS = {"relu": nn.relu, "silu": nn.silu, "swish": nn.silu, "gelu": nn.gelu, "tanh": mx.tanh}
#: Maps parakeet-mlx's weight names to those of transformers.
_WEIGHT_NAMES = {
    "pre_encode.conv": "subsampling.layers",
    "pre_encode.out": "subsampling.linear",
    "batch_norm": "norm",
    "linear_pos": "relative_k_proj",
    "linear_out": "o_proj",
    "pos_bias": "bias",
    **{f"linear_{each}": f"{each}_proj" for each in "qkv"},
}


class MlxEngine(HostSearchEngine):
    batch_seconds = _BATCH_SECONDS

    def __init__(self, checkpoint: Checkpoint, vocabulary: Vocabulary, cache: Path, device: str) -> None:
        super().__init__(checkpoint, vocabulary)
        self._device = mlx_device(device)
        self._precision = precision_on(device)
        self._filters = checkpoint.mel_filters().T * checkpoint.features.n_fft**2
        with mx.stream(self._device):
            self._encoder = Conformer(_arguments(checkpoint)).eval()
            shapes = {name: each.shape for name, each in tree_flatten(self._encoder.parameters())}
            weights = load_weights(checkpoint, cache, self._precision, lambda: self._read(shapes))
            self._encoder.load_weights([(name, weights.pop(name)) for name in shapes])
        self._weights = weights

    def encode(self, windows: Sequence[Samples]) -> list[Samples]:
        # Windows are encoded one by one, since parakeet-mlx's conformer doesn't mask padding.
        with mx.stream(self._device):
            return list(map(self._encode, windows))

    def _encode(self, samples: Samples) -> Samples:
        logs = mx.log(mx.array(self._power(samples)) @ mx.array(self._filters) + LOG_GUARD)
        features = (logs - logs.mean(0)) / (logs.std(0, ddof=1) + DEVIATION_GUARD)
        encoded, _ = self._encoder(features[None].astype(self._precision))
        return to_numpy(self._linear("encoder_projector", encoded[0].astype(mx.float32)))

    def _predict(self, tokens: ArrayLike, states: Samples) -> tuple[Samples, Samples]:
        weights = self._weights
        layers = self._shape.num_decoder_layers
        with mx.stream(self._device):
            before = mx.split(mx.array(states), 2 * layers, axis=1)
            after = []
            x = weights["decoder.embedding.weight"][mx.array(np.asarray(tokens))]
            for layer in range(layers):
                gates = sum(
                    mx.addmm(
                        weights[f"decoder.lstm.bias_{side}_l{layer}"],
                        each,
                        weights[f"decoder.lstm.weight_{side}_l{layer}"].T,
                    )
                    for side, each in (("ih", x), ("hh", before[2 * layer]))
                )
                input_gate, forget_gate, candidate, output_gate = mx.split(gates, 4, axis=1)
                kept = mx.sigmoid(forget_gate) * before[2 * layer + 1]
                cell = kept + mx.sigmoid(input_gate) * mx.tanh(candidate)
                x = mx.sigmoid(output_gate) * mx.tanh(cell)
                after += [x, cell]
            both = to_numpy(mx.concatenate([*after, self._linear("decoder.decoder_projector", x)], axis=1))
        return both[:, : self._shape.state_size], both[:, self._shape.state_size :]

    def _join(self, sums: Samples) -> Samples:
        with mx.stream(self._device):
            return to_numpy(self._linear("joint.head", _ACTIVATIONS[self._shape.hidden_act](mx.array(sums))))

    def _linear(self, name: str, x: Any) -> Any:
        return mx.addmm(self._weights[f"{name}.bias"], x, self._weights[f"{name}.weight"].T)

    def _read(self, shapes: dict[str, tuple[int, ...]]) -> Iterator[tuple[str, Weights, Any]]:
        """Yield each weight's name, values and dtype, for conversion to MLX.

        Only the encoder gets lower precision. The prediction and joint networks are cheap, so they stay in float32.
        """
        checkpoint = self._checkpoint
        for name, shape in shapes.items():
            saved_name = "encoder." + re.sub(
                "|".join(_WEIGHT_NAMES), lambda found: _WEIGHT_NAMES[found[0]], name
            )
            is_absent = saved_name not in checkpoint and name.endswith(".bias")
            values = np.zeros(shape, np.float32) if is_absent else checkpoint[saved_name]
            # MLX's convolutions have the channels last.
            yield name, np.moveaxis(values, 1, -1) if values.ndim > 2 else values, self._precision
        for name in checkpoint.names():
            if not name.startswith("encoder."):
                yield name, checkpoint[name], mx.float32


def precision_on(device: str) -> Any:
    """bfloat16 on the GPU, since Parakeet's activations overflow float16."""
    return mx.float32 if device == "cpu" else mx.bfloat16


def _arguments(checkpoint: Checkpoint) -> Any:
    shape = checkpoint.shape.encoder
    fixed = (shape.subsampler_hidden_act, shape.subsampling_conv_kernel_size, shape.subsampling_conv_stride)
    if (
        fixed != ("relu", 3, 2)
        or shape.hidden_act not in ("silu", "swish")
        or shape.intermediate_size % shape.hidden_size
    ):
        raise FleetError("load_failed", 'MLX has no conformer of this model\'s shape. Set engine = "torch".')
    return ConformerArgs(
        feat_in=shape.num_mel_bins,
        n_layers=shape.num_hidden_layers,
        d_model=shape.hidden_size,
        n_heads=shape.num_attention_heads,
        ff_expansion_factor=shape.intermediate_size // shape.hidden_size,
        subsampling_factor=shape.subsampling_factor,
        self_attention_model="rel_pos",
        subsampling="dw_striding",
        conv_kernel_size=checkpoint["encoder.layers.0.conv.depthwise_conv.weight"].shape[-1],
        subsampling_conv_channels=shape.subsampling_conv_channels,
        pos_emb_max_len=_MAX_FRAMES,
        xscaling=shape.scale_input,
    )
