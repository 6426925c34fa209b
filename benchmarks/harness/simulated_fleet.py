"""A fleet as events in made-up time. The decisions are the real queue arbiter's; demand is as its script has it."""

import heapq
import itertools
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from speechfleet.scheduler.policy import queue_arbiter
from speechfleet.scheduler.policy.queue_arbiter import RANKS, Pick, Snapshot
from speechfleet.store.fleet.demand import Demand
from speechfleet.store.fleet.presence import ArbiterState, Turn

_PASSING_SECONDS = 0.01


@dataclass(eq=False)
class Job:
    unit: str
    rank: int
    sent: float
    seconds: float
    started: float | None = None


@dataclass(eq=False)
class Worker:
    #: The least recently used comes first.
    warm: list[str] = field(default_factory=list)
    arbiter_state: ArbiterState = field(default_factory=ArbiterState)
    listens_to: set[tuple[str, int]] = field(default_factory=set)
    polls: int = 0
    #: It keeps its presence, and takes no more jobs.
    stuck: bool = False


class FirstComeFirstServed:
    """The worker that has idled longest takes the oldest job, and keeps its models in an LRU cache."""

    def __init__(self, workers: int, slots: int, loads: dict[str, float]) -> None:
        self.now = 0.0
        self.counts: Counter[str] = Counter()
        self.workers = [Worker() for _ in range(workers)]
        self._slots, self._loads = slots, loads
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
        cold = unit not in worker.warm
        worker.warm = [*(each for each in worker.warm if each != unit), unit][-self._slots :]
        self.counts["loads"] += cold
        return self._loads[unit] if cold else 0


class Arbitrated(FirstComeFirstServed):
    def __init__(self, workers: int, slots: int, loads: dict[str, float], max_wait: float) -> None:
        super().__init__(workers, slots, loads)
        self._max_wait = max_wait
        self._queues = {(unit, rank): deque[Job]() for unit in loads for rank in RANKS}
        self._since = dict.fromkeys(self._queues, 0.0)
        self._served = dict.fromkeys(self._queues, -1e9)
        self._loaded = dict.fromkeys(loads, -1e9)
        self._costs: dict[str, dict[str, float]] = {unit: {} for unit in loads}
        self._demand: dict[str, Demand] = {}
        self._polled_at = -1e9

    def _look(self, worker: Worker, running: str | None = None, *, fresh: bool = False) -> Snapshot:
        if fresh or self.now >= self._polled_at + len(self.workers) // 10 / 1000:
            self._draw()
        return Snapshot(
            self._loads, worker.warm, self._demand, worker.arbiter_state, self.now, self._max_wait, running
        )

    def _draw(self) -> None:
        self.counts["drawings"] += 1
        holders = Counter(unit for worker in self.workers for unit in worker.warm)
        idle_warm_workers = Counter(unit for worker in self._idle for unit in worker.warm)
        emptiest = min((len(worker.warm) for worker in self._idle), default=None)
        self._polled_at, self._demand = self.now, {}
        for unit in self._loads:
            waiting = tuple(len(self._queues[unit, rank]) for rank in RANKS)
            waited = tuple(self.now - self._since[unit, rank] if waiting[rank] else 0 for rank in RANKS)
            served = tuple(self.now - self._served[unit, rank] for rank in RANKS)
            ago = served, max(0, self.now - self._loaded[unit])
            self._demand[unit] = Demand(
                waiting, waited, *ago, holders[unit], idle_warm_workers[unit], emptiest, **self._costs[unit]
            )

    def _arrive(self, job: Job, *, first: bool = False) -> None:
        queue = self._queues[key := (job.unit, job.rank)]
        self._since[key] = self._since[key] if queue else self.now
        queue.appendleft(job) if first else queue.append(job)
        if worker := next((each for each in self._idle if key in each.listens_to and not each.stuck), None):
            self._lead(worker, queue.popleft())

    def _fetch(self, worker: Worker, poll: int | None = None) -> None:
        """What a worker's parent does."""
        if poll not in (None, worker.polls):
            return
        if worker.stuck:
            self._idle.pop(worker, None)
            return
        picks = queue_arbiter.rank_queues(self._look(worker))
        self._idle.pop(worker, None)
        if job := self._pop(picks):
            self._lead(worker, job)
            return
        self._idle[worker] = None
        worker.listens_to = {(pick.unit, pick.rank) for pick in picks}
        self._poll_later(worker, queue_arbiter.poll_seconds(len(self.workers)))

    def _poll_later(self, worker: Worker, seconds: float) -> None:
        worker.polls += 1
        self.at(self.now + seconds, partial(self._fetch, worker, worker.polls))

    def _pop(self, picks: Sequence[Pick]) -> Job | None:
        return next(
            (queue.popleft() for pick in picks if (queue := self._queues[pick.unit, pick.rank])), None
        )

    def _lead(self, worker: Worker, job: Job) -> None:
        """What its child does with the job that Celery brings."""
        self._idle.pop(worker, None)
        worker.polls += 1
        self.counts["leads"] += 1
        cold = job.unit not in worker.warm
        view = queue_arbiter.before_fetch(
            self._look(worker, fresh=cold), job.unit, job.rank, self.now - job.sent
        )
        if cold and queue_arbiter.should_put_back(view, job.unit, job.rank):
            self.counts["passed on"] += 1
            self.at(self.now + _PASSING_SECONDS, partial(self._put_back, worker, job))
            return
        worker.arbiter_state = queue_arbiter.after_taking(
            worker.arbiter_state, job.rank, queue_arbiter.rank_queues(view)
        )
        load = self._borrow(worker, job.unit)
        if cold:
            worker.arbiter_state = replace(
                worker.arbiter_state, turn=Turn(job.unit, job.rank, self.now, self.now + load)
            )
            self._loaded[job.unit] = self.now + queue_arbiter.load_allowance(view, job.unit)
            self.at(self.now + load, partial(self._end_load, job.unit))
        self.at(self.now + load, partial(self._start, worker, job))

    def _put_back(self, worker: Worker, job: Job) -> None:
        self._polled_at = -1e9
        self._arrive(job, first=True)
        self._fetch(worker)

    def _end_load(self, unit: str) -> None:
        self._costs[unit]["load"], self._loaded[unit] = self._loads[unit], self.now

    def _start(self, worker: Worker, job: Job) -> None:
        assert job.started is None
        job.started = self._served[job.unit, job.rank] = self.now
        self.counts["jobs"] += 1
        self.at(self.now + job.seconds, partial(self._end, worker, job))

    def _end(self, worker: Worker, job: Job) -> None:
        costs = self._costs[job.unit]
        costs["pace"] = 0.75 * costs.get("pace", job.seconds) + 0.25 * job.seconds
        if not worker.stuck:
            view = self._look(worker, job.unit)
            ranked = queue_arbiter.rank_queues(view)
            if rider := self._pop(queue_arbiter.riders_from(ranked, view, ())):
                worker.arbiter_state = queue_arbiter.after_taking(worker.arbiter_state, rider.rank, ranked)
                self.counts["riders"] += 1
                self._start(worker, rider)
                return
        self._fetch(worker)
