"""Adaptive batch size: what fits in the device's memory and takes a few seconds. A recogniser counts audio seconds."""

from dataclasses import dataclass, replace
from typing import Self

BATCH_SECONDS = 6
#: A shorter batch shows no slowdown. On a GPU, a lone word takes nearly as long as a minute of speech.
_BRIEF_SECONDS = 1
#: The pieces in a batch until one has been timed.
_FIRST_PIECES = 4
_FIRST_PROBE_AFTER, _MAX_PROBE_AFTER = 16, 1024


@dataclass(frozen=True, slots=True)
class BatchSize:
    """What one worker has learned of one unit. `most` is the kind's own limit."""

    #: The largest weight to try, once a batch has run out of memory.
    ceiling: int | None = None
    #: The full batches since the ceiling moved, and how many it takes to try a higher one.
    full: int = 0
    probe_after: int = _FIRST_PROBE_AFTER
    #: The ceiling was raised, and no batch has reached it yet.
    probing: bool = False
    #: The device's seconds for each unit of weight.
    pace: float | None = None

    def size(self, most: int, piece_weight: int = 1) -> int:
        timely = _FIRST_PIECES * piece_weight if self.pace is None else BATCH_SECONDS / max(self.pace, 1e-6)
        return max(1, int(min(most, self.ceiling or most, timely)))

    def after_batch(self, weight: int, seconds: float, most: int, *, is_full: bool) -> Self:
        pace = seconds / weight
        if self.pace and seconds < _BRIEF_SECONDS:
            pace = min(pace, self.pace)
        # A slowdown counts at once, and a speed-up by halves.
        pace = max(pace, (pace + (self.pace or pace)) / 2)
        if self.ceiling is None or not is_full or self.size(most) < min(most, self.ceiling):
            return replace(self, pace=pace)
        if self.ceiling >= most:
            return type(self)(pace=pace)
        if self.full + 1 < self.probe_after:
            return replace(self, pace=pace, full=self.full + 1, probing=False)
        return replace(self, pace=pace, full=0, ceiling=min(most, 2 * self.ceiling), probing=True)

    def after_out_of_memory(self, weight: int) -> Self:
        probe_after = min(2 * self.probe_after, _MAX_PROBE_AFTER) if self.probing else self.probe_after
        return replace(self, ceiling=max(1, weight // 2), full=0, probe_after=probe_after, probing=False)
