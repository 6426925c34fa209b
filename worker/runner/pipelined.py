"""Running many jobs at once. The device's thread only decodes, and host threads do all else beside it."""

import threading
import time
from collections.abc import Sequence

from speechfleet.contract.settings import ArbiterSettings
from speechfleet.worker.residency.faults import is_out_of_memory
from speechfleet.worker.runner.batches import Batch, fill_batch
from speechfleet.worker.runner.host import HostSteps
from speechfleet.worker.runner.steps import own_error
from speechfleet.worker.runner.work import JobSource, Work
from speechfleet.worker.units.base import AnyUnit

#: How long prepared pieces wait for more, so that a slow download or a long silence doesn't idle the device.
_FILL_SECONDS = 0.5
#: After a batch, the device waits this share of the batch's time to learn whether its jobs are cancelled or preempted.
#: That is enough after a long batch, and one more short batch does no harm.
_ANSWER_SHARE = 0.01


class PipelinedRun:
    """The device's thread. It shares the jobs with `HostSteps` under one lock, which no step holds while it works."""

    def __init__(
        self, unit: AnyUnit, works: Sequence[Work], source: JobSource, settings: ArbiterSettings, threads: int
    ) -> None:
        self._unit, self._source, self._burst = unit, source, settings.decode_burst
        self._changed = threading.Condition()
        self._host = HostSteps(unit, works, source, settings, threads, self._changed)
        self._answer_by = 0.0

    def run(self) -> None:
        try:
            while batch := self._next_batch():
                self._decode(batch)
        finally:
            self._host.finish()

    def _next_batch(self) -> Batch | None:
        host = self._host
        with self._changed:
            host.start_steps()
            while not host.is_over:
                due, now = self._batch_due(), time.monotonic()
                if due is not None and due <= now:
                    return self._fill(now)
                self._changed.wait(None if due is None else due - now)
        return None

    def _batch_due(self) -> float | None:
        """When to begin a batch, if nothing changes before then."""
        jobs = self._host.jobs
        ready = [piece for job in jobs for piece in job.ready]
        if not ready or any(0 < self._burst <= job.unreported_batches for job in jobs):
            return None
        due = self._answer_by if self._host.owes_answer else 0
        is_full = sum(piece.weight for piece in ready) > self._host.budget
        if is_full or not self._host.is_preparing or any(piece.is_awaited for piece in ready):
            return due
        return max(due, min(piece.ready_at for piece in ready) + _FILL_SECONDS)

    def _fill(self, now: float) -> Batch:
        batch = fill_batch(self._host.jobs, self._host.budget, pads=self._unit.pads)
        for job in batch.jobs:
            if not job.has_begun:
                job.has_begun = True
                job.work.spent.queue += now - job.batch[0].ready_at
        self._host.start_steps()
        return batch

    def _decode(self, batch: Batch) -> None:
        pieces, started = batch.pieces, time.monotonic()
        try:
            decoded = dict(zip(pieces, self._unit.decode([piece.content for piece in pieces]), strict=True))
        except Exception as error:
            self._recover(batch, error, time.monotonic() - started)
            return
        seconds = (now := time.monotonic()) - started
        self._answer_by = now + _ANSWER_SHARE * seconds
        with self._changed:
            if batch.weight and (most := self._unit.batch_size) > 1:
                self._source.batch_size = self._source.batch_size.after_batch(
                    batch.weight, seconds, most, is_full=batch.is_full
                )
            for job in batch.jobs:
                job.work.spent.decode += seconds
                job.work.device_seconds += seconds * len(job.batch) / len(pieces)
                if not job.error:
                    job.decoded |= {piece.number: decoded[piece] for piece in job.batch}
                    job.unreported_batches += job.reported in job.decoded
                job.batch = []
            self._host.after_batch(may_preempt=bool(batch.weight))

    def _recover(self, batch: Batch, error: Exception, seconds: float) -> None:
        """After a failed batch: try half as much, or each job alone, until only the cause is left."""
        halve = is_out_of_memory(error) and sum(piece.weight > 0 for piece in batch.pieces) > 1
        if not halve:
            own_error(error, [job.work for job in batch.jobs])
        with self._changed:
            if halve:
                self._source.batch_size = self._source.batch_size.after_out_of_memory(batch.weight)
            for job in batch.jobs:
                job.work.spent.decode += seconds
                if not halve and len(batch.jobs) == 1:
                    job.fail(error)
                elif not job.error:
                    job.alone |= not halve
                    job.ready = sorted(job.batch + job.ready, key=lambda piece: piece.number)
                job.batch = []
            self._host.after_batch(may_preempt=False)
