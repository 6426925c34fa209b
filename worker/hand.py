"""The jobs that a child holds during one run: taking them, ending them, and handing back the rest."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from speechfleet.contract.errors import FleetError, JobCancelled
from speechfleet.contract.limits import PART_SECONDS
from speechfleet.contract.names import find_unit
from speechfleet.contract.results import Result
from speechfleet.contract.status import ENDED, Stages, Timings
from speechfleet.scheduler.arbiter import HIGH
from speechfleet.scheduler.batching import BatchSize
from speechfleet.scheduler.routing import PRIORITIES, queues_of
from speechfleet.store.directory import read_directory
from speechfleet.store.leases import NEXT_PART, Claim, Taking
from speechfleet.store.parts import Parts
from speechfleet.store.presence import Presence
from speechfleet.store.records import Records
from speechfleet.worker.post import Post
from speechfleet.worker.runner.serial import DECODING_ONE
from speechfleet.worker.runner.work import Postponed, Work
from speechfleet.worker.setbacks import error_for, setback_for, time_limit
from speechfleet.worker.units.base import AnyUnit, Output

logger = logging.getLogger(__name__)

#: How often a part that is still finding its place in a recording asks whether to go on.
_ASK_SECONDS = 0.5


@dataclass(eq=False)
class Held:
    claim: Claim
    #: Its open input.
    files: ExitStack
    #: It was given its priority's turn ahead of urgent work, so it makes way only after a batch.
    owed: bool
    asked_at: float = 0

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
        self._unit: AnyUnit | None = None
        self._takes_riders = True
        self._shown = Stages()
        #: The rider that came with the last commit, or the part that was taken as the last one closed.
        self._next: Claim | None = None
        #: Those that are taken, and whose input is not yet open.
        self._opening: set[Held] = set()
        #: Those of its leases, from when each is taken until it is given back or its outcome is committed.
        self._tokens: set[str] = set()
        #: A part of each job that may have more, the oldest job first.
        self._long: dict[str, Held] = {}
        self._settings = post.settings.units.get(name)
        # The runner's threads share the jobs, the intake and what is shown.
        self._lock = threading.RLock()

    def add(self, claim: Claim, *, owed: bool) -> Work | None:
        """Check a job and open its input. None if that has ended it, or has sent it to another unit's queue."""
        return self._reserve(claim, owed=owed)()

    def tokens(self) -> set[str]:
        with self._lock:
            return self._tokens | ({self._next.lease.token} if self._next else set())

    def _reserve(self, claim: Claim, *, owed: bool) -> Callable[[], Work | None]:
        def open_input() -> Work | None:
            work = self._open(held)
            with self._lock:
                self._opening.discard(held)
                self._tokens -= set() if work else {claim.lease.token}
            return work

        with self._lock:
            self._opening.add(held := Held(claim, ExitStack(), owed))
            self._tokens.add(claim.lease.token)
        return open_input

    def _open(self, held: Held) -> Work | None:
        claim, record, started = held.claim, held.claim.record, time.monotonic()
        if record.state in ENDED:
            self._post.outcomes.publish_stored(claim)
            return None
        if not find_unit(record.unit, [self._name]) and (unit := self._other_unit(record.unit)):
            self._leases.hand_back(claim.lease, unit=unit)
            return None
        # After a crash, a job runs alone: it may be the cause.
        self._takes_riders &= claim.tries == 1
        try:
            work = self._post.opener.open(claim, self._name, held.files, partial(self._go_on_passing, held))
        except Exception as error:
            held.files.close()
            if not self._put_off(claim, error):
                self._post.outcomes.end(claim, error)
            return None
        held.asked_at = time.monotonic()
        work.spent.prepare += held.asked_at - started
        with self._lock:
            self.jobs[work] = held
            work.is_urgent = held.rank == HIGH or held.owed
            if work.part and work.part.expects_more:
                self._long[claim.lease.job_id] = held
            if self._unit and (work.part or claim.values):
                self._start(work, self._unit)
        return work

    def begin(self, unit: AnyUnit, load_seconds: float) -> list[Work]:
        """The jobs to run, now that their unit is borrowed."""
        for work, held in list(self.jobs.items()) if load_seconds else ():
            work.spent.load += load_seconds
            if not self._is_wanted(held):
                self.end(work, JobCancelled("cancelled", "It was cancelled while its unit loaded."))
        self._unit = unit
        for work in self.jobs:
            self._start(work, unit)
        return list(self.jobs)

    def finish(self) -> None:
        """Let go of the unit, which may be about to be evicted and loaded again."""
        # Where jobs end side by side, the last stages to reach Redis may not be the newest.
        is_known, self._unit = self._is_serial, None
        for held in self.jobs.values():
            self._limit(held, self._load_limit())
        self.show(Stages(reason=self._shown.reason), anyway=not is_known)

    def hand_back(
        self, work: Work, seconds: float = 0, activity: str = "", *, refund: bool = True, strike: bool = False
    ) -> None:
        self._post.opener.expect_again(self.jobs[work].claim)
        lease = self._drop(work).claim.lease
        self._leases.hand_back(lease, seconds, activity, refund=refund, strike=strike, spent=work.spent)
        self._tokens.discard(lease.token)

    def put_back(self, works: Sequence[Work]) -> None:
        # The newest first, since each goes to the head of its queue.
        for work in reversed(works):
            self.hand_back(work)

    def take(self, *, ahead: bool) -> Callable[[], Work | None] | None:
        with self._lock:
            if self._next is None and self._intake.takes_sweep():
                self._post.sweep()
            claim, self._next = self._next, None
            claim = claim or self._next_part(ahead=ahead)
            if claim is None and (taking := self._taking(ahead=ahead)):
                claim = self._leases.take_rider(taking)
            if claim is None:
                return None
            self._shown = DECODING_ONE if self._is_serial else self._shown
            passed_urgent = self._intake.took(PRIORITIES.index(claim.record.order.priority))
            open_input = self._reserve(claim, owed=passed_urgent)
        if claim.lease.part == 0:
            self._post.outcomes.tell_taken(claim)
        return open_input

    def report(self, work: Work, outputs: Sequence[Output[Any]], *, last: bool) -> dict[Work, Exception]:
        held, unit = self.jobs[work], self._unit
        streamed = [each for output in outputs for each in output.streamed]
        last = last and _is_whole_job(work) and not work.then
        if unit is None or (last and not streamed and not work.values):
            return {}  # Its outcome is next, and says it all.
        values = unit.dump([output.value for output in outputs])
        lease = held.claim.lease
        refusal = self._leases.report(
            lease, work.share * outputs[-1].progress, len(work.values), values, streamed, last=last
        )
        if refusal != "ended":
            return {work: error_for(refusal)} if refusal else {}
        with self._lock:
            parts = [part for part, each in self.jobs.items() if each.claim.lease.job_id == lease.job_id]
        return {part: error_for(refusal) for part in parts}

    def gather(self, work: Work) -> Sequence[Any] | None:
        if _is_whole_job(work):
            return work.values
        assert work.part
        assert self._unit
        lease, parts = self.jobs[work].claim.lease, Parts(self._post.redis)
        # A job's parts wait for each other and share batches, and its timings must not count that twice.
        work.spent.decode, work.spent.queue = work.device_seconds, 0 if lease.part else work.spent.queue
        work.part.finish()
        with self._lock:
            if len(self.jobs) == 1:
                # First, so that the job is never in its queue between two parts.
                self._next = self._next or self._next_part(ahead=False)
        count = parts.finish(lease, work.part.place, len(work.values), work.spent, work.device_seconds)
        if isinstance(count, str):
            raise error_for(count)
        values = []
        for dumped in parts.values(lease.job_id, count):
            if dumped is None:
                raise FleetError("unit_failed", "Redis has lost a finished part. Send the job again.")
            values += self._unit.load(dumped)
        return values if count else None

    def is_closing(self) -> bool:
        with self._lock:
            return self._intake.is_closing()

    def wants_device(self, unfinished: Sequence[Work]) -> bool:
        with self._lock:
            jobs = {work: held for work in unfinished if (held := self.jobs.get(work))}
            is_owed = not self._is_serial and any(
                held.owed and not work.device_seconds for work, held in jobs.items()
            )
            # With those that were taken since, which the board may still show as waiting.
            later = [held for work, held in self.jobs.items() if not work.device_seconds]
            ranks = [held.rank for held in (*jobs.values(), *later, *self._opening)]
            return bool(jobs) and not is_owed and self._intake.makes_way(ranks)

    def show(self, stages: Stages, *, anyway: bool = False) -> None:
        with self._lock:
            if anyway or vars(stages) != vars(self._shown):
                self._shown = stages
                Presence(self._post.redis).show_stages(self._post.worker.id, stages)

    def end(self, work: Work, outcome: Result | Exception | None, stages: Stages | None = None) -> None:
        claim = self.jobs[work].claim
        put_off = isinstance(outcome, Exception) and self._put_off(claim, outcome, work.spent)
        if work.part and not put_off and (outcome is not None or work.part.place != "middle"):
            self._post.opener.let_go(claim)
        self._drop(work)
        if work.then and isinstance(outcome, Result):
            costs = (work.share, work.spent, work.device_seconds)
            outcome = (
                None if self._leases.advance(claim.lease, work.then, outcome, *costs) else error_for("ended")
            )
        if outcome is None or put_off:
            self.show(stages or self._shown)
            self._tokens.discard(claim.lease.token)
            return
        self._shown = stages or self._shown
        # A rider that came with the commit would keep a sweep waiting.
        then = self._taking(ahead=False) if self._is_serial else None
        then = None if self._intake.has_sweep() else then
        rider = self._post.outcomes.end(claim, outcome, work.spent, work.device_seconds, stages, then)
        with self._lock:
            self._next = rider or self._next
            self._tokens.discard(claim.lease.token)

    def put_back_all(self) -> None:
        if claim := self._next:
            self._leases.hand_back(claim.lease)
        self.put_back(list(self.jobs))

    def _put_off(self, claim: Claim, error: Exception, spent: Timings | None = None) -> bool:
        if setback := setback_for(error, claim):
            if setback.strike:
                logger.warning("Job %s is %s, in %g s", claim.lease.job_id, setback.activity, setback.seconds)
            with self._lock:
                self._long.pop(claim.lease.job_id, None)
            self._leases.hand_back(
                claim.lease, setback.seconds, setback.activity, strike=setback.strike, spent=spent
            )
        return setback is not None

    def _next_part(self, *, ahead: bool) -> Claim | None:
        for job_id, long in sorted(self._long.items(), key=lambda each: each[1].rank):
            if not (self._takes_riders and self._intake.goes_on(long.rank, self._ranks(), ahead=ahead)):
                continue
            blank = self._post.new_lease(job_id, NEXT_PART, self._load_limit())
            if claim := self._leases.claim_next(blank, helpers_wanted=self._intake.has_idle_peer()):
                return claim
            del self._long[job_id]
            self._post.opener.let_go(long.claim)
        return None

    def _ranks(self) -> list[int]:
        with self._lock:
            return [held.rank for held in (*self.jobs.values(), *self._opening)]

    def _go_on_passing(self, held: Held) -> None:
        if time.monotonic() < held.asked_at + _ASK_SECONDS:
            return
        held.asked_at = time.monotonic()
        if not self._is_wanted(held):
            raise error_for("ended")
        with self._lock:
            if self._intake.is_closing() or (not held.owed and self._intake.makes_way([held.rank])):
                raise Postponed
            held.owed = False

    def _is_wanted(self, held: Held) -> bool:
        return Records(self._post.redis).state(held.claim.lease.job_id) not in (*ENDED, None)

    @property
    def _is_serial(self) -> bool:
        """A job is then taken as the last one ends, and decoded straight away."""
        return self._unit is not None and not self._unit.overlaps

    def _taking(self, *, ahead: bool) -> Taking | None:
        picks = self._intake.riders_from(self._ranks(), ahead=ahead) if self._takes_riders else []
        if not picks:
            return None
        queues = [queue for pick in picks for queue in queues_of(self._name, PRIORITIES[pick.rank])]
        # A call starts at once. Any other job gets its own limit once its input is open.
        limit = time_limit(self._settings) if self._is_serial and self._settings else self._load_limit()
        blank = self._post.new_lease(time_limit=limit)
        return Taking(self._name, queues, blank, DECODING_ONE if self._is_serial else None)

    def _drop(self, work: Work) -> Held:
        with self._lock:
            held = self.jobs.pop(work)
            if work.part and work.part.place in ("last", "beyond"):
                self._long.pop(held.claim.lease.job_id, None)
        held.files.close()
        return held

    def _other_unit(self, named: str) -> str | None:
        return find_unit(named, read_directory(self._post.redis, self._post.settings).units)

    def _start(self, work: Work, unit: AnyUnit) -> None:
        assert self._settings
        held = self.jobs[work]
        work.values = work.values or unit.load(held.claim.values)
        sound = min(work.part.seconds, PART_SECONDS) if work.part else None
        self._limit(held, time_limit(self._settings, sound, held.claim.lease.part * PART_SECONDS))

    def _load_limit(self) -> float | None:
        return (self._settings and self._settings.load_limit_seconds) or None

    def _limit(self, held: Held, seconds: float | None) -> None:
        timed = {"deadline": seconds and time.monotonic() + seconds, "time_limit": seconds}
        held.claim = replace(held.claim, lease=held.claim.lease.model_copy(update=timed))
        self._leases.update(held.claim.lease)


def _is_whole_job(work: Work) -> bool:
    return work.part is None or (work.part.number == 0 and work.part.place == "last")
