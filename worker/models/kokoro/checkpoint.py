"""Reading Kokoro's weights out of its ONNX graph, which is never run."""

from pathlib import Path

import onnx
import torch
from onnx import numpy_helper
from torch import Tensor

from speechfleet.contract.errors import FleetError

_LAYERS = ("Conv", "ConvTranspose", "Gemm", "LayerNormalization", "LSTM", "MatMul")


class Checkpoint:
    def __init__(self, path: Path, device: torch.device) -> None:
        graph = onnx.load(path).graph
        self._path = path
        self.device = device
        self._tensors = {each.name: each for each in graph.initializer}
        # The ONNX export dropped most weights' names but kept the nodes', so a weight is found by its node.
        self._layers = {
            node.name.rpartition("/")[0]: [name for name in node.input if name in self._tensors]
            for node in graph.node
            if node.op_type in _LAYERS
        }

    def __contains__(self, layer: str) -> bool:
        return layer in self._layers

    def tensor(self, name: str) -> Tensor:
        if name not in self._tensors:
            raise self._missing_error(name)
        return torch.tensor(
            numpy_helper.to_array(self._tensors[name]), dtype=torch.float32, device=self.device
        )

    def layer(self, name: str, precision: torch.dtype = torch.float32) -> list[Tensor]:
        """A layer's weight, followed by its operator's other parameters, such as a bias."""
        if not self._layers.get(name):
            raise self._missing_error(name)
        return [self.tensor(each).to(precision) for each in self._layers[name]]

    def _missing_error(self, name: str) -> FleetError:
        return FleetError(
            "load_failed", f"{self._path} is not Kokoro v1.0's unquantised graph: it has no {name}."
        )
