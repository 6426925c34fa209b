"""A run: the loop that feeds batches to one unit's model, until the unit has no more jobs or is preempted."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from speechfleet.contract.status import ENDED
from speechfleet.store.jobs.records import Records
from speechfleet.worker.device.batcher import Batcher
from speechfleet.worker.device.batches import PieceBatch
from speechfleet.worker.device.feeder import Feeder
from speechfleet.worker.device.services import DeviceServices
from speechfleet.worker.device.tracking import RunnerHandle, TrackedPart
from speechfleet.worker.jobs.errors import refusal_error
from speechfleet.worker.jobs.messages import ClaimParts, Preempt
from speechfleet.worker.jobs.time_limits import part_limit

#: How often a run checks, between batches, for new jobs, more urgent jobs and cancels.
_POLL_SECONDS = 0.1
#: Only parts claimed longer ago than this are checked for a cancel, which spares Redis a read for each short job.
_CANCEL_CHECK_AGE_SECONDS = 1


class _Started(NamedTuple):
    """A batch on the device, with what `Model.start` returned for it and when."""

    batch: PieceBatch
    finish: Callable[[], Sequence[Any]]
    at: float


class Run:
    """One unit's time on the device: the loop that runs batches, and checks for new jobs, cancels and preemption.

    `serve` and `next_riders` take the dispatcher's lock, `changed`. Callers of the other methods must hold it.
    """

    def __init__(
        self,
        services: DeviceServices,
        unit: str,
        batcher: Batcher,
        changed: threading.Condition,
        runners: Callable[[], list[RunnerHandle]],
    ) -> None:
        """`runners` returns the runners that may claim riders at the moment."""
        self._services, self._selector = services, services.selector
        self._changed, self._runners = changed, runners
        self.unit, self.batcher = unit, batcher
        self.time_limit = part_limit(services.settings.units[unit])
        self.feeder = Feeder(unit, batcher, services.selector, self.time_limit)
        #: The parts that have been preempted, and have not ended yet.
        self.preempted: set[TrackedPart] = set()
        self._is_preempted = False
        self._polled_at = self._finished_at = time.monotonic()
        #: When the device's thread will wake from its wait without a notification. Zero while it isn't waiting.
        self._wakes_at = 0.0

    def serve(self, between_batches: Callable[[], None]) -> None:
        """Run batches until the run is over. A job's error fails only that job, and a device error is raised."""
        started: deque[_Started] = deque()
        try:
            while (batch := self._overlapping_batch() if started else self._next_batch()) or started:
                if batch:
                    between_batches()
                    started += self._start(batch)
                if not batch or len(started) > 1:
                    self._finish(started.popleft())
        finally:
            with self._changed:
                for each in started:
                    self.batcher.requeue(each.batch)

    def next_riders(self, count: int) -> ClaimParts | None:
        with self._changed:
            self._sweep_if_due()
            return self.feeder.next_riders(count)

    def join(self, part: TrackedPart) -> None:
        if part.info.tries != 1:
            # This part is being retried and may have caused a crash, so claim no other jobs that it could take down.
            self.feeder.is_enabled = False
        self.feeder.note_long_job(part)
        self.batcher.update(part)
        if self._is_preempted:
            self._preempt([part])

    def leave(self, part: TrackedPart) -> None:
        self.batcher.remove(part)
        self.preempted.discard(part)
        if not self.batcher.parts:
            self.feeder.recheck_queues()

    def advance(self) -> None:
        """React to a runner's message: claim more parts if there is room, and wake the device's thread if need be."""
        self.feeder.feed(self._runners())
        if self._is_over or self._due_at < self._wakes_at:
            self._changed.notify_all()

    def stop_cancelled(self, parts: Iterable[TrackedPart]) -> None:
        """Stop those of `parts` whose jobs have been cancelled, deleted or ended elsewhere."""
        jobs: dict[str, list[TrackedPart]] = {}
        for part in parts:
            jobs.setdefault(part.info.job_id, []).append(part)
        states = Records(self._services.redis).read_states(jobs)
        for (job_id, own), (state, _) in zip(jobs.items(), states, strict=True):
            if state in (*ENDED, None):
                self.feeder.forget(job_id)
                for part in own:
                    self.batcher.stop(part, refusal_error("ended"))

    @property
    def _is_over(self) -> bool:
        return not (self.batcher.parts or self.feeder.requested_parts)

    @property
    def _due_at(self) -> float:
        return self.batcher.due_at(expects_more=self.feeder.requested_parts > 0)

    def _next_batch(self) -> PieceBatch | None:
        """Wait until a batch is due. Returns None when the run is over."""
        with self._changed:
            while True:
                self._poll_if_due()
                self.feeder.feed(self._runners())
                if self._is_over:
                    return None
                due_at, now = self._due_at, time.monotonic()
                if due_at <= now and (batch := self.batcher.next_batch()):
                    self.feeder.feed(self._runners())  # The following batch is prepared while this one runs.
                    return batch
                self._wakes_at = min(now + _POLL_SECONDS, due_at if due_at > now else math.inf)
                self._changed.wait(self._wakes_at - now)
                self._wakes_at = 0

    def _overlapping_batch(self) -> PieceBatch | None:
        """A batch to start before the last one is finished. Only a full one is worth delaying that one's answers."""
        if not self.batcher.model.overlaps_batches:
            return None
        with self._changed:
            self._poll_if_due()
            batch = self.batcher.next_batch() if self.batcher.queued_weight >= self.batcher.budget else None
            self.feeder.feed(self._runners())
            return batch

    def _start(self, batch: PieceBatch) -> list[_Started]:
        """Start a batch. Returns it, or nothing if that failed."""
        now = time.monotonic()
        try:
            return [_Started(batch, self.batcher.model.start([piece.input for piece in batch.pieces]), now)]
        except Exception as error:
            with self._changed:
                self.batcher.recover(batch, error, time.monotonic() - now)
            return []

    def _finish(self, started: _Started) -> None:
        batch = started.batch
        # Time in which two batches overlap counts only for the earlier one.
        since = max(started.at, self._finished_at)
        try:
            answers = started.finish()
            if len(answers) != len(batch.pieces):
                raise ValueError(f"the model gave {len(answers)} answers for {len(batch.pieces)} pieces")
        except Exception as error:
            with self._changed:
                self.batcher.recover(batch, error, time.monotonic() - since)
        else:
            with self._changed:
                self.batcher.answer(batch, answers, time.monotonic() - since)
                self.feeder.recheck_queues()
        self._finished_at = time.monotonic()

    def _sweep_if_due(self) -> None:
        if self._selector.claim_sweep():
            self._services.sweep()

    def _poll_if_due(self) -> None:
        """Act on what has changed in Redis: new jobs, a sweep tick, cancels, more urgent jobs, or a shutdown."""
        now = time.monotonic()
        if now <= self._polled_at + _POLL_SECONDS:
            return
        self._polled_at = now
        self.feeder.recheck_queues()
        self._sweep_if_due()
        parts = [part for part in self.batcher.parts if part.needs_device and not part.is_stopped]
        self.stop_cancelled(part for part in parts if now > part.claimed_at + _CANCEL_CHECK_AGE_SECONDS)
        may_preempt = parts and not any(part.outranks_high for part in parts)
        if may_preempt and self._selector.is_preempted(self.batcher.active_ranks):
            self._is_preempted = True
            self.feeder.is_enabled = False
            self._preempt(parts)
        elif self._selector.is_closing():
            self._preempt(part for part in parts if not part.has_begun)

    def _preempt(self, parts: Iterable[TrackedPart]) -> None:
        for part in parts:
            if not (part.is_preempted or part.is_stopped):
                part.is_preempted = True
                part.queued = [piece for piece in part.queued if piece.is_follow_up]
                self.preempted.add(part)
                self.batcher.update(part)
                part.runner.send(Preempt(part.info.token))
