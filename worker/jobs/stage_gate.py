"""Bounding how many of a runner's parts use the CPU at once. The stage arbiter chooses which gets a free slot."""

import threading
import time
from collections import Counter, deque

from speechfleet.contract.settings import ArbiterSettings
from speechfleet.scheduler.policy.stage_arbiter import STAGES, Stage, next_stage


class StageGate:
    """Allows `threads` parts in any one stage, and `threads + 1` over all stages, so that no stage starves the rest."""

    def __init__(self, threads: int, settings: ArbiterSettings) -> None:
        self._threads, self._settings = threads, settings
        self._lock = threading.Lock()
        self._inside = Counter[Stage]()
        self._waiting = {stage: deque[threading.Lock]() for stage in STAGES}
        #: For each stage with waiting parts, the time since which parts have waited there and none has been let in.
        self._since: dict[Stage, float] = {}
        #: The stage arbiter's reason for the last part that it let in.
        self.reason: str | None = None
        #: Set while fewer than `threads` parts hold a slot.
        self.has_room = threading.Event()
        self.has_room.set()

    def enter(self, stage: Stage) -> None:
        """Block until the caller has a slot in `stage`."""
        admitted = threading.Lock()
        admitted.acquire()
        with self._lock:
            self._waiting[stage].append(admitted)
            self._since.setdefault(stage, time.monotonic())
            self._let_in()
            self._note_room()
        admitted.acquire()  # Blocks until `_let_in` releases the lock.

    def leave(self, stage: Stage) -> None:
        with self._lock:
            self._inside[stage] -= 1
            self._let_in()
            self._note_room()

    def _note_room(self) -> None:
        if self._inside.total() >= self._threads:
            self.has_room.clear()
        else:
            self.has_room.set()

    def _let_in(self) -> None:
        while self._since and self._inside.total() <= self._threads:
            now = time.monotonic()
            ages = {
                stage: now - since
                for stage, since in self._since.items()
                if self._inside[stage] < self._threads
            }
            if not (choice := next_stage(ages, self._settings)):
                return
            stage, self.reason = choice
            self._inside[stage] += 1
            self._waiting[stage].popleft().release()
            self._since[stage] = now
            if not self._waiting[stage]:
                del self._since[stage]
