"""Demand: each unit's waiting jobs and the workers who could take them, as the queue arbiter reads it."""

import math
from dataclasses import dataclass
from typing import Literal

from kombu.transport.redis import PRIORITY_STEPS, Channel
from pydantic import BaseModel

from speechfleet.contract.requests import Priority
from speechfleet.store import keys
from speechfleet.store.redis.client import Redis, run_script

#: The suffixes of the lists that kombu keeps beside each queue, for messages that have a numeric Celery priority.
PRIORITY_LIST_SUFFIXES = [f"{Channel.sep}{level}" for level in PRIORITY_STEPS if level]


@dataclass(frozen=True, slots=True)
class Demand:
    """One unit's demand over the whole fleet. Times are in seconds, and each triple is high, normal, low."""

    waiting: tuple[int, int, int] = (0, 0, 0)
    #: How long each queue has had jobs in it without a break.
    waited: tuple[float, float, float] = (0, 0, 0)
    #: The time since any worker started a job from each queue.
    served_ago: tuple[float, float, float] = (math.inf, math.inf, math.inf)
    #: The time since the unit's last load ended, or was expected to.
    loaded_ago: float = math.inf
    #: The number of workers that have the unit warm or are loading it.
    warm_workers: int = 0
    #: How many of those workers are asking for work.
    idle_warm_workers: int = 0
    #: The fewest units that are loaded on any idle worker that serves this unit. None if no such worker is idle.
    emptiest_idle: int | None = None
    #: How long the unit's last load took.
    load: float | None = None
    #: The average device time of the unit's recent parts.
    pace: float = 1


class _FleetDemand(BaseModel):
    workers: int
    units: dict[str, Demand]


@dataclass(frozen=True)
class DemandView:
    """The fleet's demand, and the asking worker's own state."""

    #: Each unit's demand, by its folded name.
    units: dict[str, Demand]
    workers: int
    #: The report of the worker's child, as JSON. Empty until the child has published one.
    report: str
    paused: bool
    #: Why the worker's child should stop taking riders, if it should.
    wanted_for: Literal["closing", "command", "message", "sweep", ""]


#: The view that a worker has before its first poll.
NO_DEMAND = DemandView({}, 0, "", False, "")


class DemandReader:
    def __init__(self, redis: Redis, worker_id: str) -> None:
        self._redis = redis
        self._worker_id = worker_id

    def poll(self, *, idle_seconds: float = 0, about_to_load: str = "") -> DemandView:
        """Read the demand. Peers then see this worker as idle for `idle_seconds`, or as warm for `about_to_load`."""
        args = (self._worker_id, idle_seconds, about_to_load)
        text, report, paused, wanted_for, *unmerged = run_script(
            self._redis, "poll_demand", [], *args, *PRIORITY_LIST_SUFFIXES
        )
        if unmerged:
            run_script(self._redis, "merge_priorities", unmerged, *PRIORITY_LIST_SUFFIXES)
        demand = _FleetDemand.model_validate_json(text)
        return DemandView(demand.units, demand.workers, report, bool(paused), wanted_for)

    def take_sweep(self) -> bool:
        """Take the sweep's tick from its queue. Returns False if another worker took it first."""
        return bool(self._redis.delete(keys.SWEEPS))

    def begin_load(self, unit: str, expected_seconds: float) -> None:
        run_script(self._redis, "note_load", [], unit, expected_seconds)

    def end_load(self, unit: str, priority: Priority, seconds: float) -> None:
        run_script(self._redis, "note_load", [], unit, 0, seconds, priority)
