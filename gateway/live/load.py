"""Whether a unit has time for partial texts. They are dropped first, so that final texts stay on time."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

#: A live job that takes longer shows that the unit is full.
_PROMPT_SECONDS = 0.6


class UnitLoad:
    """This process's live jobs on one unit. Their limit grows while they end promptly, and halves when one doesn't."""

    def __init__(self) -> None:
        self._running, self._limit = 0, 2.0

    @property
    def has_room(self) -> bool:
        return self._running + 1 <= self._limit

    @contextmanager
    def job(self) -> Iterator[None]:
        began, self._running = time.monotonic(), self._running + 1
        try:
            yield
        finally:
            if time.monotonic() > began + _PROMPT_SECONDS:
                self._limit = max(1, self._limit / 2)
            elif self._limit < self._running + 1:
                self._limit += 1 / (4 * self._limit)
            self._running -= 1


@cache
def load_of(unit: str) -> UnitLoad:
    return UnitLoad()
