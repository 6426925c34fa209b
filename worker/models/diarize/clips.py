"""The networks' inputs, given as ranges of a batch's audio, so that a GPU gets that audio once and cuts them itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.models.diarize.ranges import (
    Integers,
    Ranges,
    enumerate_members,
    lengths_of,
    offsets_of,
    total_lengths,
)

if TYPE_CHECKING:
    from torch import Tensor


class BatchAudio:
    """Arrays of samples, laid end to end. They are copied only where a network asks for them."""

    def __init__(self, arrays: Sequence[Samples], device: str) -> None:
        self.arrays = arrays
        self.lengths = np.array([len(each) for each in arrays])
        self.offsets = offsets_of(self.lengths)
        self._device = device

    @cached_property
    def on_host(self) -> Samples:
        return np.concatenate(self.arrays)

    @cached_property
    def on_device(self) -> "Tensor":
        import torch

        joined = torch.empty(int(self.lengths.sum()), device=self._device)
        for target, array in zip(joined.split(self.lengths.tolist()), self.arrays, strict=True):
            # The arrays outlive the copies, since the batch waits for the networks' outputs.
            target.copy_(torch.from_numpy(np.require(array, np.float32, ["C", "W"])), non_blocking=True)
        return joined


@dataclass(frozen=True)
class Clips:
    """Clips that are each joined from one or more ranges of `audio`."""

    audio: BatchAudio
    ranges: Ranges
    #: The index of each range's clip, in rising order.
    owners: Integers

    @classmethod
    def whole(cls, arrays: Sequence[Samples], device: str) -> Self:
        """A clip for each array."""
        audio = BatchAudio(arrays, device)
        ranges = np.column_stack([audio.offsets, audio.offsets + audio.lengths])
        return cls(audio, ranges, np.arange(len(arrays)))

    @cached_property
    def lengths(self) -> Integers:
        return total_lengths(self.ranges, self.owners)

    def __len__(self) -> int:
        return len(self.lengths)

    def samples(self) -> list[Samples]:
        """Each clip's samples, on the host."""
        joined = np.concatenate([self.audio.on_host[start:end] for start, end in self.ranges.tolist()])
        return np.split(joined, offsets_of(self.lengths)[1:])

    def looped(self, min_length: int) -> Self:
        """The same clips, with each short one repeated up to `min_length`."""
        repeats = np.ceil(min_length / self.lengths).astype(np.intp)
        range_counts = np.bincount(self.owners)
        owners, nths = enumerate_members(range_counts * repeats)
        ranges = self.ranges[offsets_of(range_counts)[owners] + nths % range_counts[owners]]
        ends_in_clip = np.cumsum(lengths_of(ranges)) - offsets_of(self.lengths * repeats)[owners]
        ranges[:, 1] -= (ends_in_clip - self.lengths.clip(min_length)[owners]).clip(0)
        is_kept = lengths_of(ranges) > 0
        return type(self)(self.audio, ranges[is_kept], owners[is_kept])
