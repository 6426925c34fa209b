"""The parts that a child has leased during one run of a unit: opening them, ending them, and putting them back."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from speechfleet.contract.errors import JobCancelled
from speechfleet.contract.limits import PART_SECONDS
from speechfleet.contract.names import find_unit
from speechfleet.contract.requests import TranscribeRequest
from speechfleet.contract.results import JobWarning, Result, Transcript
from speechfleet.contract.status import ENDED, Stages
from speechfleet.scheduler.arbiter import HIGH
from speechfleet.scheduler.batching import BatchSize
from speechfleet.store.fleet.config import read_config
from speechfleet.store.fleet.presence import Presence
from speechfleet.store.jobs.leases import Claim
from speechfleet.store.jobs.parts import Parts
from speechfleet.store.jobs.records import Records
from speechfleet.worker.jobs.errors import needing_extra
from speechfleet.worker.jobs.models import mixed_models, model_label
from speechfleet.worker.jobs.progress import finish_part, is_whole_job, load_values, save_outputs
from speechfleet.worker.jobs.retry_policy import error_for, retry_later
from speechfleet.worker.jobs.riders import Riders, rank_of
from speechfleet.worker.jobs.services import ChildServices
from speechfleet.worker.jobs.time_limits import load_limit, time_limit, with_limit
from speechfleet.worker.runner.serial import DECODING_ONE
from speechfleet.worker.runner.work import Postponed, Work
from speechfleet.worker.units.base import AnyUnit, Finalized, Output

#: How often a part that is still skipping to its place in a recording asks whether to go on.
_ASK_SECONDS = 0.5


@dataclass(eq=False)
class ActivePart:
    claim: Claim
    #: Its open input.
    files: ExitStack
    #: It was taken on its priority's turn, ahead of urgent jobs, so it gets one batch before it can be preempted.
    has_turn: bool
    asked_at: float = 0

    @property
    def rank(self) -> int:
        return rank_of(self.claim)


class ActiveJobs:
    """The stage runner's `JobSource`, on Redis."""

    def __init__(self, services: ChildServices, name: str, batch_size: BatchSize) -> None:
        self._services, self._leases, self._selector = services, services.leases, services.selector
        self._name, self._settings = name, services.settings.units.get(name)
        self.batch_size = batch_size
        self.parts: dict[Work, ActivePart] = {}
        self._unit: AnyUnit | None = None
        self._model = ""
        self._riders = Riders(services, name)
        self._shown = Stages()
        #: The parts that are leased and whose input is not yet open.
        self._opening: set[ActivePart] = set()
        #: Each lease's token, from its claim until the part is put back or the outcome is committed.
        self._tokens: set[str] = set()
        # The runner's threads share all of the above, and the selector.
        self._lock = threading.RLock()

    def add(self, claim: Claim) -> Work | None:
        """Check the run's first job and open its input. None if that ended it, or sent it to another unit's queue."""
        return self._reserve(claim, has_turn=True)()

    def tokens(self) -> set[str]:
        with self._lock:
            return self._tokens | ({self._riders.claimed.lease.token} if self._riders.claimed else set())

    def begin(self, unit: AnyUnit, load_seconds: float) -> list[Work]:
        """The parts to run, now that their unit is borrowed."""
        for work, part in list(self.parts.items()) if load_seconds else ():
            work.spent.load += load_seconds
            if not self._is_wanted(part):
                self.end(work, JobCancelled("cancelled", "It was cancelled while its unit loaded."))
        assert self._settings
        self._unit, self._model = unit, model_label(self._settings)
        for work in self.parts:
            self._start(work, unit)
        return list(self.parts)

    def release_unit(self) -> None:
        """End the run.

        The parts go back under the load's time limit, since the unit may be evicted and loaded again.
        """
        # Where jobs end side by side, the last stages to reach Redis may not be the newest.
        is_current, self._unit = self._is_serial, None
        for part in self.parts.values():
            part.claim = with_limit(part.claim, load_limit(self._settings), self._leases)
        self.show(Stages(reason=self._shown.reason), anyway=not is_current)

    def put_back(
        self,
        work: Work,
        seconds: float = 0,
        activity: str = "",
        *,
        refund: bool = True,
        backoff: bool = False,
    ) -> None:
        """As `Leases.put_back`."""
        self._services.opener.keep_input(self.parts[work].claim)
        lease = self._drop(work).claim.lease
        self._leases.put_back(
            lease,
            seconds,
            activity,
            refund=refund,
            backoff=backoff,
            spent=work.spent,
            device_seconds=work.device_seconds,
        )
        self._tokens.discard(lease.token)

    def put_back_all(self) -> None:
        if claim := self._riders.claimed:
            self._leases.put_back(claim.lease)
        self.put_back_many(list(self.parts))

    # The methods of `JobSource`.

    def put_back_many(self, works: Sequence[Work]) -> None:
        # The newest first, since each goes to the head of its queue.
        for work in reversed(works):
            self.put_back(work)

    def take(self, *, ahead: bool) -> Callable[[], Work | None] | None:
        with self._lock:
            if (claim := self._riders.take(self._ranks(), ahead=ahead, is_serial=self._is_serial)) is None:
                return None
            self._shown = DECODING_ONE if self._is_serial else self._shown
            open_input = self._reserve(claim, has_turn=self._selector.took(rank_of(claim)))
        if claim.lease.part == 0:
            self._services.outcomes.note_rider(claim)
        return open_input

    def report(self, work: Work, outputs: Sequence[Output[Any]], *, last: bool) -> dict[Work, Exception]:
        lease, unit = self.parts[work].claim.lease, self._unit
        refusal = (
            save_outputs(self._leases, lease, unit, self._model, work, outputs, last=last) if unit else None
        )
        if refusal != "ended":
            return {work: error_for(refusal)} if refusal else {}
        with self._lock:
            same_job = [each for each, part in self.parts.items() if part.claim.lease.job_id == lease.job_id]
        return {each: error_for(refusal) for each in same_job}

    def gather(self, work: Work) -> Sequence[Any] | None:
        if is_whole_job(work):
            return work.values
        assert work.part
        assert self._unit
        work.part.finish()
        with self._lock:
            if len(self.parts) == 1:
                # The next part is claimed before this one closes, so that the job never returns to its queue between
                # parts.
                self._riders.claimed = self._riders.claimed or self._riders.next_part(
                    self._ranks(), ahead=False
                )
        return finish_part(Parts(self._services.redis), self.parts[work].claim.lease, self._unit, work)

    def is_closing(self) -> bool:
        with self._lock:
            return self._selector.is_closing()

    def wants_device(self, unfinished: Sequence[Work]) -> bool:
        with self._lock:
            parts = {work: part for work in unfinished if (part := self.parts.get(work))}
            has_turn = not self._is_serial and any(
                part.has_turn and not work.device_seconds for work, part in parts.items()
            )
            # Jobs that were taken since are included, because the last poll of demand may still count them as waiting.
            later = [part for work, part in self.parts.items() if not work.device_seconds]
            ranks = [part.rank for part in (*parts.values(), *later, *self._opening)]
            return bool(parts) and not has_turn and self._selector.is_preempted(ranks)

    def show(self, stages: Stages, *, anyway: bool = False) -> None:
        with self._lock:
            if anyway or vars(stages) != vars(self._shown):
                self._shown = stages
                Presence(self._services.redis).show_stages(self._services.worker.id, stages)

    def end(self, work: Work, outcome: Finalized | Exception | None, stages: Stages | None = None) -> None:
        claim = self.parts[work].claim
        if not (outcome is None or isinstance(outcome, Exception) or not work.ends_step):
            outcome = _redacted(work, self._with_model_warnings(claim, work, outcome))
        if callable(outcome):
            self._services.background.finish(claim, work, outcome, self.parts[work].files.pop_all())
            outcome = None
        is_retried = isinstance(outcome, Exception) and self._retry_later(claim, outcome, work)
        if work.part and not is_retried and (outcome is not None or work.part.place != "middle"):
            self._services.opener.close_input(claim)
        self._drop(work)
        if work.next_unit and isinstance(outcome, Result):
            outcome = self._services.outcomes.pass_on(claim, work, outcome)
        if outcome is None or is_retried:
            self.show(stages or self._shown)
            self._tokens.discard(claim.lease.token)
            return
        self._shown = stages or self._shown
        # A serial unit's next job is claimed by the commit's own script, unless that would keep a sweep waiting.
        request = (
            self._riders.request(self._ranks(), ahead=False, is_serial=True) if self._is_serial else None
        )
        request = None if self._selector.has_sweep() else request
        rider = self._services.outcomes.end(claim, outcome, work.spent, work.device_seconds, stages, request)
        with self._lock:
            self._riders.claimed = rider or self._riders.claimed
            self._tokens.discard(claim.lease.token)

    def _reserve(self, claim: Claim, *, has_turn: bool) -> Callable[[], Work | None]:
        def open_input() -> Work | None:
            work = self._open(part)
            with self._lock:
                self._opening.discard(part)
                self._tokens -= set() if work else {claim.lease.token}
            return work

        with self._lock:
            self._opening.add(part := ActivePart(claim, ExitStack(), has_turn))
            self._tokens.add(claim.lease.token)
        return open_input

    def _open(self, part: ActivePart) -> Work | None:
        services, claim, record, started = self._services, part.claim, part.claim.record, time.monotonic()
        if record.state in ENDED:
            services.outcomes.publish_stored(claim)
            return None
        if not find_unit(record.unit, [self._name]) and (
            unit := find_unit(record.unit, read_config(services.redis, services.settings).units)
        ):
            self._leases.put_back(claim.lease, unit=unit)
            return None
        # After a crash, a job runs alone: it may be the cause.
        self._riders.are_allowed &= claim.tries == 1
        try:
            work = services.opener.open(claim, self._name, part.files, partial(self._while_skipping, part))
        except Exception as error:
            part.files.close()
            if not self._retry_later(claim, error):
                services.outcomes.end(claim, error)
            return None
        part.asked_at = time.monotonic()
        work.spent.prepare += part.asked_at - started
        with self._lock:
            self.parts[work] = part
            work.is_urgent = part.rank == HIGH or part.has_turn
            if work.part and work.part.expects_more:
                self._riders.long_jobs[claim.lease.job_id] = claim
            if self._unit and (claim.values or not self._is_serial):
                self._start(work, self._unit)
        return work

    def _start(self, work: Work, unit: AnyUnit) -> None:
        """Restore what an earlier try decoded, and start the part's own time limit."""
        assert self._settings
        part = self.parts[work]
        work.values = work.values or load_values(unit, work, part.claim.values)
        sound = min(work.part.seconds, PART_SECONDS) if work.part else None
        seconds = time_limit(self._settings, sound, part.claim.lease.part * PART_SECONDS)
        part.claim = with_limit(part.claim, seconds, self._leases)

    def _drop(self, work: Work) -> ActivePart:
        with self._lock:
            part = self.parts.pop(work)
            if work.part and work.part.place in ("last", "beyond"):
                self._riders.long_jobs.pop(part.claim.lease.job_id, None)
        part.files.close()
        return part

    def _retry_later(self, claim: Claim, error: Exception, work: Work | None = None) -> bool:
        # Under the lock, so that no thread claims the part again before its job has left `long_jobs`.
        with self._lock:
            if is_retried := retry_later(self._leases, claim, error, work):
                self._riders.long_jobs.pop(claim.lease.job_id, None)
        return is_retried

    def _with_model_warnings(self, claim: Claim, work: Work, outcome: Finalized) -> Finalized:
        if is_whole_job(work) and not (claim.values or claim.record.has_advanced):
            return outcome  # No other worker had a share in it.
        warnings = mixed_models(Records(self._services.redis), claim.lease.job_id, self._name, self._model)
        return (lambda: _warned(outcome(), warnings)) if callable(outcome) else _warned(outcome, warnings)

    def _while_skipping(self, part: ActivePart) -> None:
        """Called while the audio before a part is skipped. Raises if the job was cancelled or is preempted."""
        if time.monotonic() < part.asked_at + _ASK_SECONDS:
            return
        part.asked_at = time.monotonic()
        if not self._is_wanted(part):
            raise error_for("ended")
        with self._lock:
            if self._selector.is_closing() or (
                not part.has_turn and self._selector.is_preempted([part.rank])
            ):
                raise Postponed
            part.has_turn = False

    def _is_wanted(self, part: ActivePart) -> bool:
        return Records(self._services.redis).state(part.claim.lease.job_id) not in (*ENDED, None)

    def _ranks(self) -> list[int]:
        with self._lock:
            return [part.rank for part in (*self.parts.values(), *self._opening)]

    @property
    def _is_serial(self) -> bool:
        """Whether the unit runs one job at a time, and takes the next as the last one ends."""
        return self._unit is not None and not self._unit.overlaps


def _warned(result: Result, warnings: Sequence[JobWarning]) -> Result:
    return result.model_copy(update={"warnings": [*result.warnings, *warnings]})


def _redacted(work: Work, outcome: Finalized) -> Finalized | Exception:
    if not (isinstance(work.request, TranscribeRequest) and work.request.redact):
        return outcome
    try:
        with needing_extra():
            from speechfleet.worker.text.redaction.transcripts import redact
        assert isinstance(outcome, Transcript)
        return redact(outcome, work.request.redact)
    except Exception as error:
        return error
