"""Writing Whisper as two int8 ONNX graphs, straight from its weights.

The encoder takes a window of any length and returns the cross-attention keys and values, named `heard_*`, so that
language detection and retries reuse them. No quantisation scale is shared by windows, so a window's neighbours in a
batch can't change its text.
"""

from pathlib import Path

import numpy as np
from onnx import TensorProto

from speechfleet.worker.models.runtime.onnx_builder import Graph, QuantisedRows
from speechfleet.worker.models.runtime.weights import Weights
from speechfleet.worker.models.whisper.checkpoint import Checkpoint

#: Layer-normalised rows are quantised to uint8 with a fixed range: this many standard deviations each side of zero.
_RANGE_DEVIATIONS = 4.2


class _WhisperGraph(Graph):
    """A graph whose residual stream is rotated, with the weights that read and write it rotated to match.

    The rotation spreads Whisper's few outlier channels over all channels. Each normalised row then looks Gaussian, so
    one static quantisation scale fits all rows.
    """

    def __init__(self, checkpoint: Checkpoint, weight_limit: int) -> None:
        super().__init__(weight_limit)
        self.weights = checkpoint
        self.layer = checkpoint.layer
        self.width = checkpoint.shape.d_model
        self.rotation = _rotation(self.width)

    def normalised(self, x: str) -> QuantisedRows:
        levels = self("LayerNormalization", x, np.full(self.width, 127 / _RANGE_DEVIATIONS, np.float32))
        return QuantisedRows(self.round(levels, np.uint8(128)), 128, _RANGE_DEVIATIONS / 127)

    def normed_linear(self, rows: QuantisedRows, norm: str, weight: Weights, bias: Weights) -> str:
        """A linear layer on normalised rows, with the gain and shift of `norm` folded in."""
        gain, shift = self.layer(norm)
        return self.linear(rows, (weight * gain) @ self.rotation, bias + weight @ shift)

    def add_residual(self, x: str, rows: QuantisedRows, name: str) -> str:
        """Apply the linear layer `name` to `rows`, and add the result to the residual stream `x`."""
        weight, bias = self.layer(name)
        return self("Add", x, self.linear(rows, self.rotation.T @ weight, bias @ self.rotation))

    def projections(self, x: str, layer: str) -> list[str]:
        """The queries, keys and values of a layer's self-attention."""
        rows = self.normalised(x)
        norm = f"{layer}.self_attn_layer_norm"
        return [self.normed_linear(rows, norm, *self.layer(f"{layer}.self_attn.{of}_proj")) for of in "qkv"]

    def encoder_attention(self, x: str, layer: str, heads: int, bias: str) -> str:
        """Self-attention in int8, one head at a time, so that a head's scores stay in the CPU's cache."""
        size = self.width // heads
        queries, keys, values = self.projections(x, layer)
        keys, key_scale, _ = self.quantise_columns(keys)
        values, value_scale, mean = self.quantise_columns(values)
        queries = self("Mul", queries, key_scale)
        peaks = self("ReduceMax", self("Abs", queries), axes=[0])
        query_scales = self.scale_for(self("Reshape", peaks, [heads, size]), 1, 127)
        by_column = self("Reshape", self("Expand", query_scales, [heads, size]), [-1])
        queries = self.round(self("Div", queries, by_column), np.uint8(128))
        score_scales = self("Reshape", self("Mul", query_scales, np.float32(size**-0.5)), [-1])
        wholes = ((queries, 1), (self("Transpose", keys), 0), (values, 1), (score_scales, 0))
        by_head = [self.many(heads, "Split", whole, axis=axis) for whole, axis in wholes]
        one = np.float32(1)
        mixed = []
        for query, key, value, score_scale in zip(*by_head, strict=True):
            scores = self("MatMulIntegerToFloat", query, key, score_scale, one, np.uint8(128), "", bias)
            probabilities = self("Softmax", scores)
            scale = self("Div", self("ReduceMax", probabilities, axes=[1]), np.float32(255))
            probabilities = self("QuantizeLinear", probabilities, self("Reshape", scale, [-1]), axis=0)
            mixed.append(self("Mul", self("MatMulIntegerToFloat", probabilities, value, one, one), scale))
        whole = self("Add", self("Mul", self("Concat", *mixed, axis=1), value_scale), mean)
        return self.add_residual(x, self.quantise_rows(whole), f"{layer}.self_attn.out_proj")

    def decoder_attention(self, x: str, index: int, heads: int, by_token: str) -> str:
        """Causal self-attention. The KV cache comes in as `past_*`, and goes out extended as `next_past_*`."""
        layer = f"decoder.layers.{index}"
        past = [self.input(f"past_{name}{index}", 4) for name in ("keys", "values")]
        projected = [self("Reshape", each, by_token) for each in self.projections(x, layer)]
        mixed, *longer = self.many(
            3, "MultiHeadAttention", *projected, "", "", "", *past, num_heads=heads, unidirectional=1
        )
        for name, value in zip(past, longer, strict=True):
            self.output(value, f"next_{name}")
        mixed = self("Reshape", mixed, [-1, self.width])
        return self.add_residual(x, self.quantise_rows(mixed), f"{layer}.self_attn.out_proj")

    def feed_forward(self, x: str, layer: str) -> str:
        wide = self.normed_linear(
            self.normalised(x), f"{layer}.final_layer_norm", *self.layer(f"{layer}.fc1")
        )
        return self.add_residual(x, self.quantise_gelu(self("FastGelu", wide)), f"{layer}.fc2")

    def quantise_columns(self, x: str) -> tuple[str, str, str]:
        """Quantise each column to int8 around its mean. Returns the values, the scales and the means."""
        mean = self("ReduceMean", x, axes=[0])
        centred = self("Sub", x, mean)
        scale = self.scale_for(centred, 0, self.weight_limit)
        return self.round(self("Div", centred, scale), np.int8(0)), scale, mean

    def convolutions(self, features: str) -> str:
        """The encoder's two convolutions. The second is a matrix product over three frames, so that it runs in int8."""
        frames = self("FastGelu", self("Conv", features, *self.layer("encoder.conv1"), pads=[1, 1]))
        frames = self("Pad", self("Transpose", self("Squeeze", frames, [0])), [1, 0, 0, 0])
        taps = [self("Slice", frames, [first], [2**31 if first else -1], [0], [2]) for first in range(3)]
        weight, bias = self.layer("encoder.conv2")
        weight = weight.transpose(0, 2, 1).reshape(self.width, -1)
        return self("FastGelu", self.linear(self.quantise_gelu(self("Concat", *taps, axis=1)), weight, bias))

    def cross_keys_values(self, rows: QuantisedRows, index: int, heads: int) -> None:
        """Output a decoder layer's cross-attention keys and values in int8, since every token reads them all."""
        layer = f"decoder.layers.{index}.encoder_attn"
        projected_keys = self.normed_linear(rows, "encoder.layer_norm", *self.layer(f"{layer}.k_proj"))
        keys, key_scale, _ = self.quantise_columns(projected_keys)
        projected_values = self.normed_linear(rows, "encoder.layer_norm", *self.layer(f"{layer}.v_proj"))
        values, value_scale, mean = self.quantise_columns(projected_values)
        keys = self("Reshape", self("Transpose", keys), [heads, self.width // heads, -1])
        middle = np.full((1, self.width // heads), 128, np.uint8)
        outputs = {
            "keys": keys,
            "values": self("Transpose", self("Reshape", values, [0, heads, -1]), perm=[1, 0, 2]),
            "excess": self("MatMulInteger", middle, keys),
        }
        for name, row in (("key_step", key_scale), ("value_step", value_scale), ("mean", mean)):
            outputs[name] = self("Reshape", row, [heads, 1, -1])
        for name, value in outputs.items():
            self.output(value, f"heard_{name}{index}")

    def cross_attention(self, x: str, index: int, by_head: str, bias: str) -> str:
        """Cross-attention in int8.

        ONNX Runtime multiplies a single uint8 row without repacking the matrix, but only if the row has no zero
        point. So the query's offset of 128 stays in the product, and is subtracted afterwards as `excess`.
        """
        layer = f"decoder.layers.{index}"
        keys, values = (
            self.input(f"heard_{name}{index}", 4, TensorProto.INT8) for name in ("keys", "values")
        )
        excess = self.input(f"heard_excess{index}", 4, TensorProto.INT32)
        key_scale, value_scale, mean = (
            self.input(f"heard_{name}{index}", 4) for name in ("key_step", "value_step", "mean")
        )
        head_scale = (self.width / self.weights.shape.decoder_attention_heads) ** -0.5
        weight, shift = self.layer(f"{layer}.encoder_attn.q_proj")
        norm = f"{layer}.encoder_attn_layer_norm"
        query = self.normed_linear(self.normalised(x), norm, weight * head_scale, shift * head_scale)
        query = self("Mul", self("Transpose", self("Reshape", query, by_head), perm=[0, 2, 1, 3]), key_scale)
        scale = self.scale_for(query, 3, 127)
        scores = self("MatMulInteger", self.round(self("Div", query, scale), np.uint8(128)), keys)
        scores = self("Mul", self("Cast", self("Sub", scores, excess), to=TensorProto.FLOAT), scale)
        attention = self("Softmax", self("Add", scores, bias))
        self.output(attention, f"attention{index}")

        # Small attention weights round to zero in uint8. The values are stored relative to their mean, so the lost
        # weight counts as attention to the mean value, and the output doesn't shrink.
        scale = self("Div", self("ReduceMax", attention, axes=[3]), np.float32(255))
        mixed = self("MatMulInteger", self.round(self("Div", attention, scale), np.uint8(0)), values)
        mixed = self("Mul", self("Cast", mixed, to=TensorProto.FLOAT), scale)
        mixed = self("Transpose", self("Add", self("Mul", mixed, value_scale), mean), perm=[0, 2, 1, 3])
        rows = self.quantise_rows(self("Reshape", mixed, [-1, self.width]))
        return self.add_residual(x, rows, f"{layer}.encoder_attn.out_proj")


def _rotation(width: int) -> Weights:
    """A random rotation that keeps every row's mean, so that it commutes with layer normalisation."""
    columns = np.random.default_rng(0).normal(size=(2, width, width))
    columns[:, :, 0] = 1
    first, second = np.linalg.qr(columns).Q
    rotation: Weights = (first @ second.T).astype(np.float32)
    return rotation


def write_encoder(checkpoint: Checkpoint, weight_limit: int, path: Path) -> None:
    """Write the graph from `features` [1, bands, frames], `positions` and their attention `bias` to `heard_*`."""
    graph = _WhisperGraph(checkpoint, weight_limit)
    shape = checkpoint.shape
    positions = graph.input("positions", 1, TensorProto.INT64)
    x = graph.convolutions(graph.input("features", 3))
    x = graph("Add", x, graph("Gather", checkpoint["encoder.embed_positions.weight"], positions))
    x = graph("MatMul", x, graph.rotation)
    bias = graph.input("bias", 1)
    for index in range(shape.encoder_layers):
        layer = f"encoder.layers.{index}"
        x = graph.encoder_attention(x, layer, shape.encoder_attention_heads, bias)
        x = graph.feed_forward(x, layer)
    rows = graph.normalised(x)
    for index in range(shape.decoder_layers):
        graph.cross_keys_values(rows, index, shape.decoder_attention_heads)
    graph.save(path)


def write_decoder(checkpoint: Checkpoint, weight_limit: int, path: Path) -> None:
    """Write the decoder's graph, which takes `tokens` [batch, count].

    Its outputs are the `logits` after each `picked` token, and each layer's KV cache (`next_past_*`) and
    cross-attention weights (`attention*`).
    """
    graph = _WhisperGraph(checkpoint, weight_limit)
    shape = checkpoint.shape
    heads = shape.decoder_attention_heads
    width = graph.width
    tokens = graph.input("tokens", 2, TensorProto.INT64)
    positions = graph.input("positions", 1, TensorProto.INT64)
    bias = graph.input("bias", 4)
    by_token = graph("Concat", graph("Shape", tokens), [width], axis=0)
    by_head = graph("Concat", graph("Shape", tokens), [heads, width // heads], axis=0)

    table = checkpoint["decoder.embed_tokens.weight"]
    x = graph("Gather", (table @ graph.rotation).astype(np.float16), tokens)
    by_position = graph("Gather", checkpoint["decoder.embed_positions.weight"] @ graph.rotation, positions)
    x = graph("Reshape", graph("Add", graph("Cast", x, to=TensorProto.FLOAT), by_position), [-1, width])
    for index in range(shape.decoder_layers):
        x = graph.decoder_attention(x, index, heads, by_token)
        x = graph.cross_attention(x, index, by_head, bias)
        x = graph.feed_forward(x, f"decoder.layers.{index}")

    last = graph("Gather", graph("Reshape", x, by_token), graph.input("picked", 1, TensorProto.INT64), axis=1)
    rows = graph.normalised(graph("Reshape", last, [-1, width]))
    if "proj_out.weight" in checkpoint:
        table = checkpoint["proj_out.weight"]
    # The output weights are centred, since an offset common to all logits changes no probability but wastes int8 range.
    logits = graph.normed_linear(
        rows, "decoder.layer_norm", table - table.mean(axis=0), np.zeros(len(table), np.float32)
    )
    graph.output(logits, "logits")
    graph.save(path)
