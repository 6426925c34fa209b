"""The vocoder's batch, a *tile*: sentences laid end to end in one signal, with a short gap after each.

Unlike rows, sentences of different lengths then need no padding, and a CUDA graph needs only one size to be fixed.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from speechfleet.worker.models.kokoro.frames import FEATURES, FRAME, RATE, Frames
from speechfleet.worker.models.kokoro.transfers import to_device

MAX_SENTENCES = 32
#: No convolution reaches across this many frames. The widest reaches 25 steps, where a frame has 20.
_GAP_FRAMES = 2


class Tile(NamedTuple):
    """Every field but `styles` has a row for each frame."""

    features: Tensor
    pitch: Tensor
    #: The phase of the pitch at the middle of each half frame, in cycles.
    phase: Tensor
    #: Each frame's index in its sentence.
    positions: Tensor
    #: The row of `styles` for each frame's sentence, or -1 in a gap.
    sentences: Tensor
    #: Each frame's share in its sentence's statistics.
    shares: Tensor
    styles: Tensor

    def head(self, frames: int) -> "Tile":
        return Tile._make([*(each[:frames] for each in self[:-1]), self.styles])


def pack(lengths: Sequence[int], max_frames: int) -> list[list[int]]:
    """Share sentences out among few tiles, by first fit decreasing. One that is too long gets a tile to itself."""
    tiles: list[list[int]] = []
    rooms: list[int] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        fits = (
            at for at, room in enumerate(rooms) if room >= lengths[index] and len(tiles[at]) < MAX_SENTENCES
        )
        at = next(fits, len(tiles))
        if at == len(tiles):
            tiles.append([])
            rooms.append(max_frames)
        tiles[at].append(index)
        rooms[at] -= lengths[index] + _GAP_FRAMES
    return tiles


def spans_of(sentences: Sequence[Frames]) -> list[slice]:
    """The frames that each sentence takes in their tile."""
    lengths = [len(each.pitch) for each in sentences]
    starts = accumulate((length + _GAP_FRAMES for length in lengths), initial=0)
    return [slice(start, start + length) for start, length in zip(starts, lengths, strict=False)]


def lay_out(sentences: Sequence[Frames], length: int) -> Tile:
    """A tile of `length` frames. Those that the sentences leave over are a gap."""
    features = sentences[0].features.new_zeros(length, 2, FEATURES)
    pitch, phase = np.zeros((2, length, 2), np.float32)
    positions, owners = np.zeros(length, np.int64), np.full(length, -1)
    shares = np.zeros(length, np.float32)
    styles = np.zeros((MAX_SENTENCES, len(sentences[0].style)), np.float32)
    for number, (sentence, span) in enumerate(zip(sentences, spans_of(sentences), strict=True)):
        features[span] = sentence.features
        pitch[span] = sentence.pitch
        # The phase is summed on the host, since it takes float64 to keep a fraction of a cycle after thousands.
        cycles = sentence.pitch.cumsum(dtype=np.float64) * (FRAME / 2 / RATE)
        phase[span] = cycles.reshape(-1, 2) % 1
        positions[span] = np.arange(len(sentence.pitch))
        owners[span] = number
        shares[span] = sentence.weights / sentence.weights.sum()
        styles[number] = sentence.style
    arrays = (pitch, phase, positions, owners, shares, styles)
    return Tile(features, *(to_device(each, features.device) for each in arrays))


class Layout:
    """Takes values between a tile's frames and its sentences. A signal is [time, channels], at any rate."""

    def __init__(self, tile: Tile) -> None:
        self.styles = tile.styles
        self.frames = len(tile.sentences)
        self._is_gap = tile.sentences[:, None, None] < 0
        # Products with this matrix stand in for a scatter, whose sums would vary from run to run on a GPU.
        self._members = (
            tile.sentences[:, None] == torch.arange(MAX_SENTENCES, device=tile.styles.device)
        ).float()
        self._shares = self._members.T * tile.shares

    def by_frame(self, signal: Tensor) -> Tensor:
        """View a signal as [frames, steps, channels]."""
        return signal.unflatten(0, (self.frames, -1))

    def zero_gaps(self, signal: Tensor) -> Tensor:
        """Zero the gaps in place, so that a convolution sees each sentence as if it were alone."""
        self.by_frame(signal).masked_fill_(self._is_gap, 0)
        return signal

    def sentence_means(self, of_frames: Tensor) -> Tensor:
        return self._shares @ of_frames

    def to_frames(self, of_sentences: Tensor) -> Tensor:
        """Give each frame its sentence's row, and a gap zeros."""
        return self._members @ of_sentences
