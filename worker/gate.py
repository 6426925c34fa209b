"""The parent's say in what its child gets: which queues are read, and when the child is replaced."""

import time
from collections.abc import Callable

from speechfleet.contract.names import find_unit
from speechfleet.store.presence import Presence

#: A process that has lost its device never finds it again, so a new one looks.
_RECHECK_SECONDS = 10


class Gate:
    def __init__(self, presence: Presence, worker_id: str, replace_child: Callable[[], None]) -> None:
        self._presence = presence
        self._worker_id = worker_id
        self.replace_child = replace_child
        self._resident: list[str] = []
        self._paused_until = 0.0
        self._faulty_since: float | None = None

    def admits(self, unit: str) -> bool:
        if self._faulty_since is not None:
            return False
        return time.monotonic() >= self._paused_until or find_unit(unit, self._resident) is not None

    def refresh(self) -> None:
        for worker in self._presence.workers([self._worker_id]):
            now = time.monotonic()
            self._paused_until = now + worker.paused_for
            if report := worker.report:
                self._resident = [each.unit for each in report.resident]
                self._faulty_since = (self._faulty_since or now) if report.fault else None

    def recheck_device(self) -> None:
        since = self._faulty_since
        if since is not None and time.monotonic() > since + _RECHECK_SECONDS:
            self._faulty_since = time.monotonic()
            self.replace_child()
