"""celery beat's scheduler. RedBeat's lock lets several beats run, of which one ticks."""

import logging
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from redbeat import RedBeatScheduler
from redbeat.schedulers import acquire_distributed_beat_lock
from redis import RedisError

from speechfleet.scheduler.app import SWEEP_TASK, FleetApp
from speechfleet.scheduler.dispatch import send_sweep
from speechfleet.scheduler.startup import exit_if_refused
from speechfleet.store.fleet.presence import Presence

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 1


class FleetScheduler(RedBeatScheduler):  # type: ignore[misc]
    _has_schedule = False

    def __init__(self, app: FleetApp, **options: Any) -> None:
        exit_if_refused(app.settings)
        self._redis = app.redbeat_redis
        # With `lazy`, the first tick writes the schedule to Redis, so beat can start while Redis is down.
        super().__init__(app, **options | {"lazy": True})

    def tick(self, *args: Any, **options: Any) -> float:
        """Run one tick. If the lock or Redis is lost, wait and try again, where RedBeat would end the process."""
        try:
            if self.lock is None or not self.lock.owned():
                self._has_schedule = False  # A Redis that restarted may have lost the schedule.
                acquire_distributed_beat_lock(SimpleNamespace(scheduler=self))
            if not self._has_schedule:
                self.setup_schedule()
                self._has_schedule = True
            Presence(self._redis).note_beat()
            seconds: float = super().tick(*args, **options)
        except RedisError as error:
            logger.warning("Beat lost its lock or its Redis, and waits for them: %s", error)
            return _RETRY_SECONDS
        return seconds

    def close(self) -> None:
        with suppress(RedisError):
            super().close()

    def apply_async(self, entry: Any, producer: Any = None, advance: bool = True, **options: Any) -> Any:
        if entry.task != SWEEP_TASK:
            return super().apply_async(entry, producer, advance, **options)
        if advance:
            self.reserve(entry)
        return send_sweep(self.app, self._redis)
