"""celery beat's scheduler. RedBeat's lock lets several beats run, of which one ticks."""

from functools import cached_property
from typing import Any

from redbeat import RedBeatScheduler

from speechfleet.scheduler.app import SWEEP_TASK
from speechfleet.scheduler.dispatch import send_sweep
from speechfleet.store.connection import FOR_EVER, Redis, connect, redis_url
from speechfleet.store.warmth import Warmth


class FleetScheduler(RedBeatScheduler):  # type: ignore[misc]
    @cached_property
    def _store(self) -> Redis:
        return connect(redis_url(self.app.settings), FOR_EVER)

    def tick(self, *args: Any, **options: Any) -> float:
        Warmth(self._store).note_beat()
        seconds: float = super().tick(*args, **options)
        return seconds

    def apply_async(self, entry: Any, producer: Any = None, advance: bool = True, **options: Any) -> Any:
        if entry.task != SWEEP_TASK:
            return super().apply_async(entry, producer, advance, **options)
        if advance:
            self.reserve(entry)
        return send_sweep(self.app, self._store)
