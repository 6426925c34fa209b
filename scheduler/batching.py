"""How many pieces a batch may hold: what fits in the device, and what takes seconds."""

from dataclasses import dataclass, replace
from typing import Self

BATCH_SECONDS = 6
#: Until a batch has been timed.
_FIRST_SIZE = 4
_FIRST_PATIENCE, _MOST_PATIENCE = 16, 1024


@dataclass(frozen=True, slots=True)
class BatchSize:
    """What one worker has learned of one unit. `most` is the kind's own limit."""

    #: Set by running out of memory.
    ceiling: int | None = None
    #: The full batches since the ceiling moved, and how many it takes to try a higher one.
    full: int = 0
    patience: int = _FIRST_PATIENCE
    #: The ceiling was raised, and no batch has reached it yet.
    probing: bool = False
    piece_seconds: float | None = None

    def size(self, most: int) -> int:
        timely = _FIRST_SIZE if self.piece_seconds is None else BATCH_SECONDS / max(self.piece_seconds, 1e-6)
        return max(1, int(min(most, self.ceiling or most, timely)))

    def after_batch(self, pieces: int, seconds: float, most: int) -> Self:
        each = seconds / pieces
        # A slowdown counts at once, and a speed-up by halves.
        each = max(each, (each + (self.piece_seconds or each)) / 2)
        if self.ceiling is None or pieces < self.ceiling:
            return replace(self, piece_seconds=each)
        if self.ceiling >= most:
            return type(self)(piece_seconds=each)
        if self.full + 1 < self.patience:
            return replace(self, piece_seconds=each, full=self.full + 1, probing=False)
        return replace(self, piece_seconds=each, full=0, ceiling=min(most, 2 * self.ceiling), probing=True)

    def after_out_of_memory(self, pieces: int) -> Self:
        patience = min(2 * self.patience, _MOST_PATIENCE) if self.probing else self.patience
        return replace(self, ceiling=max(1, pieces // 2), full=0, patience=patience, probing=False)
