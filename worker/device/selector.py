"""The device process's side of the queue arbiter: which job it takes next, and when its jobs are preempted."""

import math
import time
from collections.abc import Collection
from dataclasses import replace

from speechfleet.contract.names import fold
from speechfleet.contract.settings import Settings
from speechfleet.scheduler.policy import queue_arbiter
from speechfleet.scheduler.policy.queue_arbiter import Pick, Snapshot
from speechfleet.scheduler.routing import PRIORITIES
from speechfleet.store.fleet.demand import NO_DEMAND, DemandReader
from speechfleet.store.fleet.presence import ArbiterState, Identity, Turn

#: One poll of demand serves the jobs of this many seconds.
_FRESH_SECONDS = 0.03


class JobSelector:
    """For each run, call `begin` with the job that Celery delivered, and then ask for riders."""

    def __init__(self, settings: Settings, worker: Identity, demand: DemandReader) -> None:
        self._max_wait = settings.arbiter.max_wait_seconds
        self._serves = [fold(unit) for unit in worker.units]
        self._demand = demand
        self.arbiter_state = ArbiterState()
        self.reason: str | None = None
        self._unit = ""
        self._rank = queue_arbiter.NORMAL
        self._warm: Collection[str] = ()
        self._began = self._polled_at = -math.inf
        self._polled = NO_DEMAND
        self._ranked: list[Pick] = []
        self._ranked_from: tuple[float, ArbiterState] | None = None

    def begin(self, unit: str, rank: int, warm: Collection[str], waited: float, *, may_leave: bool) -> bool:
        """False if the job needs a load, and a peer will get to it sooner. The parent chose by an older poll."""
        self._unit, self._warm = fold(unit), [fold(each) for each in warm]
        self._rank = rank
        cold = self._unit not in self._warm
        self._polled = self._demand.poll(about_to_load=self._unit if cold else "")
        self._began = self._polled_at = time.monotonic()
        view = queue_arbiter.before_fetch(self._view(), self._unit, rank, waited)
        if cold and may_leave and queue_arbiter.should_put_back(view, self._unit, rank):
            self.reason = f"{unit}: left to a warm peer"
            return False
        if cold:
            self._demand.begin_load(self._unit, queue_arbiter.load_allowance(view, self._unit))
        self._ranked, self._ranked_from = queue_arbiter.rank_queues(view), None
        self.took(rank)
        return True

    def ready(self, warm: Collection[str]) -> float:
        """Note that the unit is borrowed, and give the seconds that its load took, or zero."""
        now, was_cold = time.monotonic(), self._unit not in self._warm
        self._warm = [fold(each) for each in warm]
        if not was_cold:
            return 0
        self._demand.end_load(self._unit, PRIORITIES[self._rank], now - self._began)
        self.arbiter_state = replace(self.arbiter_state, turn=Turn(self._unit, self._rank, self._began, now))
        return now - self._began

    def riders_from(self, active: Collection[int], *, ahead: bool) -> list[Pick]:
        view = self._view()
        return [] if self._is_wanted_back else self._picks(view, active, ahead=ahead)

    def has_rivals(self) -> bool:
        """Whether jobs of several priorities wait, by the last ranking."""
        return len({pick.rank for pick in self._ranked if pick.waiting}) > 1

    def takes_sweep(self) -> bool:
        """Take a waiting sweep tick, if there is one. Leaving it to Celery would end the run."""
        self._view()
        if self._polled.wanted_for != "sweep":
            return False
        self._polled = replace(self._polled, wanted_for="")
        return self._demand.take_sweep()

    def has_idle_peer(self) -> bool:
        return self._view().of(self._unit).emptiest_idle is not None

    def is_closing(self) -> bool:
        self._view()
        return self._polled.wanted_for == "closing"

    def took(self, rank: int) -> bool:
        """Count a job against its priority's share. Returns whether it went ahead of a waiting `high` job."""
        self.arbiter_state = queue_arbiter.after_taking(self.arbiter_state, rank, self._ranked)
        reasons = (pick.reason for pick in self._ranked if pick.rank == rank and pick.unit == self._unit)
        self.reason = f"{self._unit}: {next(reasons, 'first to fetch it')}"
        return rank != queue_arbiter.HIGH and any(
            pick.waiting for pick in self._ranked if pick.rank == queue_arbiter.HIGH
        )

    def is_preempted(self, active: Collection[int]) -> bool:
        view = self._view()
        if pick := queue_arbiter.preempting_job(queue_arbiter.rank_queues(view), view, active):
            self.reason = f"{self._unit}: made way for {pick.unit}, {pick.reason}"
        return pick is not None

    def bar(self, unit: str, seconds: float) -> None:
        """Leave a unit's queues alone for a while, since each of its jobs would only be put back."""
        self.arbiter_state = replace(
            self.arbiter_state, barred=self.arbiter_state.barred | {fold(unit): time.monotonic() + seconds}
        )

    @property
    def _is_wanted_back(self) -> bool:
        return self._polled.wanted_for not in ("", "sweep")

    def _picks(self, view: Snapshot, active: Collection[int], *, ahead: bool) -> list[Pick]:
        if ahead and view.of(self._unit).emptiest_idle is not None:
            return []  # The job would wait here while a peer has nothing to do.
        if self._ranked_from != (state := (self._polled_at, self.arbiter_state)):
            self._ranked, self._ranked_from = queue_arbiter.rank_queues(view), state
        return queue_arbiter.riders_from(self._ranked, view, active)

    def _view(self) -> Snapshot:
        if time.monotonic() > self._polled_at + _FRESH_SECONDS:
            self._polled, self._polled_at = self._demand.poll(), time.monotonic()
        polled, now = self._polled, time.monotonic()
        return Snapshot(
            self._serves,
            self._warm,
            polled.units,
            self.arbiter_state,
            now,
            self._max_wait,
            self._unit,
            not polled.paused,
        )
