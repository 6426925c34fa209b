"""Running jobs that join and leave the device between its steps, as a chat model's answers do.

The device's thread only steps. Another thread talks to the source meanwhile, in one exchange at a time.
"""

import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from speechfleet.contract.status import Stages
from speechfleet.scheduler.stages import BETWEEN_STEPS
from speechfleet.worker.residency.faults import is_out_of_memory
from speechfleet.worker.runner.steps import finalize, own_error, report
from speechfleet.worker.runner.work import JobSource, Work
from speechfleet.worker.units.base import AnyUnit, Live, Output

#: How often the source is asked for riders while there is nothing to report.
_ASK_SECONDS = 0.1


@dataclass(eq=False)
class _Job:
    work: Work
    #: None if an earlier run has decoded it all.
    piece: Live[Any] | None
    weight: int = 0
    error: Exception | None = None

    @property
    def is_over(self) -> bool:
        return bool(self.error) or self.piece is None or self.piece.is_done


@dataclass
class _Exchange:
    """What the source is told. The last two fields are its answer."""

    outputs: dict[_Job, list[Output[Any]]]
    ending: list[_Job]
    leaving: list[_Job]
    running: list[_Job]
    #: The weight that riders may add.
    room: int
    riders: list[_Job] = field(default_factory=list)
    is_preempted: bool = False


class SteppedRun:
    def __init__(self, unit: AnyUnit, works: Sequence[Work], source: JobSource) -> None:
        self._unit, self._source = unit, source
        self._jobs = [self._prepare(work) for work in works]
        #: Those that go back to their queue: they don't fit, or were in a step that failed.
        self._leaving: list[_Job] = []
        #: Set from then until a job has ended. No rider is taken meanwhile.
        self._is_shrunk = False
        self._pending: Future[_Exchange] | None = None
        self._asked_at = -_ASK_SECONDS

    def run(self) -> None:
        try:
            while self._settle():
                self._step()
        finally:
            self._unit.decode([])
            if self._pending:
                self._pending.result()

    @property
    def _budget(self) -> int:
        return self._source.batch_size.size(self._unit.batch_size)

    def _settle(self) -> bool:
        """Take the last exchange's answer and begin the next. It waits only while there is nothing to step."""
        while True:
            if self._pending and (self._pending.done() or all(job.is_over for job in self._jobs)):
                exchange, self._pending = self._pending.result(), None
                self._jobs += exchange.riders
                if exchange.is_preempted:
                    self._talk(self._news(room=0), may_preempt=False)
                    return False
            if not self._pending and self._has_news():
                room = self._budget - sum(job.weight for job in self._jobs if not job.is_over)
                self._is_shrunk &= not any(job.is_over for job in self._jobs)
                news = self._news(0 if self._is_shrunk else room)
                self._pending = _host().submit(self._talk, news, may_preempt=True)
            if not all(job.is_over for job in self._jobs):
                return True
            if not self._pending:
                return False

    def _has_news(self) -> bool:
        is_due = bool(self._jobs) and time.monotonic() > self._asked_at + _ASK_SECONDS
        return is_due or any(job.is_over or (job.piece and job.piece.outputs) for job in self._jobs)

    def _news(self, room: int) -> _Exchange:
        outputs = {}
        for job in (*self._jobs, *self._leaving):
            if job.piece and job.piece.outputs:
                outputs[job], job.piece.outputs = job.piece.outputs, []
        ending = [job for job in self._jobs if job.is_over]
        self._jobs = [job for job in self._jobs if job not in ending]
        leaving, self._leaving, self._asked_at = self._leaving, [], time.monotonic()
        return _Exchange(outputs, ending, leaving, list(self._jobs), room)

    def _step(self) -> None:
        jobs = [job for job in self._jobs if not job.is_over]
        # A rider's weight is known only once it is taken.
        while (weight := sum(job.weight for job in jobs)) > self._unit.batch_size and len(jobs) > 1:
            self._put_back([jobs.pop()])
        started = time.monotonic()
        try:
            self._unit.decode([job.piece for job in jobs])
        except Exception as error:
            self._recover(jobs, weight, error)
        else:
            is_full = weight >= self._budget and any(job.is_over for job in jobs)
            self._source.batch_size = self._source.batch_size.after_batch(
                max(1, weight), time.monotonic() - started, self._unit.batch_size, is_full=is_full
            )
        for job in jobs:
            job.work.spent.decode += (seconds := time.monotonic() - started)
            job.work.device_seconds += seconds / len(jobs)

    def _recover(self, jobs: list[_Job], weight: int, error: Exception) -> None:
        """Put the newer half back, until the cause is alone."""
        if is_out_of_memory(error) and len(jobs) > 1:
            self._source.batch_size = self._source.batch_size.after_out_of_memory(weight)
        else:
            own_error(error, [job.work for job in jobs])
        if len(jobs) == 1:
            jobs[0].error = error
            return
        self._put_back(jobs[len(jobs) // 2 :])

    def _put_back(self, leaving: list[_Job]) -> None:
        self._jobs = [job for job in self._jobs if job not in leaving]
        self._leaving, self._is_shrunk = leaving + self._leaving, True

    def _talk(self, exchange: _Exchange, *, may_preempt: bool) -> _Exchange:
        source, running = self._source, exchange.running
        for job, outputs in exchange.outputs.items():
            if not job.error:
                refusal = report(source, job.work, outputs, last=job in exchange.ending).get(job.work)
                job.error = job.error or refusal
        stages = Stages(decoding=len(running), reason=BETWEEN_STEPS)
        for job in exchange.ending:
            source.end(job.work, job.error or finalize(self._unit, source, job.work), stages)
        if exchange.leaving:
            source.put_back_many([job.work for job in exchange.leaving])
        while exchange.room > 0 and (open_rider := source.take(ahead=bool(running or exchange.riders))):
            if work := open_rider():
                exchange.riders.append(job := self._prepare(work))
                exchange.room -= job.weight
        source.show(Stages(decoding=len(running) + len(exchange.riders), reason=BETWEEN_STEPS))
        # Only after an output, so that a job which is preempted again and again still gets on.
        if may_preempt and any(job in exchange.outputs and not job.error for job in running):
            exchange.is_preempted = source.wants_device([job.work for job in running])
        return exchange

    def _prepare(self, work: Work) -> _Job:
        started = time.monotonic()
        try:
            piece = next(self._unit.prepare(work.request, work.part, tuple(work.values)), None)
        except Exception as error:
            return _Job(work, None, error=own_error(error, [work]))
        work.spent.prepare += time.monotonic() - started
        return _Job(work, piece, self._unit.weight(piece) if piece else 0)


@cache
def _host() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "exchanges")
