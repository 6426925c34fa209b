"""The queue arbiter: which queues a worker reads next, and why. Pure functions of a snapshot."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from speechfleet.store.fleet.demand import Demand
from speechfleet.store.fleet.presence import ArbiterState

#: A priority's rank is its index in every (high, normal, low) triple.
HIGH, NORMAL, LOW = RANKS = range(3)
#: Weighted round robin: the jobs that each priority gets in a round, while all have work.
_SHARES = (7, 2, 1)
#: Marks a priority that got no job in a whole round because its unit was cold. It goes first in the next.
_OWED = -1
#: For each priority, the multiple of `max_wait_seconds` after which a cold unit's queue is overdue.
_WAIT_FACTORS = (1, 1, 10)
#: A queue that is overdue by this further multiple outranks all priorities, so that it can't starve.
_STARVING_FACTOR = 10
#: A newly loaded unit keeps the worker for this many load times, so that loads take at most a fifth of the time.
_TURN_LOADS = 4
#: A load's time is capped at this, since a first load may include a download.
_LONGEST_LOAD = 30.0
_GUESSED_LOAD = 1.0
#: A warm peer gets at least this long to take a job, since even a quick load costs memory or an eviction.
_MIN_PEER_SECONDS = 0.5
#: An idle peer looks at the queues at least this often.
_IDLE_PEER_SECONDS = 1.5
#: Two warm units take turns in slices, so that each still fills its batches.
_SLICE_SECONDS = 0.5

Reason = Literal["warm", "high priority", "overdue", "backlog", "nothing warm to do"]
_SPARE: Reason = "nothing warm to do"
_NO_DEMAND = Demand()


@dataclass(frozen=True, slots=True)
class Snapshot:
    """All that the arbiter knows, from one worker's point of view. Units have their canonical names."""

    serves: Collection[str]
    warm: Collection[str]
    demand: Mapping[str, Demand]
    arbiter_state: ArbiterState
    #: On the worker's monotonic clock, like the times in `arbiter_state`.
    now: float
    #: Zero lets a cold unit wait for as long as the warm ones have work.
    max_wait: float
    #: The unit that its child is running.
    running: str | None = None
    may_load: bool = True

    def of(self, unit: str) -> Demand:
        return self.demand.get(unit, _NO_DEMAND)


@dataclass(frozen=True, slots=True)
class Pick:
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
    for rank in _ranks_in_turn(view.arbiter_state.spent):
        swaps = [
            Pick(unit, rank, _why_load(view, demand, rank), demand.waiting[rank])
            for unit in _longest_unserved_first(view, cold, rank)
            if not _leaves_to_peer(view, demand := view.of(unit), rank, busy=busy)
        ]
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
    """The view as it was before Celery took a job from its queue, which had waited this long."""
    demand = view.of(unit)
    high, normal, low = (count + (each == rank) for each, count in enumerate(demand.waiting))
    first, second, third = (max(own, waited * (each == rank)) for each, own in enumerate(demand.waited))
    demand = replace(demand, waiting=(high, normal, low), waited=(first, second, third))
    return replace(view, demand={**view.demand, unit: demand}, running=None)


def should_put_back(view: Snapshot, unit: str, rank: int) -> bool:
    """Whether to put back a job that needs a load, because a peer has warmed its unit since the fetch.

    An idle peer without the unit doesn't count, or two empty workers could pass the job back and forth.
    """
    return _leaves_to_peer(view, replace(view.of(unit), emptiest_idle=None), rank, busy=False)


def load_allowance(view: Snapshot, unit: str) -> float:
    """How long peers should wait for a load that is beginning. A first load gets the longest allowance."""
    return min(view.of(unit).load or _LONGEST_LOAD, view.max_wait or _LONGEST_LOAD)


def riders_from(ranked: Sequence[Pick], view: Snapshot, active: Collection[int]) -> list[Pick]:
    """The running unit's queues that come before any other unit's work. `active` has the ranks of its jobs."""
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
        spent = [int(each == rank) or (_OWED if each in rivals and spent[each] <= 0 else 0) for each in RANKS]
    high, normal, low = spent
    return (
        arbiter_state
        if arbiter_state.spent == (high, normal, low)
        else replace(arbiter_state, spent=(high, normal, low))
    )


def poll_seconds(workers: int) -> float:
    """How long an idle worker blocks on one set of queues. In a large fleet it is longer, to spare Redis."""
    return min(1.0, max(0.2, workers / 100))


def _leaves_to_peer(view: Snapshot, demand: Demand, rank: int, *, busy: bool) -> bool:
    """Whether a peer should take a cold unit's jobs. A peer that doesn't do so soon counts as stuck."""
    unserved = min(demand.waited[rank], demand.loaded_ago, *demand.served_ago)
    if demand.warm_workers:
        load = demand.load or _GUESSED_LOAD
        worth = max(_MIN_PEER_SECONDS, min(load, view.max_wait or _LONGEST_LOAD))
        backlog = (
            (sum(demand.waiting[: rank + 1]) - demand.idle_warm_workers) * demand.pace / demand.warm_workers
        )
        if backlog <= max(worth, load) and unserved < worth:
            return True
    if demand.emptiest_idle is None or unserved >= _IDLE_PEER_SECONDS:
        return False
    return busy or demand.emptiest_idle < len(view.warm)


def _ranks_in_turn(spent: Sequence[int]) -> list[int]:
    return sorted(RANKS, key=lambda rank: (spent[rank] != _OWED, spent[rank] >= _SHARES[rank]))


def _unserved(demand: Demand, rank: int) -> float:
    return min(demand.waited[rank], demand.served_ago[rank])


def _longest_unserved_first(view: Snapshot, units: Sequence[str], rank: int) -> list[str]:
    return sorted(
        units, key=lambda unit: -(_SLICE_SECONDS if unit == view.running else _unserved(view.of(unit), rank))
    )


def _is_overdue(view: Snapshot, demand: Demand, rank: int) -> bool:
    return 0 < view.max_wait * _WAIT_FACTORS[rank] <= _unserved(demand, rank)


def _why_load(view: Snapshot, demand: Demand, rank: int) -> Reason:
    if demand.waiting[rank] and _is_in_turn(view, demand, rank):
        return _SPARE
    if _is_overdue(view, demand, rank):
        return "overdue"
    if rank == HIGH:
        return "high priority"
    return "backlog" if _is_needed_more(view, demand, rank) else _SPARE


def _starving_for(view: Snapshot, pick: Pick) -> float:
    if pick.reason != "overdue":
        return 0
    limit = view.max_wait * (_WAIT_FACTORS[pick.rank] + _STARVING_FACTOR)
    return max(0, _unserved(view.of(pick.unit), pick.rank) - limit)


def _is_in_turn(view: Snapshot, rival: Demand, rank: int) -> bool:
    """Whether the unit that was loaded last is still in its turn, which pays for its load."""
    turn = view.arbiter_state.turn
    if turn is None or turn.unit not in view.warm:
        return False
    own, load = view.of(turn.unit), min(turn.loaded - turn.began, _LONGEST_LOAD)
    if turn.unit != view.running and not any(own.waiting):
        return False
    if rank == turn.rank == HIGH and not own.waiting[HIGH]:
        return False  # The jobs that it was loaded for are done.
    # A deep backlog that the load passed over waits out the whole turn. Other jobs keep their own deadline.
    is_deep = rival.waiting[rank] > 1 and rival.waiting[rank] * rival.pace > load
    passed_over = is_deep and rival.waited[rank] >= view.now - turn.began
    return view.now < turn.loaded + load * (_TURN_LOADS if passed_over else 0 if rank == HIGH else 1)


def _is_needed_more(view: Snapshot, rival: Demand, rank: int) -> bool:
    """Whether the rival unit's backlog, even with this worker, would outlast that of the warm units without it."""
    if not (view.max_wait and rival.warm_workers and rival.waiting[rank]):
        return False
    own = [demand for unit in view.warm if any((demand := view.of(unit)).waiting) or unit == view.running]
    if any(demand.warm_workers < 2 for demand in own):
        return False
    behind = max((sum(each.waiting) * each.pace / (each.warm_workers - 1) for each in own), default=0)
    theirs = sum(rival.waiting[: rank + 1]) * rival.pace / (rival.warm_workers + 1)
    return theirs > behind + max(rival.load or _GUESSED_LOAD, view.max_wait * _WAIT_FACTORS[rank])
