"""The parent's side of the queue arbiter: which queues Celery fetches from, and in what order."""

import logging
import time
from collections.abc import Callable

from redis import RedisError

from speechfleet.contract.names import fold
from speechfleet.scheduler.policy.pacing import idle_poll_seconds
from speechfleet.scheduler.policy.queue_arbiter import Snapshot, rank_queues
from speechfleet.scheduler.routing import PRIORITIES, queues_of, read_queue_name
from speechfleet.store.fleet.demand import NO_DEMAND, Demand, DemandReader
from speechfleet.store.fleet.presence import Identity, Report

logger = logging.getLogger(__name__)

#: How often a device process that has lost its device is replaced. Only a new process can find the device again.
_RECHECK_SECONDS = 10
#: How late a worker may be for its next poll, and still count as idle.
_MAX_LATE_SECONDS = 0.3


class QueueSelector:
    def __init__(
        self,
        demand: DemandReader,
        worker: Identity,
        max_wait: float,
        replace_child: Callable[[], None],
        set_poll_seconds: Callable[[float], None],
    ) -> None:
        self._demand = demand
        self._units = {fold(unit): unit for unit in worker.units}
        self._max_wait = max_wait
        self.replace_child = replace_child
        self._set_poll_seconds = set_poll_seconds
        self._polled = NO_DEMAND
        #: Whether this worker may tell its peers that it is idle, so that they leave jobs to it.
        self._can_take_any_job = True
        self._faulty_since: float | None = None

    def queues(self) -> list[str]:
        """The queues to fetch from, best first. The broker asks only while the device process is idle."""
        seconds = idle_poll_seconds(self._polled.workers)
        self._set_poll_seconds(seconds)
        idle_seconds = seconds + _MAX_LATE_SECONDS if self._can_take_any_job else 0
        try:
            self._polled = self._demand.poll(idle_seconds=idle_seconds)
        except RedisError as error:
            # Go on with the last poll, since raising here would end the worker. Celery itself reconnects to Redis.
            logger.debug("Demand can't be read: %r", error)
        polled, now = self._polled, time.monotonic()
        report = Report.model_validate_json(polled.report) if polled.report else Report(pid=0, device="")
        if report.fault:
            self._faulty_since = self._faulty_since or now
            self._can_take_any_job = False
            return []
        self._faulty_since = None
        self._can_take_any_job = all(until <= now for until in report.arbiter_state.barred.values())
        snapshot = Snapshot(
            serves=self._units,
            warm=[fold(each.unit) for each in report.resident],
            demand=polled.units,
            arbiter_state=report.arbiter_state,
            now=now,
            max_wait=self._max_wait,
            may_load=not polled.paused,
        )
        queues: list[str] = []
        for pick in rank_queues(snapshot):
            queues += queues_of(self._units[pick.unit], PRIORITIES[pick.rank])
        return queues

    def waited(self, queue: str) -> float:
        """How long the queue had been non-empty at the last poll. Redis can't be asked later, since fetching the
        queue's last job erases that time.
        """
        unit, priority = read_queue_name(queue) or ("", "normal")
        return self._polled.units.get(fold(unit), Demand()).waited[PRIORITIES.index(priority)]

    def recheck_device(self) -> None:
        since = self._faulty_since
        if since is not None and time.monotonic() > since + _RECHECK_SECONDS:
            self._faulty_since = time.monotonic()
            self.replace_child()
