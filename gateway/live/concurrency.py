"""Load shedding for live jobs. When a unit falls behind, partial transcripts are skipped to keep final ones on time."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

#: A live job that takes longer than this shows that its unit is overloaded.
_MAX_LATENCY_SECONDS = 0.6


class ConcurrencyLimit:
    """An AIMD limit on this process's live jobs for one unit. Fast jobs raise it slowly, and a slow job halves it."""

    def __init__(self) -> None:
        self._running = 0
        self._limit = 2.0

    @property
    def has_room(self) -> bool:
        return self._running + 1 <= self._limit

    @contextmanager
    def track_job(self) -> Iterator[None]:
        started = time.monotonic()
        self._running += 1
        try:
            yield
        finally:
            if time.monotonic() > started + _MAX_LATENCY_SECONDS:
                self._limit = max(1, self._limit / 2)
            elif not self.has_room:
                self._limit += 1 / (4 * self._limit)
            self._running -= 1


@cache
def concurrency_limit(unit: str) -> ConcurrencyLimit:
    """The limit that all of this process's live sessions on the unit share."""
    return ConcurrencyLimit()
