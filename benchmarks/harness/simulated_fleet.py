"""A discrete-event simulation of a fleet. It calls the real queue arbiter, and computes demand as Redis does."""

import heapq
import itertools
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from speechfleet.scheduler.policy import pacing, queue_arbiter
from speechfleet.scheduler.policy.queue_arbiter import RANKS, Pick, Snapshot
from speechfleet.store.fleet.demand import Demand
from speechfleet.store.fleet.presence import ArbiterState, LastLoad

_PUT_BACK_SECONDS = 0.01
#: The time of an event that has not happened yet.
_LONG_AGO = -1e9


@dataclass(eq=False)
class Job:
    unit: str
    rank: int
    sent: float
    seconds: float
    started: float | None = None


@dataclass(eq=False)
class Worker:
    #: The worker's loaded units, least recently used first.
    warm: list[str] = field(default_factory=list)
    arbiter_state: ArbiterState = field(default_factory=ArbiterState)
    listens_to: set[tuple[str, int]] = field(default_factory=set)
    #: Numbers the worker's next poll, so that an earlier one which is still scheduled does nothing.
    polls: int = 0
    #: A stuck worker keeps its presence, but takes no more jobs.
    stuck: bool = False


class FirstComeFirstServed:
    """The worker that has idled longest takes the oldest job, and keeps its models in an LRU cache."""

    def __init__(self, workers: int, slots: int, loads: dict[str, float]) -> None:
        self.now = 0.0
        self.counts: Counter[str] = Counter()
        self.workers = [Worker() for _ in range(workers)]
        self._slots = slots
        self._load_seconds = loads
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._idle: dict[Worker, None] = {}
        self._fifo: deque[Job] = deque()

    def at(self, time: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (time, next(self._order), action))

    def run(self, jobs: Sequence[Job], until: float) -> None:
        """Stop once every job has started, or at `until`."""
        for number, worker in enumerate(self.workers):
            self.at(number / len(self.workers) - 1, partial(self._fetch, worker))
        for job in jobs:
            self.at(job.sent, partial(self._arrive, job))
        while self._events and self.counts["jobs"] < len(jobs) and self.now < until:
            self.now, _, action = heapq.heappop(self._events)
            action()

    def _arrive(self, job: Job) -> None:
        self._fifo.append(job)
        if worker := next(iter(self._idle), None):
            self._fetch(worker)

    def _fetch(self, worker: Worker) -> None:
        self._idle.pop(worker, None)
        if not self._fifo:
            self._idle[worker] = None
            return
        job = self._fifo.popleft()
        job.started = self.now + self._borrow(worker, job.unit)
        self.counts["jobs"] += 1
        self.at(job.started + job.seconds, partial(self._fetch, worker))

    def _borrow(self, worker: Worker, unit: str) -> float:
        """Make the unit warm on the worker, and return the seconds that its load takes."""
        cold = unit not in worker.warm
        worker.warm = [*(each for each in worker.warm if each != unit), unit][-self._slots :]
        self.counts["loads"] += cold
        return self._load_seconds[unit] if cold else 0


class Arbitrated(FirstComeFirstServed):
    """Workers choose their jobs with the queue arbiter."""

    def __init__(self, workers: int, slots: int, loads: dict[str, float], max_wait: float) -> None:
        super().__init__(workers, slots, loads)
        self._max_wait = max_wait
        self._queues = {(unit, rank): deque[Job]() for unit in loads for rank in RANKS}
        self._waiting_since = dict.fromkeys(self._queues, 0.0)
        self._served_at = dict.fromkeys(self._queues, _LONG_AGO)
        self._loaded_at = dict.fromkeys(loads, _LONG_AGO)
        self._costs: dict[str, dict[str, float]] = {unit: {} for unit in loads}
        self._demand: dict[str, Demand] = {}
        self._polled_at = _LONG_AGO

    def _snapshot(self, worker: Worker, running: str | None = None, *, fresh: bool = False) -> Snapshot:
        if fresh or self.now >= self._polled_at + len(self.workers) // 10 / 1000:
            self._update_demand()
        return Snapshot(
            self._load_seconds,
            worker.warm,
            self._demand,
            worker.arbiter_state,
            self.now,
            self._max_wait,
            running,
        )

    def _update_demand(self) -> None:
        self.counts["demand updates"] += 1
        holders = Counter(unit for worker in self.workers for unit in worker.warm)
        idle_warm_workers = Counter(unit for worker in self._idle for unit in worker.warm)
        emptiest = min((len(worker.warm) for worker in self._idle), default=None)
        self._polled_at = self.now
        self._demand = {}
        for unit in self._load_seconds:
            waiting = tuple(len(self._queues[unit, rank]) for rank in RANKS)
            waited = tuple(
                self.now - self._waiting_since[unit, rank] if waiting[rank] else 0 for rank in RANKS
            )
            served = tuple(self.now - self._served_at[unit, rank] for rank in RANKS)
            loaded = max(0, self.now - self._loaded_at[unit])
            self._demand[unit] = Demand(
                waiting,
                waited,
                served,
                loaded,
                holders[unit],
                idle_warm_workers[unit],
                emptiest,
                **self._costs[unit],
            )

    def _arrive(self, job: Job, *, first: bool = False) -> None:
        key = job.unit, job.rank
        queue = self._queues[key]
        if not queue:
            self._waiting_since[key] = self.now
        if first:
            queue.appendleft(job)
        else:
            queue.append(job)
        if worker := next((each for each in self._idle if key in each.listens_to and not each.stuck), None):
            self._receive(worker, queue.popleft())

    def _fetch(self, worker: Worker, poll: int | None = None) -> None:
        """Act as a worker's parent: rank the queues, then take a job or wait for one."""
        if poll not in (None, worker.polls):
            return
        if worker.stuck:
            self._idle.pop(worker, None)
            return
        picks = queue_arbiter.rank_queues(self._snapshot(worker))
        self._idle.pop(worker, None)
        if job := self._pop(picks):
            self._receive(worker, job)
            return
        self._idle[worker] = None
        worker.listens_to = {(pick.unit, pick.rank) for pick in picks}
        self._poll_later(worker, pacing.idle_poll_seconds(len(self.workers)))

    def _poll_later(self, worker: Worker, seconds: float) -> None:
        worker.polls += 1
        self.at(self.now + seconds, partial(self._fetch, worker, worker.polls))

    def _pop(self, picks: Sequence[Pick]) -> Job | None:
        for pick in picks:
            if queue := self._queues[pick.unit, pick.rank]:
                return queue.popleft()
        return None

    def _receive(self, worker: Worker, job: Job) -> None:
        """Act as the device process when Celery brings a job: put it back, or load its unit and start it."""
        self._idle.pop(worker, None)
        worker.polls += 1
        self.counts["fetched jobs"] += 1
        cold = job.unit not in worker.warm
        snapshot = queue_arbiter.before_fetch(
            self._snapshot(worker, fresh=cold), job.unit, job.rank, self.now - job.sent
        )
        if cold and queue_arbiter.should_put_back(snapshot, job.unit, job.rank):
            self.counts["put back"] += 1
            self.at(self.now + _PUT_BACK_SECONDS, partial(self._put_back, worker, job))
            return
        worker.arbiter_state = queue_arbiter.after_taking(
            worker.arbiter_state, job.rank, queue_arbiter.rank_queues(snapshot)
        )
        load = self._borrow(worker, job.unit)
        if cold:
            worker.arbiter_state = replace(
                worker.arbiter_state, turn=LastLoad(job.unit, job.rank, self.now, self.now + load)
            )
            self._loaded_at[job.unit] = self.now + queue_arbiter.load_allowance(snapshot, job.unit)
            self.at(self.now + load, partial(self._end_load, job.unit))
        self.at(self.now + load, partial(self._start, worker, job))

    def _put_back(self, worker: Worker, job: Job) -> None:
        self._polled_at = _LONG_AGO
        self._arrive(job, first=True)
        self._fetch(worker)

    def _end_load(self, unit: str) -> None:
        self._costs[unit]["load"] = self._load_seconds[unit]
        self._loaded_at[unit] = self.now

    def _start(self, worker: Worker, job: Job) -> None:
        assert job.started is None
        job.started = self._served_at[job.unit, job.rank] = self.now
        self.counts["jobs"] += 1
        self.at(self.now + job.seconds, partial(self._end, worker, job))

    def _end(self, worker: Worker, job: Job) -> None:
        costs = self._costs[job.unit]
        costs["pace"] = 0.75 * costs.get("pace", job.seconds) + 0.25 * job.seconds
        if not worker.stuck:
            snapshot = self._snapshot(worker, job.unit)
            ranked = queue_arbiter.rank_queues(snapshot)
            if rider := self._pop(queue_arbiter.riders_from(ranked, snapshot, ())):
                worker.arbiter_state = queue_arbiter.after_taking(worker.arbiter_state, rider.rank, ranked)
                self.counts["riders"] += 1
                self._start(worker, rider)
                return
        self._fetch(worker)
