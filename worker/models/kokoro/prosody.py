"""Kokoro's text encoder and prosody predictor: each phoneme's duration, and each frame's pitch and energy."""

import torch
from torch import Tensor
from torch.nn import functional

from speechfleet.worker.models.kokoro.checkpoint import Checkpoint
from speechfleet.worker.models.kokoro.convolutions import Convolution
from speechfleet.worker.models.kokoro.layers import BiLstm, Lengths, StyleBlock, StyleNorm
from speechfleet.worker.models.runtime.torch_layers import Linear, Norm, attend, join_heads, split_heads

_ALBERT = "bert/encoder/albert_layer_groups.0/albert_layers.0"
_ALBERT_LAYERS = 12
_ALBERT_HEADS = 12
_ALBERT_EPSILON = 1e-12


def _linear(checkpoint: Checkpoint, *names: str) -> Linear:
    weights = [checkpoint.layer(f"/encoder/{name}")[0].T for name in names]
    biases = [checkpoint.tensor(f"encoder.{name.replace('/', '.')}.bias") for name in names]
    return Linear(torch.cat(weights), torch.cat(biases))


class Albert:
    """ALBERT, the prosody predictor's phoneme encoder: one transformer layer, applied twelve times."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._words, self._positions, self._types = (
            checkpoint.tensor(f"encoder.bert.embeddings.{name}_embeddings.weight")
            for name in ("word", "position", "token_type")
        )
        norms = (
            "bert/embeddings/LayerNorm",
            f"{_ALBERT}/attention/LayerNorm",
            f"{_ALBERT}/full_layer_layer_norm",
        )
        self._norms = [checkpoint.layer(f"/encoder/{name}") for name in norms]
        self._in = _linear(checkpoint, "bert/encoder/embedding_hidden_mapping_in")
        self._attention = _linear(
            checkpoint, *(f"{_ALBERT}/attention/{name}" for name in ("query", "key", "value"))
        )
        self._mix, self._up, self._down = (
            _linear(checkpoint, f"{_ALBERT}/{name}") for name in ("attention/dense", "ffn", "ffn_output")
        )
        self._out = _linear(checkpoint, "bert_encoder")

    def __call__(self, tokens: Tensor, lengths: Lengths) -> Tensor:
        x = self._in(self._norm(0, self._words[tokens] + self._positions[: tokens.shape[1]] + self._types[0]))
        mask = None if lengths.mask is None else lengths.mask[:, None, None, :, 0]
        for _ in range(_ALBERT_LAYERS):
            heads = split_heads(self._attention(x), 3, _ALBERT_HEADS)
            x = self._norm(1, x + self._mix(join_heads(attend(heads[0], heads[1:], mask))))
            x = self._norm(2, x + self._down(functional.gelu(self._up(x), approximate="tanh")))
        return self._out(x)

    def _norm(self, number: int, x: Tensor) -> Tensor:
        weight, bias = self._norms[number]
        return functional.layer_norm(x, x.shape[-1:], weight, bias, _ALBERT_EPSILON)


class TextEncoder:
    """Encodes each phoneme into the features that `FrameDecoder` takes."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._embedding = checkpoint.tensor("encoder.text_encoder.embedding.weight")
        names = [f"/encoder/text_encoder/cnn.{number}/cnn.{number}" for number in range(3)]
        self._layers = [
            (Convolution(*checkpoint.layer(f"{name}.0")), Norm(*checkpoint.layer(f"{name}.1")))
            for name in names
        ]
        self._lstm = BiLstm(checkpoint, "/encoder/text_encoder/lstm")

    def __call__(self, tokens: Tensor, lengths: Lengths) -> Tensor:
        x = self._embedding[tokens]
        for convolution, norm in self._layers:
            x = functional.leaky_relu_(norm(convolution(lengths.zero_padding(x))), 0.2)
        return self._lstm(x, lengths)


class Prosody:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._albert = Albert(checkpoint)
        name = "/encoder/predictor/text_encoder/lstms"
        self._layers = [
            (BiLstm(checkpoint, f"{name}.{number}"), StyleNorm(checkpoint, f"{name}.{number + 1}"))
            for number in (0, 2, 4)
        ]
        self._timing = BiLstm(checkpoint, "/encoder/predictor/lstm")
        self._shared = BiLstm(checkpoint, "/encoder/shared")
        self._duration = _linear(checkpoint, "predictor/duration_proj/linear_layer")
        self._curves = [
            (
                [StyleBlock(checkpoint, f"/encoder/{name}.{number}") for number in range(3)],
                Convolution(*checkpoint.layer(f"/encoder/{name}_proj")),
            )
            for name in ("F0", "N")
        ]

    def durations(self, tokens: Tensor, style: Tensor, lengths: Lengths) -> tuple[Tensor, Tensor]:
        """The duration of each token in frames, and the token features that `curves` takes."""
        styles = style[:, None].expand(-1, tokens.shape[1], -1)
        x = torch.cat([self._albert(tokens, lengths), styles], 2)
        for lstm, norm in self._layers:
            x = lstm(x, lengths)
            scale, shift = norm.affine(style[:, None])
            x = torch.cat([functional.layer_norm(x, x.shape[-1:]) * scale + shift, styles], 2)
        frames = self._duration(self._timing(x, lengths)).sigmoid().sum(2, keepdim=True).round().clamp(min=1)
        return lengths.zero_padding(frames)[..., 0].long(), x

    def curves(self, features: Tensor, style: Tensor, frames: Lengths) -> list[Tensor]:
        """The pitch curve and the energy curve, with two values for each frame."""
        shared = self._shared(features, frames)
        curves = []
        for blocks, projection in self._curves:
            x, lengths = shared, frames
            for block in blocks:
                x, lengths = block(x, style, lengths)
            curves.append(lengths.zero_padding(projection(x)))
        return curves
