"""A CTC model's emissions, compressed enough to keep for a day of audio."""

import base64
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from speechfleet.worker.audio.samples import Samples

#: Only a frame's likeliest tokens are kept. Any other gets this negative log probability.
_KEPT, MAX_COST = 8, 14.0
_STEP = MAX_COST / 255


def pack(log_probabilities: Samples) -> str:
    """From frames by tokens."""
    tokens = np.argsort(-log_probabilities, axis=1)[:, :_KEPT]
    costs = (
        np.minimum(255, -np.take_along_axis(log_probabilities, tokens, 1) / _STEP).round().astype(np.uint8)
    )
    tokens = np.where(costs == 255, tokens[:, :1], tokens).astype("<u2")
    return base64.b64encode(zlib.compress(tokens.T.tobytes() + costs.T.tobytes())).decode()


@dataclass(frozen=True)
class Emissions:
    """Frames by their likeliest tokens, the best first."""

    tokens: NDArray[np.uint16]
    costs: NDArray[np.uint8]

    @classmethod
    def unpack(cls, runs: Iterable[tuple[int, str]], frames: int, blank: int) -> Self:
        """Each run has its first frame. Between the runs is silence."""
        tokens, costs = np.full((frames, _KEPT), blank, np.uint16), np.full((frames, _KEPT), 255, np.uint8)
        costs[:, 0] = 0
        for first, packed in runs:
            data = zlib.decompress(base64.b64decode(packed))
            count = len(data) // 3
            for table, own in (
                (tokens, np.frombuffer(data, "<u2", count)),
                (costs, np.frombuffer(data[2 * count :], "u1")),
            ):
                table[first : first + count // _KEPT] = own.reshape(_KEPT, -1).T[: frames - first]
        return cls(tokens, costs)

    def of(self, wanted: NDArray[np.int64], first: int, last: int) -> Samples:
        """The cost of each wanted token in each of these frames."""
        tokens, found = self.tokens[first:last], np.full((last - first, len(wanted)), 255, np.uint8)
        for rank in reversed(range(_KEPT)):
            np.copyto(found, self.costs[first:last, rank, None], where=tokens[:, rank, None] == wanted)
        return found * np.float32(_STEP)

    def heard(self, silent: Iterable[int]) -> tuple[NDArray[np.intp], NDArray[np.uint16]]:
        """The greedy CTC transcript: the frame at which each letter begins, and its token."""
        best = self.tokens[:, 0]
        frames = np.flatnonzero(
            (np.diff(best.astype(np.int32), prepend=-1) != 0) & ~np.isin(best, list(silent))
        )
        return frames, best[frames]
