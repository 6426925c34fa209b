"""Writing Parakeet as ONNX graphs, straight from its weights. The large matrix products are in int8.

Each row of activations has a scale of its own, so a window's neighbours in a batch can't change its text.
"""

import math
from pathlib import Path

import numpy as np
from onnx import TensorProto

from speechfleet.worker.models.parakeet.checkpoint import (
    BATCH_NORM_GUARD,
    DEVIATION_GUARD,
    LOG_GUARD,
    Activation,
    Checkpoint,
)
from speechfleet.worker.models.runtime.onnx_builder import Graph, QuantisedRows
from speechfleet.worker.models.runtime.weights import Weights

#: SiLU and GELU outputs are never below `-_ACTIVATION_DEPTH`. So they are quantised to uint8 with a low zero point,
#: which leaves most of the range for positive values.
_ACTIVATION_DEPTH, _ACTIVATION_ZERO = 0.28, 16
#: The mel filterbank is applied to this many bands at a time.
_GROUP_BANDS = 32
_HALF = np.float32(0.5)


class _ParakeetGraph(Graph):
    def __init__(self, checkpoint: Checkpoint, weight_limit: int) -> None:
        super().__init__(weight_limit)
        self.weights = checkpoint
        self.layer = checkpoint.layer

    def matrix(self, name: str) -> tuple[Weights, Weights]:
        """The weight matrix and bias of a linear layer or a pointwise convolution."""
        weight, bias = self.layer(name)
        return weight.reshape(len(weight), -1), bias

    def project(self, rows: QuantisedRows, weight: Weights, bias: Weights) -> str:
        return self.linear(rows, weight, bias if bias.any() else None)

    def activate(self, x: str, name: Activation) -> str:
        if name in ("silu", "swish"):
            return self("QuickGelu", x, alpha=1.0)
        return self({"relu": "Relu", "gelu": "FastGelu", "tanh": "Tanh"}[name], x)

    def activated_rows(self, x: str, name: Activation) -> QuantisedRows:
        x = self.activate(x, name)
        return (
            self.quantise_rows(x)
            if name == "tanh"
            else self.quantise_rectified(x, _ACTIVATION_DEPTH, _ACTIVATION_ZERO)
        )


class _EncoderGraph(_ParakeetGraph):
    """The conformer's graph. Between layers, all windows' frames are the rows of one matrix."""

    def __init__(self, checkpoint: Checkpoint, weight_limit: int, max_frames: int) -> None:
        super().__init__(checkpoint, weight_limit)
        self.shape = shape = checkpoint.shape.encoder
        self.width = shape.hidden_size
        self.heads = shape.num_attention_heads
        self.frames = self.input("frames", 3)
        self.mask = self.input("mask", 2, TensorProto.INT32)
        self.kept = self("Reshape", self("Cast", self.mask, to=TensorProto.FLOAT), [-1, 1])
        self.by_window = self("Shape", self.frames)
        windows, count = (self("Slice", self.by_window, [axis], [axis + 1]) for axis in (0, 1))
        self.count = count
        self.by_head = self("Concat", windows, count, [self.heads, -1], axis=0)
        self.as_image = self("Concat", windows, [1], count, [-1], axis=0)
        self.shifted = self("Concat", [0, 0], count, [-1], axis=0)
        self.last_frame = self("Sub", count, [1])
        #: The start and end of the slice of `distances` that a batch of this length needs. `distances` has the
        #: sinusoidal encoding of each relative position, from the greatest down.
        self.reach = self("Sub", [max_frames], count), self("Add", [max_frames], count)
        rates = 10_000 ** -(np.arange(0, self.width, 2) / self.width)
        angles = np.arange(max_frames - 1, -max_frames - 1, -1)[:, None] * rates
        self.distances = (
            np.stack([np.sin(angles), np.cos(angles)], -1).reshape(len(angles), -1).astype(np.float32)
        )

    def normalised(self, x: str, norm: str) -> tuple[QuantisedRows, Weights]:
        """Apply a layer norm and quantise. Returns the rows, and a gain to fold into the next layer's weights.

        The norm's gain is split between activations and weights, which evens out the outlier channels of both.
        """
        gain, shift = self.layer(norm)
        size = np.hypot(gain, shift)
        weight_gain = np.sqrt(np.maximum(size, 1e-3 * size.max(initial=1e-9)))
        return self.quantise_rows(
            self("LayerNormalization", x, gain / weight_gain, shift / weight_gain)
        ), weight_gain

    def feed_forward(self, x: str, layer: str, number: int) -> str:
        rows, gain = self.normalised(x, f"{layer}.norm_feed_forward{number}")
        up, up_bias = self.layer(f"{layer}.feed_forward{number}.linear1")
        down, down_bias = self.layer(f"{layer}.feed_forward{number}.linear2")
        wide = self.activated_rows(self.project(rows, up * gain, up_bias), self.shape.hidden_act)
        return self("Add", x, self.project(wide, down * _HALF, down_bias * _HALF))

    def attention(self, x: str, layer: str) -> str:
        rows, gain = self.normalised(x, f"{layer}.norm_self_att")
        name = f"{layer}.self_attn"
        size = self.width // self.heads
        (query, query_bias), (key, _), (value, value_bias) = (self.layer(f"{name}.{of}_proj") for of in "qkv")
        content, position = (self.weights[f"{name}.bias_{of}"].reshape(-1) for of in "uv")
        # The keys' bias is dropped: it shifts all of a query's scores equally, which softmax ignores.
        queries, keys, values = (self.linear(rows, each * gain, None) for each in (query, key, value))
        scores = self.position_scores(self("Add", queries, query_bias + position), name)
        queries = self("Add", queries, query_bias + content)
        by_window = (self("Reshape", each, self.by_window) for each in (queries, keys, values))
        mixed = self(
            "MultiHeadAttention", *by_window, "", self.mask, scores, num_heads=self.heads, scale=size**-0.5
        )
        weight, bias = self.layer(f"{name}.o_proj")
        rows = self.quantise_rows(self("Reshape", mixed, [-1, self.width]))
        return self("Add", x, self.project(rows, weight, bias + weight @ value_bias))

    def position_scores(self, queries: str, name: str) -> str:
        """The relative-position term of the attention scores. The positions' keys are computed once, at conversion."""
        size = self.width // self.heads
        keys = self.weights[f"{name}.relative_k_proj.weight"] @ self.distances.T / np.float32(math.sqrt(size))
        reached = self("Slice", keys.reshape(self.heads, size, -1), *self.reach, [2])
        queries = self("Transpose", self("Reshape", queries, self.by_head), perm=[0, 2, 1, 3])
        by_distance = self("Reshape", self("MatMul", queries, reached), [0, 0, -1])
        # Transformer-XL's relative shift turns scores by relative position into scores by key frame. Reshaping to rows
        # that are one element shorter moves each row one column further than the row above.
        by_frame = self("Reshape", self("Slice", by_distance, self.last_frame, [-1], [2]), self.shifted)
        return self("Slice", by_frame, [0], self.count, [3])

    def convolution(self, x: str, layer: str) -> str:
        rows, gain = self.normalised(x, f"{layer}.norm_conv")
        name = f"{layer}.conv"
        weight, bias = self.matrix(f"{name}.pointwise_conv1")
        signal, selector = (
            self.project(rows, *half)
            for half in zip(np.split(weight * gain, 2), np.split(bias, 2), strict=True)
        )
        gated = self("Mul", self("Mul", signal, self("Sigmoid", selector)), self.kept)
        taps, bias = self.layer(f"{name}.depthwise_conv")
        # Batch normalisation is folded into the convolution before it.
        scale, shift = self.layer(f"{name}.norm")
        scale = scale / np.sqrt(self.weights[f"{name}.norm.running_var"] + np.float32(BATCH_NORM_GUARD))
        shift = shift + (bias - self.weights[f"{name}.norm.running_mean"]) * scale
        # The 1-D convolution runs as a 2-D one of height 1, since ONNX Runtime's fast kernel is two-dimensional.
        image = self("Transpose", self("Reshape", gated, self.as_image), perm=[0, 3, 1, 2])
        taps = (taps * scale[:, None, None])[:, :, None]
        pads = [0, taps.shape[-1] // 2] * 2
        image = self("Conv", image, taps, shift, group=self.width, pads=pads)
        mixed = self("Reshape", self("Transpose", image, perm=[0, 2, 3, 1]), [-1, self.width])
        rows = self.activated_rows(mixed, self.shape.hidden_act)
        return self("Add", x, self.project(rows, *self.matrix(f"{name}.pointwise_conv2")))


def write_features(checkpoint: Checkpoint, path: Path) -> None:
    """Write the graph from one window's `power` [frames, frequencies] to its log-mel `features` [frames, bands].

    The FFT is run with `norm="forward"`, which keeps NumPy in float32. The mel filters are scaled up to compensate.
    """
    graph = Graph(0)
    filters = checkpoint.mel_filters() * checkpoint.features.n_fft**2
    power = graph.input("power", 2)
    groups = []
    # A mel band covers few frequencies, so each group of bands is multiplied with only the frequencies it covers.
    for bands in np.split(filters, range(_GROUP_BANDS, len(filters), _GROUP_BANDS)):
        first, last = np.flatnonzero(bands.any(axis=0))[[0, -1]]
        groups.append(
            graph("MatMul", graph("Slice", power, [first], [last + 1], [1]), bands[:, first : last + 1].T)
        )
    mel = graph("Concat", *groups, axis=1)
    logs = graph("Log", graph("Add", mel, np.float32(LOG_GUARD)))
    centred = graph("Sub", logs, graph("ReduceMean", logs, axes=[0]))
    count = graph("Cast", graph("Shape", logs, end=1), to=TensorProto.FLOAT)
    squares = graph("ReduceSum", graph("Mul", centred, centred), [0])
    deviation = graph("Sqrt", graph("Div", squares, graph("Sub", count, np.float32(1))))
    graph.output(graph("Div", centred, graph("Add", deviation, np.float32(DEVIATION_GUARD))), "features")
    graph.save(path)


def write_subsampling(checkpoint: Checkpoint, path: Path) -> None:
    """Write the graph from `features` [1, 1, frames, bands] to the encoder's `frames` [fewer frames, width]."""
    graph = _ParakeetGraph(checkpoint, 0)
    shape = checkpoint.shape.encoder
    name = "encoder.subsampling"
    channels = shape.subsampling_conv_channels
    strided = {"strides": [shape.subsampling_conv_stride] * 2}
    strided["pads"] = [(shape.subsampling_conv_kernel_size - 1) // 2] * 4
    x = graph("Conv", graph.input("features", 4), *graph.layer(f"{name}.layers.0"), **strided)
    x = graph.activate(x, shape.subsampler_hidden_act)
    for index in range(2, 3 * shape.convolutions - 1, 3):
        x = graph("Conv", x, *graph.layer(f"{name}.layers.{index}"), group=channels, **strided)
        x = graph("Conv", x, *graph.layer(f"{name}.layers.{index + 1}"))
        x = graph.activate(x, shape.subsampler_hidden_act)
    weight, bias = graph.layer(f"{name}.linear")
    weight = weight.reshape(len(weight), channels, -1).transpose(0, 2, 1).reshape(len(weight), -1)
    scale = np.float32(math.sqrt(shape.hidden_size) if shape.scale_input else 1)
    x = graph("Reshape", graph("Transpose", x, perm=[0, 2, 3, 1]), [-1, weight.shape[1]])
    graph.output(graph("Gemm", x, weight * scale, bias * scale, transB=1), "frames")
    graph.save(path)


def write_encoder(checkpoint: Checkpoint, weight_limit: int, max_frames: int, path: Path) -> None:
    """Write the graph from `frames` [windows, frames, width] and a `mask` (0 on padding) to the `encoded` frames."""
    graph = _EncoderGraph(checkpoint, weight_limit, max_frames)
    x = graph("Reshape", graph.frames, [-1, graph.width])
    for index in range(graph.shape.num_hidden_layers):
        layer = f"encoder.layers.{index}"
        x = graph.feed_forward(x, layer, 1)
        x = graph.attention(x, layer)
        x = graph.convolution(x, layer)
        x = graph.feed_forward(x, layer, 2)
        x = graph("LayerNormalization", x, *graph.layer(f"{layer}.norm_out"))
    graph.output(graph("Gemm", x, *graph.layer("encoder_projector"), transB=1), "encoded")
    graph.save(path)


def write_predictor(checkpoint: Checkpoint, weight_limit: int, path: Path) -> None:
    """Write the prediction network: from each row's last token and LSTM `state` to `next_state` and `predicted`."""
    graph = _ParakeetGraph(checkpoint, weight_limit)
    shape = checkpoint.shape
    x = graph("Gather", checkpoint["decoder.embedding.weight"], graph.input("tokens", 1, TensorProto.INT64))
    before = graph.many(2 * shape.num_decoder_layers, "Split", graph.input("state", 2), axis=1)
    after = []
    for index in range(shape.num_decoder_layers):
        input_weight, recurrent_weight, bias, recurrent_bias = (
            checkpoint[f"decoder.lstm.{name}_l{index}"]
            for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        )
        hidden, cell = before[2 * index : 2 * index + 2]
        gates = graph(
            "Add",
            graph.linear(graph.quantise_rows(x), input_weight, bias + recurrent_bias),
            graph.linear(graph.quantise_rows(hidden), recurrent_weight, None),
        )
        input_gate, forget_gate, candidate, output_gate = graph.many(4, "Split", gates, axis=1)
        entering = graph("Mul", graph("Sigmoid", input_gate), graph("Tanh", candidate))
        cell = graph("Add", graph("Mul", graph("Sigmoid", forget_gate), cell), entering)
        x = graph("Mul", graph("Sigmoid", output_gate), graph("Tanh", cell))
        after += [x, cell]
    graph.output(graph("Concat", *after, axis=1), "next_state")
    graph.output(graph("Gemm", x, *graph.layer("decoder.decoder_projector"), transB=1), "predicted")
    graph.save(path)


def write_joint(checkpoint: Checkpoint, weight_limit: int, path: Path) -> None:
    """Write the joint network: from the `sum` of an encoder frame and a prediction to token and duration `logits`."""
    graph = _ParakeetGraph(checkpoint, weight_limit)
    shape = checkpoint.shape
    rows = graph.activated_rows(graph.input("sum", 2), shape.hidden_act)
    weight, bias = graph.layer("joint.head")
    # The output weights are centred, since an offset common to all logits changes no probability but wastes int8 range.
    centred = [each - each.mean(axis=0) for each in np.split(weight, [shape.vocab_size])]
    graph.output(graph.linear(rows, np.concatenate(centred), bias), "logits")
    graph.save(path)
