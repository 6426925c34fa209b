"""The jobs that a child holds during one run: taking them, ending them, and handing back the rest."""

import json
import os
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

from speechfleet.contract.errors import JobCancelled
from speechfleet.contract.names import find_unit
from speechfleet.contract.results import Result
from speechfleet.contract.settings import Settings
from speechfleet.contract.status import ENDED, Stages
from speechfleet.scheduler.batching import BatchSize
from speechfleet.scheduler.routing import PRIORITIES, queues_of
from speechfleet.scheduler.stages import DECODE_FIRST
from speechfleet.store.connection import Redis
from speechfleet.store.directory import read_directory
from speechfleet.store.leases import Claim, Lease, Leases, Taking
from speechfleet.store.presence import Identity, Presence
from speechfleet.store.records import Records
from speechfleet.worker.intake import Intake
from speechfleet.worker.opening import open_work
from speechfleet.worker.outcomes import Outcomes
from speechfleet.worker.units.base import Output, Unit
from speechfleet.worker.work import Work

_DECODING_ONE = Stages(decoding=1, reason=DECODE_FIRST)


@dataclass(frozen=True)
class Post:
    """What a child works with, in every run."""

    settings: Settings
    worker: Identity
    redis: Redis
    leases: Leases
    intake: Intake
    outcomes: Outcomes

    def new_lease(self, job_id: str = "", part: int = 0, time_limit: float | None = None) -> Lease:
        return Lease(
            job_id=job_id,
            part=part,
            token=os.urandom(16).hex(),
            worker_id=self.worker.id,
            pid=os.getpid(),
            deadline=time_limit and time.monotonic() + time_limit,
            time_limit=time_limit,
        )


@dataclass(eq=False)
class Held:
    claim: Claim
    #: Its open input.
    files: ExitStack
    #: It was given its priority's turn ahead of urgent work, so it makes way only after a batch.
    owed: bool
    #: What it has decoded, as its record keeps that.
    saved: str

    @property
    def rank(self) -> int:
        return PRIORITIES.index(self.claim.record.order.priority)


class Hand:
    """The stage runner's desk, for one unit."""

    def __init__(self, post: Post, name: str, batch_size: BatchSize) -> None:
        self._post, self._name = post, name
        self._leases, self._intake = post.leases, post.intake
        self.batch_size = batch_size
        self.jobs: dict[Work, Held] = {}
        self._unit: Unit[Any, Any, Any] | None = None
        self._takes_riders = True
        self._shown = Stages()
        #: The rider that came with the last commit.
        self._next: Claim | None = None
        # The runner's two threads share the jobs, the intake and what is shown.
        self._lock = threading.RLock()

    def add(self, claim: Claim, *, owed: bool) -> Work | None:
        """Check a job and open its input. None if that has ended it, or has sent it to another unit's queue."""
        record, order = claim.record, claim.record.order
        if record.state in ENDED:
            self._post.outcomes.publish_stored(claim)
            return None
        if not find_unit(order.unit, [self._name]) and (unit := self._other_unit(order.unit)):
            self._leases.hand_back(claim.lease, unit=unit)
            return None
        # After a crash, a job runs alone: it may be the cause.
        self._takes_riders &= record.tries == 1
        held, started = Held(claim, ExitStack(), owed, record.saved), time.monotonic()
        try:
            work = open_work(order, self._name, self._post.settings, held.files)
        except Exception as error:
            held.files.close()
            self._post.outcomes.end(claim, error)
            return None
        work.spent = record.spent()
        work.spent.prepare += time.monotonic() - started
        with self._lock:
            self.jobs[work] = held
            if self._unit:
                self._restore(work, self._unit)
        return work

    def begin(self, unit: Unit[Any, Any, Any], load_seconds: float) -> list[Work]:
        """The jobs to run, now that their unit is borrowed."""
        for work, held in list(self.jobs.items()) if load_seconds else ():
            work.spent.load += load_seconds
            if Records(self._post.redis).state(held.claim.lease.job_id) in ENDED:
                self.end(work, JobCancelled("cancelled", "It was cancelled while its unit loaded."))
        self._unit = unit
        for work, held in self.jobs.items():
            self._restore(work, unit)
            if limit := unit.time_limit:
                timed = {"deadline": time.monotonic() + limit, "time_limit": limit}
                held.claim = replace(held.claim, lease=held.claim.lease.model_copy(update=timed))
                self._leases.update(held.claim.lease)
        return list(self.jobs)

    def finish(self) -> None:
        """Let go of the unit, which may be about to be evicted, and keep what its unfinished jobs have decoded."""
        unit, self._unit = self._unit, None
        for work, held in self.jobs.items():
            if unit and unit.time_limit:
                self._leases.update(held.claim.lease.model_copy(update={"deadline": None}))
            if unit and work.values:
                held.saved = json.dumps([self._fingerprint(), unit.dump(work.values)])
        self.show(Stages(reason=self._shown.reason))

    def hand_back(
        self, work: Work, seconds: float = 0, activity: str = "", *, refund: bool = True, strike: bool = False
    ) -> None:
        held = self._drop(work)
        fields = {"activity": activity, "spent": work.spent.model_dump_json(), "saved": held.saved}
        self._leases.hand_back(held.claim.lease, seconds, refund=refund, strike=strike, **fields)

    def take(self, *, ahead: bool) -> Work | None:
        while True:
            with self._lock:
                claim, self._next = self._next, None
                if claim is None and (taking := self._taking(ahead=ahead)):
                    claim = self._leases.take_rider(taking)
                if claim is None:
                    return None
                self._shown = _DECODING_ONE if self._is_serial else self._shown
                passed_urgent = self._intake.took(PRIORITIES.index(claim.record.order.priority))
            self._post.outcomes.tell_taken(claim)
            if work := self.add(claim, owed=passed_urgent):
                return work

    def report(self, work: Work, outputs: Sequence[Output[Any]], *, last: bool) -> bool:
        held = self.jobs[work]
        held.owed = False
        pieces = [output.segments for output in outputs]
        if last and not any(pieces) and not work.values:
            return True  # Its outcome is next, and says it all.
        return self._leases.report(
            held.claim.lease, outputs[-1].progress, len(work.values), pieces, last=last
        )

    def wants_device(self, unfinished: Sequence[Work]) -> bool:
        with self._lock:
            jobs = [held for work in unfinished if (held := self.jobs.get(work))]
            ranks = [held.rank for held in jobs]
            return not any(held.owed for held in jobs) and self._intake.makes_way(ranks)

    def show(self, stages: Stages) -> None:
        with self._lock:
            if vars(stages) != vars(self._shown):
                self._shown = stages
                Presence(self._post.redis).show_stages(self._post.worker.id, stages)

    def end(self, work: Work, outcome: Result | Exception, stages: Stages | None = None) -> None:
        claim = self._drop(work).claim
        self._shown = stages or self._shown
        then = self._taking(ahead=False) if self._is_serial else None
        self._next = self._post.outcomes.end(claim, outcome, work.spent, work.device_seconds, stages, then)

    @property
    def _is_serial(self) -> bool:
        """A job is then taken as the last one ends, and decoded straight away."""
        return self._unit is not None and not self._unit.overlaps

    def _taking(self, *, ahead: bool) -> Taking | None:
        in_hand = [held.rank for held in self.jobs.values()]
        picks = self._intake.riders_from(in_hand, ahead=ahead) if self._takes_riders else []
        if not picks:
            return None
        queues = [queue for pick in picks for queue in queues_of(self._name, PRIORITIES[pick.rank])]
        blank = self._post.new_lease(time_limit=self._unit.time_limit if self._unit else None)
        return Taking(self._name, queues, blank, _DECODING_ONE if self._is_serial else None)

    def _drop(self, work: Work) -> Held:
        with self._lock:
            held = self.jobs.pop(work)
        held.files.close()
        return held

    def _other_unit(self, named: str) -> str | None:
        return find_unit(named, read_directory(self._post.redis, self._post.settings).units)

    def _restore(self, work: Work, unit: Unit[Any, Any, Any]) -> None:
        if not work.values and (saved := self.jobs[work].saved):
            fingerprint, values = json.loads(saved)
            if fingerprint == self._fingerprint():
                work.values = unit.load(values)

    def _fingerprint(self) -> str:
        """Under other settings, or in another release, the pieces might be cut elsewhere."""
        unit = self._post.settings.units[self._name]
        return f"{version('speechfleet')} {unit.kind} {unit.model} {unit.revision} {unit.window_seconds}"
