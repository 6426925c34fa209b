"""Parakeet's conformer as CUDA graphs.

Run eagerly, the conformer launches a thousand kernels and needs the GIL for each, so other threads keep the GPU
waiting. A graph has a fixed shape, so a group of windows is padded to a *tile*: a batch with one of a few total sizes,
and a row for each window.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.parakeet.checkpoint import Shape
from speechfleet.worker.models.parakeet.torch_encoder import Encoder
from speechfleet.worker.models.runtime.cuda_graphs import CudaGraphs
from speechfleet.worker.models.runtime.padding import round_up

#: The sizes that a tile (a padded batch for a CUDA graph) can have, in encoder frames over all its rows.
TILE_FRAMES = (512, 2048, 6144)
#: A tile's rows are padded to a multiple of this many frames.
_ROW_MULTIPLE = 32


def row_length(frames: int) -> int:
    return round_up(frames, _ROW_MULTIPLE)


class TiledEncoder:
    """Encodes a group of windows to [windows, frames, width], through a CUDA graph if the group fits in a tile."""

    def __init__(self, encoder: Encoder, shape: Shape, precision: torch.dtype, device: torch.device) -> None:
        self._encoder = encoder
        self.graphs = CudaGraphs(device, "Parakeet's encoder")
        max_frames = TILE_FRAMES[-1] if self.graphs.is_on else 0
        self._input = torch.zeros(max_frames, shape.encoder.hidden_size, dtype=precision, device=device)
        self._counts = torch.ones(max_frames // _ROW_MULTIPLE, 1, dtype=torch.long, device=device)
        self._output = torch.zeros(max_frames, shape.decoder_hidden_size, device=device)

    def verify_graphs(self, window: Samples) -> None:
        embedded = self._encoder.embed([window])
        self.graphs.verify(self._run_conformer, self._fill(*embedded), lambda: None, [self._output])

    def __call__(self, windows: Sequence[Samples]) -> Tensor:
        if self._encoder.run_block.adopt():
            self.graphs.clear()
        x, counts = self._encoder.embed(windows)
        if not self.graphs.is_on or len(x) * row_length(x.shape[1]) > len(self._input):
            return self._encoder.conformer(x, counts)
        sizes = self._fill(x, counts)
        self.graphs.run(self._run_conformer, *sizes)
        return _rows(self._output, *sizes)[: len(x), : x.shape[1]].clone()

    def _fill(self, x: Tensor, counts: Tensor) -> tuple[int, int]:
        """Copy a group of windows into the input tile. Returns the tile's number of rows and their length.

        An unused row gets a length of one frame, since attention over a fully masked row would give NaN.
        """
        length = row_length(x.shape[1])
        rows = self.graphs.bucket(len(x) * length, TILE_FRAMES) // length
        _rows(self._input, rows, length).zero_()[: len(x), : x.shape[1]] = x
        self._counts.fill_(1)[: len(x)] = counts
        return rows, length

    def _run_conformer(self, rows: int, length: int) -> None:
        x = _rows(self._input, rows, length)
        _rows(self._output, rows, length).copy_(self._encoder.conformer(x, self._counts[:rows]))


def _rows(frames: Tensor, rows: int, length: int) -> Tensor:
    return frames[: rows * length].unflatten(0, (rows, length))
