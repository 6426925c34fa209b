"""Writing Whisper as two int8 ONNX graphs, straight from its weights.

The encoder takes a window of any length and returns the keys and values that the decoder attends to, so
language detection and retries reuse them. Activations are scaled row by row: one scale for a whole tensor
triples the error, and would let a window's neighbours in a batch change its text.
"""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from speechfleet.worker.units.whisper.checkpoint import Checkpoint, Weights

_RUNTIME = "com.microsoft"
_RUNTIME_OPERATORS = frozenset({"Gelu", "MatMulIntegerToFloat", "MultiHeadAttention"})


class _Graph:
    def __init__(self, checkpoint: Checkpoint, weight_limit: int) -> None:
        self.weights = checkpoint
        self.width = checkpoint.shape.d_model
        self._weight_limit = weight_limit
        self._model = helper.make_model(
            helper.make_graph([], "whisper", [], []),
            opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid(_RUNTIME, 1)],
            ir_version=9,
        )
        self._graph = self._model.graph

    def input(self, name: str, rank: int, element: int = TensorProto.FLOAT) -> str:
        self._graph.input.append(helper.make_tensor_value_info(name, element, [None] * rank))
        return name

    def output(self, value: str) -> None:
        self._graph.output.append(helper.make_tensor_value_info(value, TensorProto.FLOAT, None))

    def constant(self, value: Any) -> str:
        name = f"constant{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def many(self, count: int, operator: str, *inputs: Any, **attributes: Any) -> list[str]:
        """Add a node with `count` outputs. An input that isn't a value's name becomes a constant."""
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        outputs = [f"{operator}{len(self._graph.node)}.{index}" for index in range(count)]
        domain = _RUNTIME if operator in _RUNTIME_OPERATORS else ""
        self._graph.node.append(helper.make_node(operator, names, outputs, domain=domain, **attributes))
        return outputs

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        return self.many(1, operator, *inputs, **attributes)[0]

    def norm(self, x: str, name: str) -> str:
        return self("LayerNormalization", x, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])

    def quantize(self, x: str) -> tuple[str, str]:
        """Rows of `x` as bytes around 128, and each row's scale."""
        peak = self("Max", self("ReduceMax", x, axes=[1]), self("Neg", self("ReduceMin", x, axes=[1])))
        scale = self("Add", self("Div", peak, np.float32(127)), np.float32(1e-12))
        return self("QuantizeLinear", self("Div", x, scale), np.float32(1), np.uint8(128)), scale

    def multiply(self, quantized: tuple[str, str], weight: Weights) -> str:
        rows, row_scale = quantized
        scale = np.maximum(np.abs(weight).max(axis=1), 1e-12) / np.float32(self._weight_limit)
        rounded = np.round(weight / scale[:, None]).astype(np.int8).T
        product = self("MatMulIntegerToFloat", rows, rounded, np.float32(1), scale, np.uint8(128))
        return self("Mul", product, row_scale)

    def linear(self, quantized: tuple[str, str], name: str) -> str:
        product = self.multiply(quantized, self.weights[f"{name}.weight"])
        return (
            self("Add", product, self.weights[f"{name}.bias"]) if f"{name}.bias" in self.weights else product
        )

    def self_attention(
        self, x: str, layer: str, heads: int, shape: Any, *, bias: str = "", past: tuple[str, ...] = ()
    ) -> str:
        """With `past` keys and values it is causal, and the longer keys and values become outputs."""
        rows = self.quantize(self.norm(x, f"{layer}.self_attn_layer_norm"))
        projected = [
            self("Reshape", self.linear(rows, f"{layer}.self_attn.{of}_proj"), shape) for of in "qkv"
        ]
        inputs = [*projected, "", "", bias, *past]
        mixed, *present = self.many(
            1 + len(past), "MultiHeadAttention", *inputs, num_heads=heads, unidirectional=int(bool(past))
        )
        for value in present:
            self.output(value)
        return self.add_back(x, self("Reshape", mixed, [-1, self.width]), f"{layer}.self_attn.out_proj")

    def feed_forward(self, x: str, layer: str) -> str:
        wide = self.linear(self.quantize(self.norm(x, f"{layer}.final_layer_norm")), f"{layer}.fc1")
        return self.add_back(x, self("Gelu", wide), f"{layer}.fc2")

    def add_back(self, x: str, branch: str, name: str) -> str:
        return self("Add", x, self.linear(self.quantize(branch), name))

    def save(self, path: Path) -> None:
        onnx.save_model(self._model, path)


def write_encoder(checkpoint: Checkpoint, weight_limit: int, path: Path) -> None:
    """`features` [1, bands, frames] gives, per decoder layer, keys [heads, size, frames / 2] and values."""
    graph, shape = _Graph(checkpoint, weight_limit), checkpoint.shape
    x = graph.input("features", 3)
    for stride, name in enumerate(("encoder.conv1", "encoder.conv2"), start=1):
        weights = checkpoint[f"{name}.weight"], checkpoint[f"{name}.bias"]
        x = graph("Gelu", graph("Conv", x, *weights, pads=[1, 1], strides=[stride]))
    x = graph("Transpose", graph("Squeeze", x, [0]))
    positions = graph.input("positions", 1, TensorProto.INT64)
    x = graph("Add", x, graph("Gather", checkpoint["encoder.embed_positions.weight"], positions))
    bias = graph(
        "Expand", graph.input("bias", 1), graph("Concat", [1, 1], graph("Shape", positions), [1], axis=0)
    )
    for index in range(shape.encoder_layers):
        layer = f"encoder.layers.{index}"
        x = graph.self_attention(x, layer, shape.encoder_attention_heads, [1, -1, graph.width], bias=bias)
        x = graph.feed_forward(x, layer)
    rows = graph.quantize(graph.norm(x, "encoder.layer_norm"))
    heads = shape.decoder_attention_heads
    for index in range(shape.decoder_layers):
        for of, order in (("k", [1, 2, 0]), ("v", [1, 0, 2])):
            projected = graph.linear(rows, f"decoder.layers.{index}.encoder_attn.{of}_proj")
            graph.output(graph("Transpose", graph("Reshape", projected, [0, heads, -1]), perm=order))
    graph.save(path)


def write_decoder(checkpoint: Checkpoint, weight_limit: int, path: Path) -> None:
    """`tokens` [batch, count] give each layer's longer past, the logits that follow each `picked` token, and each
    layer's attention to the sound.
    """
    graph, shape = _Graph(checkpoint, weight_limit), checkpoint.shape
    heads, width = shape.decoder_attention_heads, graph.width
    tokens = graph.input("tokens", 2, TensorProto.INT64)
    positions = graph.input("positions", 1, TensorProto.INT64)
    bias = graph.input("bias", 4)
    by_token = graph("Concat", graph("Shape", tokens), [width], axis=0)
    by_head = graph("Concat", graph("Shape", tokens), [heads, width // heads], axis=0)

    table = checkpoint["decoder.embed_tokens.weight"]
    x = graph("Cast", graph("Gather", table.astype(np.float16), tokens), to=TensorProto.FLOAT)
    x = graph("Add", x, graph("Gather", checkpoint["decoder.embed_positions.weight"], positions))
    x = graph("Reshape", x, [-1, width])
    attentions = []
    for index in range(shape.decoder_layers):
        layer = f"decoder.layers.{index}"
        past = tuple(graph.input(f"past{2 * index + offset}", 4) for offset in (0, 1))
        keys, values = (graph.input(f"heard{2 * index + offset}", 4) for offset in (0, 1))
        x = graph.self_attention(x, layer, heads, by_token, past=past)

        rows = graph.quantize(graph.norm(x, f"{layer}.encoder_attn_layer_norm"))
        query = graph(
            "Mul", graph.linear(rows, f"{layer}.encoder_attn.q_proj"), np.float32((width / heads) ** -0.5)
        )
        query = graph("Transpose", graph("Reshape", query, by_head), perm=[0, 2, 1, 3])
        attention = graph("Softmax", graph("Add", graph("MatMul", query, keys), bias))
        attentions.append(attention)
        mixed = graph("Transpose", graph("MatMul", attention, values), perm=[0, 2, 1, 3])
        x = graph.add_back(x, graph("Reshape", mixed, [-1, width]), f"{layer}.encoder_attn.out_proj")
        x = graph.feed_forward(x, layer)

    last = graph("Gather", graph("Reshape", x, by_token), graph.input("picked", 1, TensorProto.INT64), axis=1)
    last = graph("Reshape", last, [-1, width])
    projection = table if "proj_out.weight" not in checkpoint else checkpoint["proj_out.weight"]  # noqa: SIM401
    graph.output(graph.multiply(graph.quantize(graph.norm(last, "decoder.layer_norm")), projection))
    for attention in attentions:
        graph.output(attention)
    graph.save(path)
