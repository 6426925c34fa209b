"""How near Whisper's ONNX encoder comes to this CPU's peak rate of matrix multiplication."""

import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from onnx import TensorProto

from speechfleet.host.cpus import usable_cores
from speechfleet.worker.models.runtime.hub import model_folder
from speechfleet.worker.models.runtime.onnx_builder import Graph
from speechfleet.worker.models.runtime.onnx_sessions import open_session
from speechfleet.worker.models.whisper.checkpoint import Checkpoint, Shape
from speechfleet.worker.models.whisper.features import LogMel, sample_positions
from speechfleet.worker.models.whisper.onnx_engine import OnnxEngine
from speechfleet.worker.models.whisper.vocabulary import Vocabulary

HEADER = ("Encoder", "GOP/s", "Peak in int8", "Peak in float32", "Share of the peaks")
_MATRIX_SIDES = (512, 1024, 2048)
_WINDOW_SECONDS = 15
_WINDOWS = 4


def encoder_cells(model: str, cache: Path) -> list[str]:
    checkpoint = Checkpoint(model_folder(model, None, lambda *_: None))
    engine = OnnxEngine(checkpoint, Vocabulary(checkpoint), cache, usable_cores())
    samples = np.random.default_rng(0).normal(0, 0.1, _WINDOW_SECONDS * 16_000).astype(np.float32)
    spectrogram = LogMel(checkpoint.shape.num_mel_bins)(samples)
    seconds = _min_seconds(partial(engine.encode, [spectrogram] * _WINDOWS, short=True)) / _WINDOWS
    int8_ops, float_ops = _operations(checkpoint.shape, len(sample_positions(spectrogram.audio_positions)[0]))
    int8_peak, float_peak = (max(map(rate, _MATRIX_SIDES)) for rate in (_int8_rate, _float_rate))
    share = (int8_ops / int8_peak + float_ops / float_peak) / seconds
    rates = ((int8_ops + float_ops) / seconds, int8_peak, float_peak)
    return [f"{_WINDOW_SECONDS} s windows", *(f"{rate / 1e9:.0f}" for rate in rates), f"{share:.0%}"]


def _operations(shape: Shape, positions: int) -> tuple[int, int]:
    """The multiplications and additions in the encoder's matrix products, in int8 and in float32."""
    width = shape.d_model
    squares = 3 + 12 * shape.encoder_layers + 2 * shape.decoder_layers
    attention = 2 * shape.encoder_layers * positions * width
    floats = attention + 6 * shape.num_mel_bins * width + width**2
    return 2 * positions * squares * width**2, 2 * positions * floats


def _int8_rate(side: int) -> float:
    """Operations a second in a square matrix product, by the faster of ONNX Runtime and torch."""
    graph = Graph(64)
    rows = graph.input("rows", 2, TensorProto.UINT8)
    graph.output(graph("MatMulInteger", rows, np.ones((side, side), np.int8)), "product")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "product.onnx")
        graph.save(path)
        session = open_session(path, "cpu", usable_cores())
        by_onnx = _min_seconds(partial(session.run, None, {"rows": np.ones((side, side), np.uint8)}))
    square = torch.ones(side, side, dtype=torch.int8)
    return 2 * side**3 / min(by_onnx, _min_seconds(partial(torch._int_mm, square, square)))


def _float_rate(side: int) -> float:
    """Operations a second in a square matrix product, by the faster of NumPy and torch."""
    square = np.ones((side, side), np.float32)
    tensor = torch.from_numpy(square)
    return 2 * side**3 / min(map(_min_seconds, (lambda: square @ square, lambda: tensor @ tensor)))


def _min_seconds(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, number=1, repeat=8))
