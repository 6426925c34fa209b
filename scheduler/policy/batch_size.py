"""Adaptive batch size: as much as fits in the device's memory and takes a few seconds.

A batch's size is the sum of its pieces' weights. A recogniser weighs pieces in audio seconds.
"""

from dataclasses import dataclass, replace
from typing import Self

_TARGET_BATCH_SECONDS = 6
#: A batch that takes less than this never worsens the measured pace. Small batches are mostly overhead: on a GPU, one
#: word takes nearly as long as a minute of audio.
_BRIEF_SECONDS = 1
#: The number of pieces in a batch until one batch has been timed.
_FIRST_BATCH_PIECES = 4
#: How many full batches run under an out-of-memory ceiling before a higher one is tried. Each failed try doubles it.
_FIRST_PROBE_BATCHES = 16
_MAX_PROBE_BATCHES = 1024


@dataclass(frozen=True, slots=True)
class BatchSize:
    """What one worker has learned of one unit's batches. In every method, `max_weight` is the kind's own limit."""

    #: The largest weight to try, after an out-of-memory error.
    ceiling: int | None = None
    #: The number of full batches since the ceiling last moved.
    full: int = 0
    #: The number of full batches after which the ceiling is raised.
    probe_after: int = _FIRST_PROBE_BATCHES
    #: Whether the ceiling was just raised, and no batch has reached it yet.
    probing: bool = False
    #: The measured device seconds for each unit of weight, such as a second of audio. None before the first batch.
    pace: float | None = None

    def size(self, max_weight: int, piece_weight: int = 1) -> int:
        time_bound = (
            _FIRST_BATCH_PIECES * piece_weight
            if self.pace is None
            else _TARGET_BATCH_SECONDS / max(self.pace, 1e-6)
        )
        return max(1, int(min(max_weight, self.ceiling or max_weight, time_bound)))

    def after_batch(self, weight: int, seconds: float, max_weight: int, *, is_full: bool) -> Self:
        pace = seconds / weight
        if self.pace and seconds < _BRIEF_SECONDS:
            pace = min(pace, self.pace)
        # A slowdown counts in full at once, but a speed-up is averaged with the old pace.
        pace = max(pace, (pace + (self.pace or pace)) / 2)
        if self.ceiling is None or not is_full or self.size(max_weight) < min(max_weight, self.ceiling):
            return replace(self, pace=pace)
        if self.ceiling >= max_weight:
            return type(self)(pace=pace)
        if self.full + 1 < self.probe_after:
            return replace(self, pace=pace, full=self.full + 1, probing=False)
        return replace(self, pace=pace, full=0, ceiling=min(max_weight, 2 * self.ceiling), probing=True)

    def after_out_of_memory(self, weight: int) -> Self:
        probe_after = min(2 * self.probe_after, _MAX_PROBE_BATCHES) if self.probing else self.probe_after
        return replace(self, ceiling=max(1, weight // 2), full=0, probe_after=probe_after, probing=False)
