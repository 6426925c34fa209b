"""The parent's side of the queue arbiter: which queues it fetches from. It also replaces a child with no device."""

import logging
import time
from collections.abc import Callable

from redis import RedisError

from speechfleet.contract.names import fold
from speechfleet.scheduler.policy.queue_arbiter import Snapshot, poll_seconds, rank_queues
from speechfleet.scheduler.routing import PRIORITIES, queues_of, read_queue_name
from speechfleet.store.fleet.demand import NO_DEMAND, Demand, DemandReader
from speechfleet.store.fleet.presence import Identity, Report

logger = logging.getLogger(__name__)

#: How often a child that has lost its device is replaced. Only a new process can find the device again.
_RECHECK_SECONDS = 10
#: How late a worker may be for its next poll, and still count as idle.
_LATE_SECONDS = 0.3


class QueueSelector:
    def __init__(
        self,
        demand: DemandReader,
        worker: Identity,
        max_wait: float,
        replace_child: Callable[[], None],
        set_poll: Callable[[float], None],
    ) -> None:
        self._demand = demand
        self._units = {fold(unit): unit for unit in worker.units}
        self._max_wait = max_wait
        self.replace_child = replace_child
        self._set_poll = set_poll
        self._polled = NO_DEMAND
        self._able = True
        self._faulty_since: float | None = None

    def queues(self) -> list[str]:
        """The units' queues to fetch from, best first. It is asked only while the child has nothing to do."""
        poll = poll_seconds(self._polled.workers)
        self._set_poll(poll)
        try:
            self._polled = self._demand.poll(idle_seconds=poll + _LATE_SECONDS if self._able else 0)
        except RedisError as error:
            # Raised, it would end the worker. Celery's own connection will notice an outage.
            logger.debug("Demand can't be read: %r", error)
        polled, now = self._polled, time.monotonic()
        report = Report.model_validate_json(polled.report) if polled.report else Report(pid=0, device="")
        self._faulty_since = (self._faulty_since or now) if report.fault else None
        self._able = not report.fault and all(until <= now for until in report.arbiter_state.barred.values())
        if report.fault:
            return []
        warm = [fold(each.unit) for each in report.resident]
        view = Snapshot(
            self._units,
            warm,
            polled.units,
            report.arbiter_state,
            now,
            self._max_wait,
            None,
            not polled.paused,
        )
        return [
            queue
            for pick in rank_queues(view)
            for queue in queues_of(self._units[pick.unit], PRIORITIES[pick.rank])
        ]

    def waited(self, queue: str) -> float:
        """How long a queue had had jobs at the last poll. Redis forgets that when its last job is fetched."""
        unit, priority = read_queue_name(queue) or ("", "normal")
        return self._polled.units.get(fold(unit), Demand()).waited[PRIORITIES.index(priority)]

    def recheck_device(self) -> None:
        since = self._faulty_since
        if since is not None and time.monotonic() > since + _RECHECK_SECONDS:
            self._faulty_since = time.monotonic()
            self.replace_child()
