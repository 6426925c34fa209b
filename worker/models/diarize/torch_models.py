"""The default segmentation and embedding models on torch, so that a GPU needs no GPU build of ONNX Runtime."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from speechfleet.worker.audio.mel import HOP
from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.diarize import ge2e
from speechfleet.worker.models.runtime.torch_layers import inference
from speechfleet.worker.models.runtime.torch_mel import TorchMelPower, stack_audio


class TorchSegmentation(nn.Module):  # type: ignore[misc]
    """pyannote's segmentation 3.0, with the weights of its ONNX `graph`. Raises ValueError for another network's."""

    def __init__(self, graph: Path, samples: int, device: str) -> None:
        super().__init__()
        self._samples = samples
        self._device = torch.device(device)
        self.front = nn.Sequential(
            nn.InstanceNorm1d(1, affine=True),
            nn.Conv1d(1, 80, 251, stride=10, bias=False),
            _Magnitude(),
            *_pooling(80),
            nn.Conv1d(80, 60, 5),
            *_pooling(60),
            nn.Conv1d(60, 60, 5),
            *_pooling(60),
        )
        self.lstm = nn.LSTM(60, 128, 4, batch_first=True, bidirectional=True)
        self.back = nn.Sequential(
            nn.Linear(256, 128), nn.LeakyReLU(), nn.Linear(128, 128), nn.LeakyReLU(), nn.Linear(128, 7)
        )
        found = _read_weights(graph)
        if [each.shape for each in found] != [tuple(each.shape) for each in self.parameters()]:
            raise ValueError(f"{graph} is not pyannote's segmentation 3.0")
        self.load_state_dict(dict(zip(self.state_dict(), map(torch.tensor, found), strict=True)))
        self.eval().to(self._device)

    @inference()
    def forward(self, clips: Sequence[Samples]) -> Samples:
        """The log probabilities, as [clips, frames, classes]."""
        x = self.front(stack_audio(clips, self._samples, self._device)[:, None])
        scores: Samples = self.back(self.lstm(x.mT)[0]).log_softmax(-1).cpu().numpy()
        return scores


class TorchGe2e:
    def __init__(self, weights: Path, device: str) -> None:
        self._device = torch.device(device)
        state = torch.load(weights, "cpu", weights_only=True)["model_state"]
        self._network = nn.ModuleDict(
            {"lstm": nn.LSTM(ge2e.BANDS, 256, 3, batch_first=True), "linear": nn.Linear(256, 256)}
        )
        self._network.load_state_dict({name: state[name] for name in self._network.state_dict()})
        self._network.eval().to(self._device)
        self._mel = TorchMelPower(ge2e.BANDS, self._device)

    @inference()
    def __call__(self, clips: Sequence[Samples], starts: Sequence[Sequence[int]]) -> Samples:
        """Embed fixed-length slices of each clip. `starts` has, for each clip, the first mel frame of each slice."""
        mel = self._mel(clips, max(map(len, clips)) // HOP)
        partials = []
        for frames, firsts in zip(mel, starts, strict=True):
            partials += [frames[first : first + ge2e.FRAMES] for first in firsts]
        _, (last, _) = self._network["lstm"](torch.stack(partials))
        found: Samples = self._network["linear"](last[-1]).relu().cpu().numpy()
        return found


class _Magnitude(nn.Module):  # type: ignore[misc]
    def forward(self, x: Tensor) -> Tensor:
        return x.abs()


def _pooling(channels: int) -> list[nn.Module]:
    return [nn.MaxPool1d(3), nn.InstanceNorm1d(channels, affine=True), nn.LeakyReLU()]


def _read_weights(path: Path) -> list[Samples]:
    """An ONNX graph's weights, in the order and layout of `TorchSegmentation`'s parameters."""
    graph = onnx.load(path).graph
    arrays = {
        each.name: onnx.numpy_helper.to_array(each)
        for each in graph.initializer
        if each.data_type == onnx.TensorProto.FLOAT
    }
    found: list[Samples] = []
    for node in graph.node:
        # The export put the first convolution in both branches of an If on the input's shape. Read only one branch.
        nodes = node.attribute[0].g.node if node.op_type == "If" else [node]
        weights = [arrays[name] for each in nodes for name in each.input if name in arrays]
        if node.op_type == "LSTM" and len(weights) == 3:
            for weight, recurrent, bias in zip(*weights, strict=True):
                # Reorder gates from ONNX's (input, output, forget, cell) to torch's (input, forget, cell, output).
                gates = (np.split(each, 4) for each in (weight, recurrent, *np.split(bias, 2)))
                found += [np.concatenate([each[selector] for selector in (0, 2, 3, 1)]) for each in gates]
        else:
            found += [each.T if node.op_type == "MatMul" else each for each in weights]
    return found
