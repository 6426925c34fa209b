"""A run: the device's time with one unit, until it has no more jobs for it or must make way."""

import math
import threading
import time
from collections.abc import Callable, Iterable

from speechfleet.contract.status import ENDED
from speechfleet.store.jobs.records import Records
from speechfleet.worker.device.batcher import Batcher
from speechfleet.worker.device.batches import Batch
from speechfleet.worker.device.feeder import Feeder
from speechfleet.worker.device.services import ChildServices
from speechfleet.worker.device.tracking import Runner, TrackedPart
from speechfleet.worker.jobs.errors import error_for
from speechfleet.worker.jobs.messages import Preempt, Take
from speechfleet.worker.jobs.time_limits import part_limit

#: How often a run looks for new jobs, urgent ones and cancels, unless it is in a batch.
_LOOK_SECONDS = 0.1
#: A part that has been held for less is not worth asking whether its job is cancelled.
_YOUNG_SECONDS = 1


class Run:
    """`serve` and `next_riders` take the lock of `changed`, and all other methods are called with it."""

    def __init__(
        self,
        services: ChildServices,
        unit: str,
        batcher: Batcher,
        changed: threading.Condition,
        runners: Callable[[], list[Runner]],
    ) -> None:
        """`runners` gives those that may take riders now."""
        self._services, self._selector = services, services.selector
        self._changed, self._runners = changed, runners
        self.unit, self.time_limit = unit, part_limit(services.settings.units[unit])
        self.batcher, self.feeder = batcher, Feeder(unit, batcher, services.selector, self.time_limit)
        #: The parts that are preempted, and have not ended yet.
        self.leaving: set[TrackedPart] = set()
        self._is_preempted = False
        self._looked_at = time.monotonic()
        #: When the device's thread wakes by itself, if it sleeps.
        self._wakes_at = 0.0

    def serve(self, between_batches: Callable[[], None]) -> None:
        """The device's loop. One job's error touches no other, and a fault of the device is raised."""
        while batch := self._next_batch():
            between_batches()
            started = time.monotonic()
            try:
                answers = self.batcher.model.run([piece.input for piece in batch.pieces])
                if len(answers) != len(batch.pieces):
                    raise ValueError(f"the model gave {len(answers)} answers for {len(batch.pieces)} pieces")
            except Exception as error:
                with self._changed:
                    self.batcher.recover(batch, error, time.monotonic() - started)
            else:
                with self._changed:
                    self.batcher.answer(batch, answers, time.monotonic() - started)
                    self.feeder.ask_again()
            del batch  # Its pieces hold shared memory.

    def next_riders(self, count: int) -> Take | None:
        with self._changed:
            self._take_sweep()
            return self.feeder.next_riders(count)

    def join(self, part: TrackedPart) -> None:
        # After a crash, a job runs alone: it may be the cause.
        self.feeder.is_on &= part.info.tries == 1
        self.feeder.note_long_job(part)
        self.batcher.update(part)
        if self._is_preempted:
            self._preempt([part])

    def leave(self, part: TrackedPart) -> None:
        self.batcher.remove(part)
        self.leaving.discard(part)
        if not self.batcher.parts:
            self.feeder.ask_again()

    def advance(self) -> None:
        """After any change: take more jobs if there is room, and wake the device's thread if it has something to do."""
        self.feeder.feed(self._runners())
        if self._is_over or self._due_at < self._wakes_at:
            self._changed.notify_all()

    def stop_cancelled(self, parts: Iterable[TrackedPart]) -> None:
        jobs: dict[str, list[TrackedPart]] = {}
        for part in parts:
            jobs.setdefault(part.info.job_id, []).append(part)
        states = Records(self._services.redis).glance(jobs)
        for (job_id, own), (state, _) in zip(jobs.items(), states, strict=True):
            if state in (*ENDED, None):
                self.feeder.forget(job_id)
                for part in own:
                    self.batcher.stop(part, error_for("ended"))

    @property
    def _is_over(self) -> bool:
        return not (self.batcher.parts or self.feeder.asked)

    @property
    def _due_at(self) -> float:
        return self.batcher.due_at(expects_more=self.feeder.asked > 0)

    def _next_batch(self) -> Batch | None:
        with self._changed:
            while True:
                if time.monotonic() > self._looked_at + _LOOK_SECONDS:
                    self._look_around()
                self.feeder.feed(self._runners())
                if self._is_over:
                    return None
                due_at, now = self._due_at, time.monotonic()
                if due_at <= now and (batch := self.batcher.next_batch()):
                    self.feeder.feed(self._runners())
                    return batch
                self._wakes_at = min(now + _LOOK_SECONDS, due_at if due_at > now else math.inf)
                self._changed.wait(self._wakes_at - now)
                self._wakes_at = 0

    def _take_sweep(self) -> None:
        if self._selector.takes_sweep():
            self._services.sweep()

    def _look_around(self) -> None:
        selector, now = self._selector, time.monotonic()
        self._looked_at = now
        self.feeder.ask_again()
        self._take_sweep()
        parts = [part for part in self.batcher.parts if part.needs_device and not part.is_stopped]
        self.stop_cancelled(part for part in parts if now > part.taken_at + _YOUNG_SECONDS)
        has_turn = any(part.has_turn for part in parts)
        if parts and not has_turn and selector.is_preempted(+self.batcher.ranks):
            self._is_preempted, self.feeder.is_on = True, False
            self._preempt(parts)
        elif selector.is_closing():
            self._preempt(part for part in parts if not (part.has_run or part.info.has_begun))

    def _preempt(self, parts: Iterable[TrackedPart]) -> None:
        for part in parts:
            if not (part.is_preempted or part.is_stopped):
                part.is_preempted = True
                part.queued = [piece for piece in part.queued if piece.is_follow_up]
                self.leaving.add(part)
                self.batcher.update(part)
                part.runner.send(Preempt(part.info.token))
