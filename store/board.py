"""The board: each unit's waiting jobs and the workers who could take them, as the queue arbiter reads it."""

import math
from dataclasses import dataclass
from typing import Literal

from kombu.transport.redis import PRIORITY_STEPS, Channel
from pydantic import BaseModel

from speechfleet.contract.requests import Priority
from speechfleet.store import keys
from speechfleet.store.connection import Redis, run_script

#: kombu keeps a list beside each queue for each step of a message's numeric priority.
NUMERIC_LISTS = [f"{Channel.sep}{step}" for step in PRIORITY_STEPS if step]


@dataclass(frozen=True, slots=True)
class Demand:
    """One unit, over the whole fleet. Times are seconds, and each triple is high, normal, low."""

    waiting: tuple[int, int, int] = (0, 0, 0)
    #: How long each queue has had jobs in it without a break.
    waited: tuple[float, float, float] = (0, 0, 0)
    #: Since any worker started a job from each.
    served_ago: tuple[float, float, float] = (math.inf, math.inf, math.inf)
    #: Since its last load ended, or should have.
    loaded_ago: float = math.inf
    #: The workers that have it warm or are loading it, and those of them that are asking for work.
    holders: int = 0
    idle_holders: int = 0
    #: Of the idle workers that serve it, the fewest units that any holds. None if none is idle.
    emptiest_idle: int | None = None
    #: Its last load, and the device time of its recent jobs, which is a guess until one has ended.
    load: float | None = None
    pace: float = 1


class _Drawing(BaseModel):
    workers: int
    units: dict[str, Demand]


@dataclass(frozen=True)
class Look:
    """The board, and the asking worker's own state."""

    #: By folded name.
    units: dict[str, Demand]
    workers: int
    #: Its child's report, as JSON. Empty before the first.
    report: str
    paused: bool
    #: Why its child is wanted back, if it is.
    wanted_for: Literal["closing", "order", "message", "sweep", ""]


#: Until a worker's first look.
NO_LOOK = Look({}, 0, "", False, "")


class Board:
    def __init__(self, redis: Redis, worker_id: str) -> None:
        self._redis = redis
        self._worker_id = worker_id

    def look(self, *, idle_seconds: float = 0, about_to_load: str = "") -> Look:
        """Others then see this worker as idle for `idle_seconds`, or as a holder of `about_to_load`."""
        args = (self._worker_id, idle_seconds, about_to_load)
        text, report, paused, wanted_for = run_script(self._redis, "read_board", [], *args, *NUMERIC_LISTS)
        drawing = _Drawing.model_validate_json(text)
        return Look(drawing.units, drawing.workers, report, bool(paused), wanted_for)

    def take_sweep(self) -> bool:
        """Take the sweep's tick from its queue. False if another worker has."""
        return bool(self._redis.delete(keys.SWEEPS))

    def begin_load(self, unit: str, expected_seconds: float) -> None:
        run_script(self._redis, "note_load", [], unit, expected_seconds)

    def end_load(self, unit: str, priority: Priority, seconds: float) -> None:
        run_script(self._redis, "note_load", [], unit, 0, seconds, priority)
