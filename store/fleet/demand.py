"""Demand: each unit's waiting jobs and the workers who could take them, as the queue arbiter reads it."""

import math
from dataclasses import dataclass
from typing import Literal

from kombu.transport.redis import PRIORITY_STEPS, Channel
from pydantic import BaseModel

from speechfleet.contract.requests import Priority
from speechfleet.store import keys
from speechfleet.store.redis.client import Redis, run_script

#: kombu keeps a list beside each queue for each step of a message's numeric priority.
NUMERIC_LISTS = [f"{Channel.sep}{step}" for step in PRIORITY_STEPS if step]


@dataclass(frozen=True, slots=True)
class Demand:
    """One unit, over the whole fleet. Times are seconds, and each triple is high, normal, low."""

    waiting: tuple[int, int, int] = (0, 0, 0)
    #: How long each queue has had jobs in it without a break.
    waited: tuple[float, float, float] = (0, 0, 0)
    #: The time since any worker started a job from each queue.
    served_ago: tuple[float, float, float] = (math.inf, math.inf, math.inf)
    #: The time since its last load ended, or was expected to.
    loaded_ago: float = math.inf
    #: The workers that have it warm or are loading it, and those of them that are asking for work.
    warm_workers: int = 0
    idle_warm_workers: int = 0
    #: Of the idle workers that serve it, the fewest units that any holds. None if none is idle.
    emptiest_idle: int | None = None
    #: The duration of its last load, and the average device time of its recent jobs.
    load: float | None = None
    pace: float = 1


class _FleetDemand(BaseModel):
    workers: int
    units: dict[str, Demand]


@dataclass(frozen=True)
class DemandView:
    """The fleet's demand, and the asking worker's own state."""

    #: By folded name.
    units: dict[str, Demand]
    workers: int
    #: Its child's report, as JSON. Empty before the first.
    report: str
    paused: bool
    #: What waits for its child, which should then take no more riders.
    wanted_for: Literal["closing", "command", "message", "sweep", ""]


#: Until a worker's first poll.
NO_DEMAND = DemandView({}, 0, "", False, "")


class DemandReader:
    def __init__(self, redis: Redis, worker_id: str) -> None:
        self._redis = redis
        self._worker_id = worker_id

    def poll(self, *, idle_seconds: float = 0, about_to_load: str = "") -> DemandView:
        """Read the demand. Peers then see this worker as idle for `idle_seconds`, or as warm for `about_to_load`."""
        args = (self._worker_id, idle_seconds, about_to_load)
        text, report, paused, wanted_for, *unmerged = run_script(
            self._redis, "poll_demand", [], *args, *NUMERIC_LISTS
        )
        if unmerged:
            run_script(self._redis, "merge_priorities", unmerged, *NUMERIC_LISTS)
        demand = _FleetDemand.model_validate_json(text)
        return DemandView(demand.units, demand.workers, report, bool(paused), wanted_for)

    def take_sweep(self) -> bool:
        """Take the sweep's tick from its queue. False if another worker has."""
        return bool(self._redis.delete(keys.SWEEPS))

    def begin_load(self, unit: str, expected_seconds: float) -> None:
        run_script(self._redis, "note_load", [], unit, expected_seconds)

    def end_load(self, unit: str, priority: Priority, seconds: float) -> None:
        run_script(self._redis, "note_load", [], unit, 0, seconds, priority)
