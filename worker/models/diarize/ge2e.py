"""Resemblyzer's speaker encoder (Apache 2.0), as an ONNX graph.

The weights are taken from its wheel on PyPI, since installing the wheel would bring librosa and need a C compiler.
"""

import hashlib
import io
import zipfile
from pathlib import Path

import httpx2
import numpy as np
from filelock import FileLock

from speechfleet.contract.errors import FleetError
from speechfleet.worker.models.base import Announce
from speechfleet.worker.models.runtime.conversions import converted

WEIGHTS = "pretrained.pt"
#: The shape of the mel spectrograms that the encoder was trained on.
FRAMES, BANDS = 160, 40
#: The encoder was trained on audio at -30 dB, so clips are scaled to that RMS level.
LEVEL = 10**-1.5
_WHEEL = (
    "https://files.pythonhosted.org/packages/d9/b5/d897d5de5b2123a1ad5d32e8e007d83f76582f5c32c60992577263bd7c7e/"
    "Resemblyzer-0.1.4-py3-none-any.whl"
)
_SHA256 = "8f12eb2f1a9982d32e8db7856de754709b59c93a77bcf0ff536584b619a9dd1f"
_LAYERS = 3


def download(cache: Path, announce: Announce) -> Path:
    """Download the weights unless they are cached, and return their folder."""
    folder = cache / "resemblyzer"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / "resemblyzer.lock"):
        if not (folder / WEIGHTS).exists():
            announce("downloading resemblyzer", None)
            advice = f"Or set `embedding` to a folder with its {WEIGHTS}."
            try:
                wheel = httpx2.get(_WHEEL, timeout=60, follow_redirects=True).raise_for_status().content
            except httpx2.HTTPError as error:
                raise FleetError(
                    "load_failed", f"Downloading Resemblyzer from PyPI failed: {error}. {advice}"
                ) from error
            if hashlib.sha256(wheel).hexdigest() != _SHA256:
                raise FleetError(
                    "load_failed", f"Resemblyzer's wheel has the wrong SHA-256. Try again. {advice}"
                )
            draft = folder / "draft"
            draft.write_bytes(zipfile.ZipFile(io.BytesIO(wheel)).read(f"resemblyzer/{WEIGHTS}"))
            draft.rename(folder / WEIGHTS)
    return folder


def onnx_graph(folder: Path, cache: Path) -> Path:
    """The encoder converted to ONNX. The graph takes mel frames [time, batch, 40], and gives [batch, 256]."""
    graphs = converted(folder, cache, "ge2e1", lambda to: _write(folder / WEIGHTS, to / "model.onnx"))
    return graphs / "model.onnx"


def _write(weights: Path, path: Path) -> None:
    import onnx
    import torch
    from onnx import TensorProto, helper, numpy_helper

    state = {
        name: each.numpy()
        for name, each in torch.load(weights, "cpu", weights_only=True)["model_state"].items()
    }
    constants = {
        "one": np.array([1]),
        "zero": np.array([0]),
        "w": state["linear.weight"],
        "b": state["linear.bias"],
    }

    def gates(name: str) -> np.ndarray:
        """Reorder LSTM gates from torch's (input, forget, cell, output) to ONNX's (input, output, forget, cell)."""
        split = np.split(state[f"lstm.{name}"], 4)
        return np.concatenate([split[index] for index in (0, 3, 1, 2)])[None]

    nodes = []
    size = state["linear.weight"].shape[1]
    for at in range(_LAYERS):
        layer = {f"w{at}": gates(f"weight_ih_l{at}"), f"r{at}": gates(f"weight_hh_l{at}")}
        layer[f"b{at}"] = np.concatenate([gates(f"bias_ih_l{at}"), gates(f"bias_hh_l{at}")], axis=1)
        constants |= layer
        nodes.append(helper.make_node("LSTM", [f"x{at}", *layer], [f"y{at}", f"h{at}"], hidden_size=size))
        nodes.append(helper.make_node("Squeeze", [f"y{at}", "one"], [f"x{at + 1}"]))
    nodes[-1] = helper.make_node("Squeeze", [f"h{_LAYERS - 1}", "zero"], ["last"])
    nodes.append(helper.make_node("Gemm", ["last", "w", "b"], ["linear"], transB=1))
    nodes.append(helper.make_node("Relu", ["linear"], ["embedding"]))
    inputs = [helper.make_tensor_value_info("x0", TensorProto.FLOAT, None)]
    outputs = [helper.make_tensor_value_info("embedding", TensorProto.FLOAT, None)]
    graph = helper.make_graph(
        nodes,
        "ge2e",
        inputs,
        outputs,
        [numpy_helper.from_array(each, name) for name, each in constants.items()],
    )
    onnx.save_model(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)
