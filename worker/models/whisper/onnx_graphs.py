"""Writing Whisper as two int8 ONNX graphs, straight from its weights.

The encoder takes a window of any length and returns the keys and values that the decoder attends to, so
language detection and retries reuse them. No scale is shared by windows, so a window's neighbours in a batch
can't change its text.
"""

from pathlib import Path

import numpy as np
from onnx import TensorProto

from speechfleet.worker.models.runtime.onnx_builder import Graph, Rows
from speechfleet.worker.models.runtime.weights import Weights
from speechfleet.worker.models.whisper.checkpoint import Checkpoint

#: A normalised row's uint8 range covers this many standard deviations.
_REACH = 4.2


class _Whisper(Graph):
    """The residual stream is kept rotated, and the weights that read and write it are rotated to match.

    That spreads Whisper's few outlier channels over all channels. Each normalised row then looks Gaussian, so one
    static quantisation scale fits all rows.
    """

    def __init__(self, checkpoint: Checkpoint, weight_limit: int) -> None:
        super().__init__(weight_limit)
        self.weights = checkpoint
        self.width = checkpoint.shape.d_model
        self.rotation = _rotation(self.width)

    def layer(self, name: str) -> tuple[Weights, Weights]:
        weight = self.weights[f"{name}.weight"]
        has_bias = f"{name}.bias" in self.weights
        return weight, self.weights[f"{name}.bias"] if has_bias else np.zeros(len(weight), np.float32)

    def normalised(self, x: str) -> Rows:
        steps = self("LayerNormalization", x, np.full(self.width, 127 / _REACH, np.float32))
        return Rows(self.round(steps, np.uint8(128)), 128, _REACH / 127)

    def read(self, rows: Rows, norm: str, weight: Weights, bias: Weights) -> str:
        """A linear layer on normalised rows, with the gain and shift of `norm` folded in."""
        gain, shift = self.layer(norm)
        return self.linear(rows, (weight * gain) @ self.rotation, bias + weight @ shift)

    def add_back(self, x: str, rows: Rows, name: str) -> str:
        weight, bias = self.layer(name)
        return self("Add", x, self.linear(rows, self.rotation.T @ weight, bias @ self.rotation))

    def projections(self, x: str, layer: str) -> list[str]:
        """The queries, keys and values of a layer's attention to itself."""
        rows, norm = self.normalised(x), f"{layer}.self_attn_layer_norm"
        return [self.read(rows, norm, *self.layer(f"{layer}.self_attn.{of}_proj")) for of in "qkv"]

    def encoder_attention(self, x: str, layer: str, heads: int, bias: str) -> str:
        """Self-attention in int8, one head at a time, so that its scores stay in the processor's cache."""
        size = self.width // heads
        queries, keys, values = self.projections(x, layer)
        (keys, key_step, _), (values, value_step, mean) = self.columns(keys), self.columns(values)
        queries = self("Mul", queries, key_step)
        steps = self.step_for(
            self("Reshape", self("ReduceMax", self("Abs", queries), axes=[0]), [heads, size]), 1, 127
        )
        by_column = self("Reshape", self("Expand", steps, [heads, size]), [-1])
        queries = self.round(self("Div", queries, by_column), np.uint8(128))
        scales = self("Reshape", self("Mul", steps, np.float32(size**-0.5)), [-1])
        parts = ((queries, 1), (self("Transpose", keys), 0), (values, 1), (scales, 0))
        one, mixed = np.float32(1), []
        for query, key, value, scale in zip(
            *(self.many(heads, "Split", whole, axis=axis) for whole, axis in parts), strict=True
        ):
            probabilities = self(
                "Softmax", self("MatMulIntegerToFloat", query, key, scale, one, np.uint8(128), "", bias)
            )
            step = self("Div", self("ReduceMax", probabilities, axes=[1]), np.float32(255))
            probabilities = self("QuantizeLinear", probabilities, self("Reshape", step, [-1]), axis=0)
            mixed.append(self("Mul", self("MatMulIntegerToFloat", probabilities, value, one, one), step))
        whole = self("Add", self("Mul", self("Concat", *mixed, axis=1), value_step), mean)
        return self.add_back(x, self.rows(whole), f"{layer}.self_attn.out_proj")

    def decoder_attention(self, x: str, index: int, heads: int, by_token: str) -> str:
        """Each token attends to those before it. The past keys and values come out again, longer."""
        layer = f"decoder.layers.{index}"
        past = [self.input(f"past_{name}{index}", 4) for name in ("keys", "values")]
        projected = [self("Reshape", each, by_token) for each in self.projections(x, layer)]
        mixed, *longer = self.many(
            3, "MultiHeadAttention", *projected, "", "", "", *past, num_heads=heads, unidirectional=1
        )
        for name, value in zip(past, longer, strict=True):
            self.output(value, f"next_{name}")
        mixed = self("Reshape", mixed, [-1, self.width])
        return self.add_back(x, self.rows(mixed), f"{layer}.self_attn.out_proj")

    def feed_forward(self, x: str, layer: str) -> str:
        wide = self.read(self.normalised(x), f"{layer}.final_layer_norm", *self.layer(f"{layer}.fc1"))
        return self.add_back(x, self.gelu_rows(self("FastGelu", wide)), f"{layer}.fc2")

    def columns(self, x: str) -> tuple[str, str, str]:
        """Quantise each column to int8 around its mean. Returns the values, the scales and the means."""
        mean = self("ReduceMean", x, axes=[0])
        centred = self("Sub", x, mean)
        step = self.step_for(centred, 0, self.weight_limit)
        return self.round(self("Div", centred, step), np.int8(0)), step, mean

    def convolutions(self, features: str) -> str:
        """The second is a matrix product over each three neighbouring frames, so that it too is in int8."""
        frames = self("FastGelu", self("Conv", features, *self.layer("encoder.conv1"), pads=[1, 1]))
        frames = self("Pad", self("Transpose", self("Squeeze", frames, [0])), [1, 0, 0, 0])
        taps = [self("Slice", frames, [first], [2**31 if first else -1], [0], [2]) for first in range(3)]
        weight, bias = self.layer("encoder.conv2")
        weight = weight.transpose(0, 2, 1).reshape(self.width, -1)
        return self("FastGelu", self.linear(self.gelu_rows(self("Concat", *taps, axis=1)), weight, bias))

    def cross_keys(self, rows: Rows, index: int, heads: int) -> None:
        """Output a decoder layer's cross-attention keys and values in int8, since every token reads them all."""
        layer = f"decoder.layers.{index}.encoder_attn"
        (keys, key_step, _), (values, value_step, mean) = (
            self.columns(self.read(rows, "encoder.layer_norm", *self.layer(f"{layer}.{of}_proj")))
            for of in "kv"
        )
        keys = self("Reshape", self("Transpose", keys), [heads, self.width // heads, -1])
        middle = np.full((1, self.width // heads), 128, np.uint8)
        heard = {
            "keys": keys,
            "values": self("Transpose", self("Reshape", values, [0, heads, -1]), perm=[1, 0, 2]),
            "excess": self("MatMulInteger", middle, keys),
        }
        for name, row in (("key_step", key_step), ("value_step", value_step), ("mean", mean)):
            heard[name] = self("Reshape", row, [heads, 1, -1])
        for name, value in heard.items():
            self.output(value, f"heard_{name}{index}")

    def cross_attention(self, x: str, index: int, by_head: str, bias: str) -> str:
        """ONNX Runtime multiplies a single uint8 row without repacking the matrix, but only if the row has no zero
        point. So the query's offset of 128 stays in the product, and is subtracted afterwards as `excess`.
        """
        layer = f"decoder.layers.{index}"
        keys, values = (
            self.input(f"heard_{name}{index}", 4, TensorProto.INT8) for name in ("keys", "values")
        )
        excess = self.input(f"heard_excess{index}", 4, TensorProto.INT32)
        key_step, value_step, mean = (
            self.input(f"heard_{name}{index}", 4) for name in ("key_step", "value_step", "mean")
        )
        scale = (self.width / self.weights.shape.decoder_attention_heads) ** -0.5
        weight, shift = self.layer(f"{layer}.encoder_attn.q_proj")
        query = self.read(
            self.normalised(x), f"{layer}.encoder_attn_layer_norm", weight * scale, shift * scale
        )
        query = self("Mul", self("Transpose", self("Reshape", query, by_head), perm=[0, 2, 1, 3]), key_step)
        step = self.step_for(query, 3, 127)
        scores = self("MatMulInteger", self.round(self("Div", query, step), np.uint8(128)), keys)
        scores = self("Mul", self("Cast", self("Sub", scores, excess), to=TensorProto.FLOAT), step)
        attention = self("Softmax", self("Add", scores, bias))
        self.output(attention, f"attention{index}")

        # Attention weights that round to zero in uint8 go to the mean value.
        step = self("Div", self("ReduceMax", attention, axes=[3]), np.float32(255))
        mixed = self("MatMulInteger", self.round(self("Div", attention, step), np.uint8(0)), values)
        mixed = self("Mul", self("Cast", mixed, to=TensorProto.FLOAT), step)
        mixed = self("Transpose", self("Add", self("Mul", mixed, value_step), mean), perm=[0, 2, 1, 3])
        rows = self.rows(self("Reshape", mixed, [-1, self.width]))
        return self.add_back(x, rows, f"{layer}.encoder_attn.out_proj")


def _rotation(width: int) -> Weights:
    """A random rotation that keeps every row's mean, so that it commutes with layer normalisation."""
    columns = np.random.default_rng(0).normal(size=(2, width, width))
    columns[:, :, 0] = 1
    first, second = np.linalg.qr(columns).Q
    rotation: Weights = (first @ second.T).astype(np.float32)
    return rotation


def write_encoder(checkpoint: Checkpoint, weight_limit: int, path: Path) -> None:
    """`features` [1, bands, frames] at `positions`, with each one's attention `bias`, give the decoder's `heard_*`."""
    graph, shape = _Whisper(checkpoint, weight_limit), checkpoint.shape
    positions = graph.input("positions", 1, TensorProto.INT64)
    x = graph.convolutions(graph.input("features", 3))
    x = graph("Add", x, graph("Gather", checkpoint["encoder.embed_positions.weight"], positions))
    x = graph("MatMul", x, graph.rotation)
    bias = graph.input("bias", 1)
    for index in range(shape.encoder_layers):
        layer = f"encoder.layers.{index}"
        x = graph.feed_forward(graph.encoder_attention(x, layer, shape.encoder_attention_heads, bias), layer)
    rows = graph.normalised(x)
    for index in range(shape.decoder_layers):
        graph.cross_keys(rows, index, shape.decoder_attention_heads)
    graph.save(path)


def write_decoder(checkpoint: Checkpoint, weight_limit: int, path: Path) -> None:
    """`tokens` [batch, count] give each layer's `next_past*`, the `logits` that follow each `picked` token, and each
    layer's `attention*` to the sound.
    """
    graph, shape = _Whisper(checkpoint, weight_limit), checkpoint.shape
    heads, width = shape.decoder_attention_heads, graph.width
    tokens = graph.input("tokens", 2, TensorProto.INT64)
    positions = graph.input("positions", 1, TensorProto.INT64)
    bias = graph.input("bias", 4)
    by_token = graph("Concat", graph("Shape", tokens), [width], axis=0)
    by_head = graph("Concat", graph("Shape", tokens), [heads, width // heads], axis=0)

    table = checkpoint["decoder.embed_tokens.weight"]
    x = graph("Gather", (table @ graph.rotation).astype(np.float16), tokens)
    places = graph("Gather", checkpoint["decoder.embed_positions.weight"] @ graph.rotation, positions)
    x = graph("Reshape", graph("Add", graph("Cast", x, to=TensorProto.FLOAT), places), [-1, width])
    for index in range(shape.decoder_layers):
        x = graph.decoder_attention(x, index, heads, by_token)
        x = graph.feed_forward(graph.cross_attention(x, index, by_head, bias), f"decoder.layers.{index}")

    last = graph("Gather", graph("Reshape", x, by_token), graph.input("picked", 1, TensorProto.INT64), axis=1)
    rows = graph.normalised(graph("Reshape", last, [-1, width]))
    if "proj_out.weight" in checkpoint:
        table = checkpoint["proj_out.weight"]
    # A constant that all tokens share changes no probability, and would waste int8 range.
    logits = graph.read(
        rows, "decoder.layer_norm", table - table.mean(axis=0), np.zeros(len(table), np.float32)
    )
    graph.output(logits, "logits")
    graph.save(path)
