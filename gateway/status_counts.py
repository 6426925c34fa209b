"""Counting a gateway's responses by status, so that whichever of its processes is scraped reports the same total."""

import copy
import mmap
from typing import Self

_STATUSES = 600
_COUNT_BYTES = 8


class StatusCounts:
    """The counts are in memory that forked processes share. Each process adds to its own row, and so needs no lock."""

    def __init__(self, processes: int = 1) -> None:
        self._counts = memoryview(mmap.mmap(-1, processes * _STATUSES * _COUNT_BYTES)).cast("Q")
        self._row_start = 0

    def for_process(self, number: int) -> Self:
        other = copy.copy(self)
        other._row_start = number * _STATUSES
        return other

    def add(self, status: int) -> None:
        self._counts[self._row_start + status] += 1

    def totals(self) -> dict[int, int]:
        totals = {status: sum(self._counts[status::_STATUSES]) for status in range(_STATUSES)}
        return {status: total for status, total in totals.items() if total}
