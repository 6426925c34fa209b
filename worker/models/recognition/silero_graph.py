"""Silero's VAD, rewritten with its convolutions as matrix products.

Silero convolves each frame on its own, over at most four positions, and ONNX Runtime runs a tiny product for each. One
product over all the frames gives the same probabilities about three times as fast.
"""

from pathlib import Path

import numpy as np
import onnx

from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.runtime.onnx_builder import Graph

#: A frame with its context gives this many spectra, a hop apart. Each is two hops long.
_SPECTRA, _HOP = 4, 128
#: The last spectrum reaches this far past the frame's end, into its reflection.
_REFLECTED_SAMPLES = 64
_ENCODER_STRIDES = (1, 2, 2, 1)


def write_graph(original: Path, path: Path) -> None:
    """The new graph has the original's inputs and outputs."""
    source = onnx.load(original).graph
    weights = {each.name: onnx.numpy_helper.to_array(each) for each in source.initializer}
    graph = Graph(weight_limit=127)

    x = _magnitudes(graph, graph.input("input", 2), weights["stft.forward_basis_buffer"][:, 0])
    positions = _SPECTRA
    for layer, stride in enumerate(_ENCODER_STRIDES):
        matrix = _convolution_matrix(weights[f"encoder.{layer}.weight"], positions, stride)
        positions = len(range(0, positions, stride))
        x = graph("Relu", graph("Gemm", x, matrix, np.tile(weights[f"encoder.{layer}.bias"], positions)))

    (lstm,) = (node for node in source.node if node.op_type == "LSTM")
    parameters = [weights[name] for name in lstm.input if name in weights]
    states = graph.input("h", 3), graph.input("c", 3)
    size = weights["output.weight"].size
    x, hidden, cell = graph.many(
        3, "LSTM", graph("Unsqueeze", x, [1]), *parameters, "", *states, hidden_size=size
    )
    x = graph("Relu", graph("Flatten", x))
    logits = graph("Gemm", x, weights["output.weight"].reshape(size, 1), weights["output.bias"])

    graph.output(graph("Sigmoid", logits), "speech_probs")
    graph.output(hidden, "hn")
    graph.output(cell, "cn")
    graph.save(path)


def _magnitudes(graph: Graph, frames: str, basis: Samples) -> str:
    """Each frame's magnitude spectra, as [frames, spectra * bins]."""
    padded = graph("Pad", frames, [0, 0, 0, _REFLECTED_SAMPLES], mode="reflect")
    hops = graph("Reshape", padded, [0, _SPECTRA + 1, _HOP])
    halves = (graph("Slice", hops, [first], [first + _SPECTRA], [1]) for first in (0, 1))
    windows = graph("Concat", *halves, axis=2)
    real, imaginary = (graph("MatMul", windows, half.T) for half in np.split(basis, 2))
    power = graph("Add", graph("Mul", real, real), graph("Mul", imaginary, imaginary))
    return graph("Flatten", graph("Sqrt", power))


def _convolution_matrix(kernel: Samples, positions: int, stride: int) -> Samples:
    """The Toeplitz matrix of a convolution with a padding of one, for rows of [positions * channels]."""
    outputs, inputs, taps = kernel.shape
    firsts = range(0, positions, stride)
    padded = np.zeros((positions + 2, inputs, len(firsts), outputs), np.float32)
    for at, first in enumerate(firsts):
        padded[first : first + taps, :, at] = kernel.T
    return padded[1:-1].reshape(positions * inputs, -1)
