"""The device process's side of the queue arbiter: which job it takes next, and when its jobs are preempted."""

import math
import time
from collections.abc import Collection
from dataclasses import replace

from speechfleet.contract.names import fold
from speechfleet.contract.settings import Settings
from speechfleet.scheduler.policy import pacing, queue_arbiter
from speechfleet.scheduler.policy.queue_arbiter import Pick, Snapshot
from speechfleet.scheduler.routing import PRIORITIES
from speechfleet.store.fleet.demand import NO_DEMAND, DemandReader
from speechfleet.store.fleet.presence import ArbiterState, Identity, LastLoad


class JobSelector:
    """Holds the state that the arbiter's pure functions need. Each run calls `begin_run`, and then asks for riders."""

    def __init__(self, settings: Settings, worker: Identity, demand: DemandReader) -> None:
        self._max_wait = settings.arbiter.max_wait_seconds
        self._serves = [fold(unit) for unit in worker.units]
        self._demand = demand
        self.arbiter_state = ArbiterState()
        #: Why the last job was taken or put back, for `status` to show.
        self.reason: str | None = None
        self._unit = ""
        self._rank = queue_arbiter.NORMAL
        self._warm: Collection[str] = ()
        self._began = self._polled_at = -math.inf
        self._polled = NO_DEMAND
        self._ranked: list[Pick] = []
        #: The poll's time and the arbiter's state that `_ranked` was computed from.
        self._ranked_from: tuple[float, ArbiterState] | None = None

    def begin_run(
        self, unit: str, rank: int, warm: Collection[str], waited: float, *, may_leave_to_peer: bool
    ) -> bool:
        """Note the start of a run. Returns False if the job should be put back instead, because the unit needs a load
        here and another worker, which has loaded it since the fetch, would be quicker.
        """
        self._unit, self._rank = fold(unit), rank
        self._warm = [fold(each) for each in warm]
        is_cold = self._unit not in self._warm
        self._polled = self._demand.poll(about_to_load=self._unit if is_cold else "")
        self._began = self._polled_at = time.monotonic()
        snapshot = queue_arbiter.before_fetch(self._snapshot(), self._unit, rank, waited)
        if is_cold and may_leave_to_peer and queue_arbiter.should_put_back(snapshot, self._unit, rank):
            self.reason = f"{unit}: left to a warm peer"
            return False
        if is_cold:
            self._demand.begin_load(self._unit, queue_arbiter.load_allowance(snapshot, self._unit))
        self._ranked = queue_arbiter.rank_queues(snapshot)
        self._ranked_from = None
        self.count_taken(rank)
        return True

    def note_loaded(self, warm: Collection[str]) -> float:
        """Note that the run has its unit. Returns the seconds that the load took, or zero if none was needed."""
        now = time.monotonic()
        was_cold = self._unit not in self._warm
        self._warm = [fold(each) for each in warm]
        if not was_cold:
            return 0
        self._demand.end_load(self._unit, PRIORITIES[self._rank], now - self._began)
        self.arbiter_state = replace(
            self.arbiter_state, turn=LastLoad(self._unit, self._rank, self._began, now)
        )
        return now - self._began

    def riders_from(self, active: Collection[int], *, is_prefetch: bool) -> list[Pick]:
        """The queues that the run may take riders from, best first.

        `active` has the ranks of the run's parts. `is_prefetch` says that a rider would wait behind a running batch.
        """
        snapshot = self._snapshot()
        if self._polled.wanted_for not in ("", "sweep"):
            return []  # A command, a shutdown or a job's `eta` must come through Celery, so the run has to end.
        if is_prefetch and snapshot.of(self._unit).emptiest_idle is not None:
            return []  # Leave the job to an idle worker. Here it would wait behind the running batch.
        inputs = (self._polled_at, self.arbiter_state)
        if self._ranked_from != inputs:
            self._ranked = queue_arbiter.rank_queues(snapshot)
            self._ranked_from = inputs
        return queue_arbiter.riders_from(self._ranked, snapshot, active)

    def has_mixed_priorities(self) -> bool:
        """Whether jobs of several priorities were waiting at the last ranking."""
        return len({pick.rank for pick in self._ranked if pick.waiting}) > 1

    def claim_sweep(self) -> bool:
        """Take a waiting sweep tick, if there is one. Leaving the tick to Celery would end the run."""
        self._poll_if_stale()
        if self._polled.wanted_for != "sweep":
            return False
        self._polled = replace(self._polled, wanted_for="")
        return self._demand.take_sweep()

    def has_idle_peer(self) -> bool:
        return self._snapshot().of(self._unit).emptiest_idle is not None

    def is_closing(self) -> bool:
        self._poll_if_stale()
        return self._polled.wanted_for == "closing"

    def count_taken(self, rank: int) -> bool:
        """Count a job against its priority's share. Returns whether the job went ahead of a waiting `high` job."""
        self.arbiter_state = queue_arbiter.after_taking(self.arbiter_state, rank, self._ranked)
        reasons = (pick.reason for pick in self._ranked if pick.rank == rank and pick.unit == self._unit)
        self.reason = f"{self._unit}: {next(reasons, 'first to fetch it')}"
        return rank != queue_arbiter.HIGH and any(
            pick.waiting for pick in self._ranked if pick.rank == queue_arbiter.HIGH
        )

    def is_preempted(self, active: Collection[int]) -> bool:
        """Whether a waiting job should preempt the run, whose parts have the ranks in `active`."""
        snapshot = self._snapshot()
        pick = queue_arbiter.preempting_job(queue_arbiter.rank_queues(snapshot), snapshot, active)
        if pick:
            self.reason = f"{self._unit}: made way for {pick.unit}, {pick.reason}"
        return pick is not None

    def skip_unit(self, unit: str, seconds: float) -> None:
        """Fetch none of a unit's jobs for a while, since each would only be put back."""
        self.arbiter_state = replace(
            self.arbiter_state, barred=self.arbiter_state.barred | {fold(unit): time.monotonic() + seconds}
        )

    def _poll_if_stale(self) -> None:
        if time.monotonic() > self._polled_at + pacing.busy_poll_seconds(self._polled.workers):
            self._polled = self._demand.poll()
            self._polled_at = time.monotonic()

    def _snapshot(self) -> Snapshot:
        self._poll_if_stale()
        return Snapshot(
            serves=self._serves,
            warm=self._warm,
            demand=self._polled.units,
            arbiter_state=self.arbiter_state,
            now=time.monotonic(),
            max_wait=self._max_wait,
            running=self._unit,
            running_for=time.monotonic() - self._began,
            may_load=not self._polled.paused,
        )
