"""Parakeet's conformer as CUDA graphs.

Each of its thousand kernels needs the GIL to be launched, and the host's threads would keep the GPU waiting for it.
A graph has a fixed shape, so a group of windows is padded to a tile: one of a few sizes, in rows of a few lengths.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.parakeet.checkpoint import Shape
from speechfleet.worker.models.parakeet.torch_encoder import Encoder
from speechfleet.worker.models.runtime.cuda_graphs import StepGraphs
from speechfleet.worker.models.runtime.padding import round_up

TILE_FRAMES = (512, 2048, 6144)
#: A row's frames are a multiple of this.
_ROW_STEP = 32


def row_length(frames: int) -> int:
    return round_up(frames, _ROW_STEP)


class TiledEncoder:
    """From a group of windows to windows by frames by what the joint network reads."""

    def __init__(self, encoder: Encoder, shape: Shape, precision: torch.dtype, device: torch.device) -> None:
        self._encoder, self.graphs = encoder, StepGraphs(device, "Parakeet's encoder")
        most = TILE_FRAMES[-1] if self.graphs.is_on else 0
        self._input = torch.zeros(most, shape.encoder.hidden_size, dtype=precision, device=device)
        self._counts = torch.ones(most // _ROW_STEP, 1, dtype=torch.long, device=device)
        self._output = torch.zeros(most, shape.decoder_hidden_size, device=device)

    def verify_graphs(self, window: Samples) -> None:
        embedded = self._encoder.embed([window])
        self.graphs.verify(self._step, self._fill(*embedded), lambda: None, [self._output])

    def __call__(self, windows: Sequence[Samples]) -> Tensor:
        x, counts = self._encoder.embed(windows)
        if not self.graphs.is_on or len(x) * row_length(x.shape[1]) > len(self._input):
            return self._encoder.conformer(x, counts)
        self.graphs.run(self._step, *(sizes := self._fill(x, counts)))
        return _rows(self._output, *sizes)[: len(x), : x.shape[1]].clone()

    def _fill(self, x: Tensor, counts: Tensor) -> tuple[int, int]:
        """Returns the tile's rows and their length. A spare row has one frame, since attention needs one."""
        length = row_length(x.shape[1])
        rows = self.graphs.bucket(len(x) * length, TILE_FRAMES) // length
        _rows(self._input, rows, length).zero_()[: len(x), : x.shape[1]] = x
        self._counts.fill_(1)[: len(x)] = counts
        return rows, length

    def _step(self, rows: int, length: int) -> None:
        x = _rows(self._input, rows, length).clone()
        _rows(self._output, rows, length).copy_(self._encoder.conformer(x, self._counts[:rows]))


def _rows(frames: Tensor, rows: int, length: int) -> Tensor:
    return frames[: rows * length].unflatten(0, (rows, length))
