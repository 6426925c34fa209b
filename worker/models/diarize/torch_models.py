"""The default segmentation and embedding models on torch, so that a GPU needs no GPU build of ONNX Runtime."""

from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from speechfleet.worker.audio.mel import FFT, HOP, TAPER, mel_filters
from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.diarize import ge2e
from speechfleet.worker.models.diarize.clips import Clips
from speechfleet.worker.models.diarize.phrases import WINDOW_SAMPLES
from speechfleet.worker.models.diarize.ranges import Integers, lengths_of, offsets_of
from speechfleet.worker.models.runtime.torch_layers import inference
from speechfleet.worker.models.runtime.torch_mel import TorchMel

#: The convolutions take this many windows at a time, since their activations are 10 MB a window. The LSTM takes the
#: whole batch, since its hundreds of steps cost a GPU about the same for any number of windows.
_CONVOLVED_WINDOWS = 32
_PARTIALS_PER_CALL = 512


class TorchSegmentation(nn.Module):  # type: ignore[misc]
    """pyannote's segmentation 3.0, with the weights of its ONNX `graph`. Raises ValueError for another network's."""

    def __init__(self, graph: Path, device: str) -> None:
        super().__init__()
        self._device = torch.device(device)
        #: Whether the convolutions always get the same number of windows. cuDNN plans anew for each shape.
        self.pads = self._device.type == "cuda"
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
    def forward(self, windows: Clips) -> Samples:
        """The log probabilities, as [windows, frames, classes]."""
        spare = -len(windows) % _CONVOLVED_WINDOWS if self.pads else 0
        ranges = torch.tensor(np.pad(windows.ranges, ((0, spare), (0, 0)), "edge"), device=self._device)
        positions = torch.arange(WINDOW_SAMPLES, device=self._device)
        features = [
            self.front(_read(windows.audio.on_device, group, positions)[:, None])
            for group in ranges.split(_CONVOLVED_WINDOWS)
        ]
        x, _ = self.lstm(torch.cat(features)[: len(windows)].mT)
        scores: Samples = self.back(x).log_softmax(-1).cpu().numpy()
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
        self._mel = TorchMel(mel_filters(ge2e.BANDS, FFT), TAPER, HOP, self._device)

    @inference()
    def __call__(self, clips: Clips, owners: Integers, first_frames: Integers) -> Samples:
        """Embed partials, each given by the index of its clip and its first mel frame in that clip."""
        offsets = offsets_of(clips.lengths)
        bounds = self._tensor(np.column_stack([offsets, offsets + clips.lengths])[owners])
        # A frame is centred on its hop, and a clip is reflected at its start.
        firsts = self._tensor(first_frames[:, None] * HOP - FFT // 2)
        positions = torch.arange((ge2e.FRAMES - 1) * HOP + FFT, device=self._device)
        levelled = self._levelled(clips)
        embeddings = []
        for at in range(0, len(owners), _PARTIALS_PER_CALL):
            rows = slice(at, at + _PARTIALS_PER_CALL)
            partials = _read(levelled, bounds[rows], (firsts[rows] + positions).abs_())
            _, (last, _) = self._network["lstm"](self._mel(partials))
            embeddings.append(self._network["linear"](last[-1]).relu())
        found: Samples = torch.cat(embeddings).cpu().numpy()
        return found

    def _levelled(self, clips: Clips) -> Tensor:
        """The clips end to end, each scaled to the level that the model was trained on."""
        range_lengths = lengths_of(clips.ranges)
        shifts = self._tensor(clips.ranges[:, 0] - offsets_of(range_lengths))
        lengths, total = self._tensor(clips.lengths), int(range_lengths.sum())
        # `output_size` and `unsafe` each spare the host a wait for the device.
        indices = shifts.repeat_interleave(self._tensor(range_lengths), output_size=total)
        samples = clips.audio.on_device[indices.add_(torch.arange(total, device=self._device))]

        def clip_means(values: Tensor) -> Tensor:
            return torch.segment_reduce(values, "mean", lengths=lengths, unsafe=True)

        centred = samples - clip_means(samples).repeat_interleave(lengths, output_size=total)
        gains = ge2e.LEVEL / (clip_means(centred.square_()).sqrt() + 1e-9)
        return samples.mul_(gains.repeat_interleave(lengths, output_size=total))

    def _tensor(self, values: Integers) -> Tensor:
        return torch.tensor(values, device=self._device)


def _read(audio: Tensor, ranges: Tensor, positions: Tensor) -> Tensor:
    """A row for each range of `audio`, with its samples at `positions` from its start, and zeros past its end."""
    indices = ranges[:, :1] + positions
    is_past_end = indices >= ranges[:, 1:]
    return audio[indices.clamp_(max=len(audio) - 1)].masked_fill_(is_past_end, 0)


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
