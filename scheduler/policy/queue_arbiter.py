"""The queue arbiter: which queues a worker reads next, and why. Pure functions of a snapshot."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from speechfleet.store.fleet.demand import Demand
from speechfleet.store.fleet.presence import ArbiterState

#: A priority's rank is its index in every (high, normal, low) triple.
HIGH, NORMAL, LOW = RANKS = range(3)
#: Weighted round robin: the jobs that each priority gets in a round, while all have work.
_SHARES = (7, 2, 1)
#: In `ArbiterState.spent`, marks a priority that got no job in a whole round, and so goes first in the next.
_OWED = -1
#: For each priority, the multiple of `max_wait_seconds` after which a cold unit's queue is overdue.
_WAIT_FACTORS = (1, 1, 10)
#: An overdue queue that waits this many more times `max_wait_seconds` outranks all priorities, so it can't starve.
_STARVING_FACTOR = 10
#: A worker stays with a newly loaded unit for up to this many times its load time, so that loading takes at most a
#: fifth of the worker's time.
_GRACE_LOADS = 4
#: The cap on a measured load time, since a first load may include a download.
_MAX_LOAD_SECONDS = 30.0
#: The load time of a unit that has never been loaded.
_GUESSED_LOAD_SECONDS = 1.0
#: A job is left for at least this long to another worker that has its unit warm, since even a quick load here costs
#: memory or an eviction.
_MIN_PEER_SECONDS = 0.5
#: Idle workers poll their queues at least this often, so a job that has waited longer is no longer left to them.
_IDLE_PEER_SECONDS = 1.5
#: Warm units share a worker in time slices of this length, so that each still fills its batches.
_SLICE_SECONDS = 0.5

Reason = Literal["warm", "high priority", "overdue", "backlog", "nothing warm to do"]
#: The reason for a cold unit's queue that is read only if no other queue has jobs.
_SPARE: Reason = "nothing warm to do"
_NO_DEMAND = Demand()
_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Snapshot:
    """All that the arbiter knows, from one worker's point of view. Units have their folded names."""

    serves: Collection[str]
    warm: Collection[str]
    demand: Mapping[str, Demand]
    arbiter_state: ArbiterState
    #: The time on the worker's monotonic clock, like the times in `arbiter_state`.
    now: float
    #: The setting `max_wait_seconds`. Zero lets a cold unit wait for as long as the warm ones have work.
    max_wait: float
    #: The unit that the worker's child is running.
    running: str | None = None
    #: The seconds since that unit's run began.
    running_for: float = math.inf
    may_load: bool = True

    def of(self, unit: str) -> Demand:
        return self.demand.get(unit, _NO_DEMAND)


@dataclass(frozen=True, slots=True)
class Pick:
    """A queue to read, named by its unit and priority rank, with its number of waiting jobs."""

    unit: str
    rank: int
    reason: Reason
    waiting: int


def rank_queues(view: Snapshot) -> list[Pick]:
    """The queues to read, best first. An empty one is listed too, since a job may come at any moment."""
    warm = [unit for unit in view.serves if unit in view.warm]
    cold = [
        unit
        for unit in view.serves
        if view.may_load and unit not in view.warm and view.arbiter_state.barred.get(unit, 0) <= view.now
    ]
    busy = view.running is not None or any(any(view.of(unit).waiting) for unit in warm)
    ranked: list[Pick] = []
    spare: list[Pick] = []
    for rank in _ranks_in_order(view.arbiter_state.spent):
        swaps = []
        for unit in _longest_unserved_first(view, cold, rank):
            demand = view.of(unit)
            if not _leaves_to_peer(view, demand, rank, busy=busy):
                swaps.append(Pick(unit, rank, _why_load(view, demand, rank), demand.waiting[rank]))
        ranked += (pick for pick in swaps if pick.reason in ("overdue", "backlog"))
        ranked += (
            Pick(unit, rank, "warm", view.of(unit).waiting[rank])
            for unit in _longest_unserved_first(view, warm, rank)
        )
        ranked += (pick for pick in swaps if pick.reason == "high priority")
        spare += (pick for pick in swaps if pick.reason == _SPARE)
    ranked.sort(key=lambda pick: -_starving_for(view, pick))
    return ranked + sorted(spare, key=lambda pick: pick.rank)


def before_fetch(view: Snapshot, unit: str, rank: int, waited: float) -> Snapshot:
    """The snapshot with a fetched job counted in its queue again. `waited` is how long that queue had waited."""
    demand = view.of(unit)
    counts, waits = list(demand.waiting), list(demand.waited)
    counts[rank] += 1
    waits[rank] = max(waits[rank], waited)
    demand = replace(demand, waiting=_triple(counts), waited=_triple(waits))
    return replace(view, demand={**view.demand, unit: demand}, running=None)


def should_put_back(view: Snapshot, unit: str, rank: int) -> bool:
    """Whether to put back a job that needs a load, because a peer has warmed its unit since the fetch.

    An idle peer without the unit doesn't count, or two empty workers could pass the job back and forth.
    """
    return _leaves_to_peer(view, replace(view.of(unit), emptiest_idle=None), rank, busy=False)


def load_allowance(view: Snapshot, unit: str) -> float:
    """How long peers should wait for a load that is beginning. A first load gets the longest allowance."""
    return min(view.of(unit).load or _MAX_LOAD_SECONDS, view.max_wait or _MAX_LOAD_SECONDS)


def riders_from(ranked: Sequence[Pick], view: Snapshot, active: Collection[int]) -> list[Pick]:
    """The queues to take riders from: the running unit's that rank above every other unit's waiting jobs.

    `active` has the priority ranks of the jobs that are running.
    """
    own = []
    for pick in ranked:
        if pick.unit == view.running:
            own.append(pick)
        elif pick.waiting and pick.reason != _SPARE:
            break
    if HIGH in active and own and own[0].rank == HIGH:
        return own[:1]  # Less urgent jobs would only lengthen the urgent job's batch.
    return own


def preempting_job(ranked: Sequence[Pick], view: Snapshot, active: Collection[int]) -> Pick | None:
    """The waiting job, if any, for which the active jobs should be put back."""
    first = next((pick for pick in ranked if pick.waiting), None)
    if first is None or HIGH in active or first.reason == _SPARE:
        return None
    if first.rank == HIGH:
        return None if view.of(first.unit).idle_warm_workers >= first.waiting else first
    is_due = first.unit != view.running and _is_overdue(view, view.of(first.unit), first.rank)
    return first if is_due else None


def after_taking(arbiter_state: ArbiterState, rank: int, ranked: Sequence[Pick]) -> ArbiterState:
    """Count a job against its priority's share of the round. With no other priority waiting, the round restarts."""
    rivals = {pick.rank for pick in ranked if pick.waiting} - {rank}
    spent = [max(count, _OWED if each in rivals else 0) for each, count in enumerate(arbiter_state.spent)]
    if not rivals:
        spent = [0, 0, 0]
    elif spent[rank] < _SHARES[rank]:
        spent[rank] += 1
    else:
        # This priority had used up its share, so its job begins a new round.
        spent = [_OWED if each in rivals and spent[each] <= 0 else 0 for each in RANKS]
        spent[rank] = 1
    if _triple(spent) == arbiter_state.spent:
        return arbiter_state
    return replace(arbiter_state, spent=_triple(spent))


def _triple(values: Sequence[_T]) -> tuple[_T, _T, _T]:
    high, normal, low = values
    return high, normal, low


def _leaves_to_peer(view: Snapshot, demand: Demand, rank: int, *, busy: bool) -> bool:
    """Whether to leave a cold unit's jobs to another worker that has the unit warm, or is idle and better placed.

    If the jobs stay unserved for too long, that worker counts as stuck, and they are no longer left to it.
    """
    unserved = min(demand.waited[rank], demand.loaded_ago, *demand.served_ago)
    if demand.warm_workers:
        load = demand.load or _GUESSED_LOAD_SECONDS
        patience = max(_MIN_PEER_SECONDS, min(load, view.max_wait or _MAX_LOAD_SECONDS))
        backlog = (
            (sum(demand.waiting[: rank + 1]) - demand.idle_warm_workers) * demand.pace / demand.warm_workers
        )
        if backlog <= max(patience, load) and unserved < patience:
            return True
    if demand.emptiest_idle is None or unserved >= _IDLE_PEER_SECONDS:
        return False
    return busy or demand.emptiest_idle < len(view.warm)


def _ranks_in_order(spent: Sequence[int]) -> list[int]:
    """The priorities in round-robin order: any that is owed a job, then those with some share left, then the rest."""
    return sorted(RANKS, key=lambda rank: (spent[rank] != _OWED, spent[rank] >= _SHARES[rank]))


def _unserved(demand: Demand, rank: int) -> float:
    """The seconds for which a queue has had jobs without any worker taking one."""
    return min(demand.waited[rank], demand.served_ago[rank])


def _longest_unserved_first(view: Snapshot, units: Sequence[str], rank: int) -> list[str]:
    # A run gets a whole slice. The unit before it has been unserved since it began to drain, and would otherwise take
    # the worker back after one job.
    running_lead = math.inf if view.running_for < _SLICE_SECONDS else _SLICE_SECONDS
    return sorted(
        units, key=lambda unit: -(running_lead if unit == view.running else _unserved(view.of(unit), rank))
    )


def _is_overdue(view: Snapshot, demand: Demand, rank: int) -> bool:
    return 0 < view.max_wait * _WAIT_FACTORS[rank] <= _unserved(demand, rank)


def _why_load(view: Snapshot, demand: Demand, rank: int) -> Reason:
    if demand.waiting[rank] and _is_in_grace_period(view, demand, rank):
        return _SPARE
    if _is_overdue(view, demand, rank):
        return "overdue"
    if rank == HIGH:
        return "high priority"
    return "backlog" if _is_needed_more(view, demand, rank) else _SPARE


def _starving_for(view: Snapshot, pick: Pick) -> float:
    """The seconds by which a queue is past the limit at which it outranks all priorities."""
    if pick.reason != "overdue":
        return 0
    limit = view.max_wait * (_WAIT_FACTORS[pick.rank] + _STARVING_FACTOR)
    return max(0, _unserved(view.of(pick.unit), pick.rank) - limit)


def _is_in_grace_period(view: Snapshot, rival: Demand, rank: int) -> bool:
    """Whether the worker should stay with the unit that it loaded last, to amortise that load, and not load `rival`."""
    last = view.arbiter_state.turn
    if last is None or last.unit not in view.warm:
        return False
    own = view.of(last.unit)
    if last.unit != view.running and not any(own.waiting):
        return False
    if rank == last.rank == HIGH and not own.waiting[HIGH]:
        return False  # The urgent jobs that the unit was loaded for are done.
    load = min(last.loaded - last.began, _MAX_LOAD_SECONDS)
    is_deep = rival.waiting[rank] > 1 and rival.waiting[rank] * rival.pace > load
    was_passed_over = is_deep and rival.waited[rank] >= view.now - last.began
    # The grace period is longest if the rival's deep backlog was already waiting when the last load was chosen over it.
    # Otherwise it is one load time, or none for high priority.
    if was_passed_over:
        loads = _GRACE_LOADS
    elif rank == HIGH:
        loads = 0
    else:
        loads = 1
    return view.now < last.loaded + load * loads


def _is_needed_more(view: Snapshot, rival: Demand, rank: int) -> bool:
    """Whether this worker should move from its warm units to `rival`.

    It should if the rival's backlog, even with its help, would take much longer than theirs would without it.
    """
    if not (view.max_wait and rival.warm_workers and rival.waiting[rank]):
        return False
    own = [view.of(unit) for unit in view.warm if any(view.of(unit).waiting) or unit == view.running]
    if any(demand.warm_workers < 2 for demand in own):
        return False
    own_seconds = max((sum(each.waiting) * each.pace / (each.warm_workers - 1) for each in own), default=0)
    rival_seconds = sum(rival.waiting[: rank + 1]) * rival.pace / (rival.warm_workers + 1)
    return rival_seconds > own_seconds + max(
        rival.load or _GUESSED_LOAD_SECONDS, view.max_wait * _WAIT_FACTORS[rank]
    )
