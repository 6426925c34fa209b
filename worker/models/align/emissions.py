"""A CTC model's emissions, compressed enough to keep for a day of audio."""

import base64
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from speechfleet.worker.audio.samples import Samples

#: Only this many of a frame's likeliest tokens are kept.
_TOP_K = 8
#: A token's cost is its negative log probability, capped at this value. A token that was not kept costs the cap.
MAX_COST = 14.0
#: Costs are quantised to uint8, in multiples of this.
_COST_SCALE = MAX_COST / 255


def pack(log_probabilities: Samples) -> str:
    """Encode [frames, tokens] log probabilities as base64 text: each frame's likeliest tokens, then their costs."""
    tokens = np.argsort(-log_probabilities, axis=1)[:, :_TOP_K]
    costs = -np.take_along_axis(log_probabilities, tokens, 1)
    costs = np.minimum(255, costs / _COST_SCALE).round().astype(np.uint8)
    tokens = np.where(costs == 255, tokens[:, :1], tokens).astype("<u2")
    return base64.b64encode(zlib.compress(tokens.T.tobytes() + costs.T.tobytes())).decode()


@dataclass(frozen=True)
class Emissions:
    """The likeliest tokens of every frame and their quantised costs, as [frames, rank] with the best first."""

    tokens: NDArray[np.uint16]
    costs: NDArray[np.uint8]

    @classmethod
    def unpack(cls, windows: Iterable[tuple[int, str]], frames: int, blank: int) -> Self:
        """Join windows that are given as (first frame, packed text). Frames that no window covers are blank."""
        tokens = np.full((frames, _TOP_K), blank, np.uint16)
        costs = np.full((frames, _TOP_K), 255, np.uint8)
        costs[:, 0] = 0
        for first, packed in windows:
            data = zlib.decompress(base64.b64decode(packed))
            count = len(data) // 3
            rows = slice(first, first + count // _TOP_K)
            tokens[rows] = np.frombuffer(data, "<u2", count).reshape(_TOP_K, -1).T[: frames - first]
            costs[rows] = np.frombuffer(data[2 * count :], "u1").reshape(_TOP_K, -1).T[: frames - first]
        return cls(tokens, costs)

    def costs_of(self, wanted: NDArray[np.int64], first: int, last: int) -> Samples:
        """The cost of each wanted token in the frames from `first` up to `last`, as [frames, wanted]."""
        tokens = self.tokens[first:last]
        found = np.full((last - first, len(wanted)), 255, np.uint8)
        for rank in reversed(range(_TOP_K)):
            np.copyto(found, self.costs[first:last, rank, None], where=tokens[:, rank, None] == wanted)
        return found * np.float32(_COST_SCALE)

    def greedy_decode(self, blanks: Iterable[int]) -> tuple[NDArray[np.intp], NDArray[np.uint16]]:
        """The greedy CTC transcript: the frame at which each letter begins, and its token."""
        best = self.tokens[:, 0]
        is_new = np.diff(best.astype(np.int32), prepend=-1) != 0
        frames = np.flatnonzero(is_new & ~np.isin(best, list(blanks)))
        return frames, best[frames]
