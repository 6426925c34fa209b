"""The stage runner: it drives every kind through prepare, decode and finalize, for several jobs at once.

The calling thread is the device's. While it decodes, one more thread takes riders, prepares and finalizes.
"""

import itertools
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from typing import Any

from speechfleet.contract.errors import JobCancelled
from speechfleet.contract.results import Result
from speechfleet.contract.settings import ArbiterSettings
from speechfleet.contract.status import Stages
from speechfleet.scheduler.stages import Pending, next_step
from speechfleet.worker.residency.faults import is_out_of_memory, is_sticky
from speechfleet.worker.units.base import AnyUnit, Live, Output
from speechfleet.worker.work import Desk, Postponed, Work

#: How long prepared pieces wait for more, so that a slow download or a long silence doesn't idle the device.
_FILL_SECONDS = 0.5
#: Pieces that need no model take no place in a batch, but the buffer is bounded for them too.
_MOST_READY = 256


@dataclass(eq=False)
class _Job:
    work: Work
    #: None once the last piece is prepared.
    pieces: Generator[Any, None, None] | None
    ready: deque[Any] = field(default_factory=deque)
    batch: list[Any] = field(default_factory=list)
    ready_since: float | None = None
    done_since: float | None = None
    error: Exception | None = None
    #: A thread is preparing or finalizing it.
    busy: bool = False
    #: It was in a batch that failed, and must show on its own whether it was the cause.
    alone: bool = False

    @property
    def is_done(self) -> bool:
        return not self.batch and (self.error is not None or (self.pieces is None and not self.ready))

    @property
    def stage(self) -> str:
        return (
            "finalizing"
            if self.is_done
            else "decoding"
            if self.batch
            else "ready"
            if self.ready
            else "preparing"
        )


def run(unit: AnyUnit, works: Sequence[Work], desk: Desk, settings: ArbiterSettings) -> None:
    """Run these jobs and the riders that `desk` gives, until there are no more or it calls for the device.

    One job's error never touches another. A fault of the device is raised, and marks the jobs that met it.
    """
    state = _Run(unit, works, desk, settings)
    helper = _helper_thread().submit(state.serve, on_device=False) if unit.overlaps else None
    try:
        state.serve(on_device=True)
    finally:
        fault = helper and helper.exception()
        state.close()
    if fault:
        raise fault


@cache
def _helper_thread() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "stages")


@lru_cache(maxsize=256)
def _stages_of(reason: str | None, *stages: str) -> Stages:
    return Stages(reason=reason, **Counter(stages))


class _Run:
    """A step runs outside the lock, and takes it to write down what it did."""

    def __init__(self, unit: AnyUnit, works: Sequence[Work], desk: Desk, settings: ArbiterSettings) -> None:
        self._unit, self._desk, self._settings = unit, desk, settings
        self._changed = threading.Condition()
        self._jobs = [self._begin(work) for work in works]
        #: The places in a batch that the ready pieces would take.
        self._weight = 0
        self._preparing = self._decoding = self._over = False
        #: The desk is asked again only after it has given a rider, or after a batch.
        self._may_take = True
        self._preparable_since: float | None = None
        self._burst = 0
        self._reason: str | None = None

    def serve(self, *, on_device: bool) -> None:
        try:
            while step := self._await_step(on_device):
                step()
        finally:
            self._stop()

    def close(self) -> None:
        for job in self._jobs:
            if job.pieces is not None:
                job.pieces.close()
        self._jobs.clear()

    def _stop(self) -> None:
        with self._changed:
            self._over = True
            self._changed.notify_all()

    def _begin(self, work: Work) -> _Job:
        def pieces() -> Generator[Any, None, None]:
            yield from self._unit.prepare(work.request, work.part, tuple(work.values))

        work.suspect = False
        return _Job(work, pieces())

    def _await_step(self, on_device: bool) -> Callable[[], None] | None:
        with self._changed:
            # The other thread sleeps until told that a step has ended. It wakes once this one has chosen.
            self._changed.notify_all()
            while not self._over and (self._jobs or self._preparing or self._may_take):
                now = time.monotonic()
                if step := self._choose(on_device, now):
                    self._changed.notify_all()
                    return step
                self._desk.show(self._stages())
                fill_by = self._fill_deadline() if on_device else None
                self._changed.wait(None if fill_by is None else fill_by - now)
        return None

    def _choose(self, on_device: bool, now: float) -> Callable[[], None] | None:
        size = self._desk.batch_size.size(self._unit.batch_size)
        prepare = self._prepare_step(size)
        self._preparable_since = (self._preparable_since or now) if prepare else None
        done = next((job for job in self._jobs if job.is_done and not job.busy), None)
        if done:
            done.done_since = done.done_since or now
        fill_by = self._fill_deadline() if on_device else None
        can_decode = fill_by is not None and (now >= fill_by or not (prepare or self._preparing))
        can_decode |= on_device and any(
            job.ready and self._unit.is_awaited(job.ready[0]) for job in self._jobs
        )
        if fill_by is not None and not can_decode and self._unit.overlaps:
            prepare = None  # It may block on an input, and the device's thread must be free at the deadline.
        pending = Pending(
            can_decode,
            self._burst,
            now - self._preparable_since if prepare and self._preparable_since else None,
            now - done.done_since if done and done.done_since else None,
        )
        if (choice := next_step(pending, self._settings)) is None:
            return None
        stage = choice[0]
        if on_device:
            self._burst = self._burst + 1 if stage == "decode" else 0
            self._reason = choice[1]
        if stage == "decode":
            return partial(self._decode, self._fill_batch(size, now), self._stages())
        if stage == "finalize" and done:
            done.busy = True
            return partial(self._finalize, done)
        self._preparing, self._preparable_since = True, None
        if isinstance(prepare, _Job):
            prepare.busy = True
            return partial(self._prepare, prepare)
        self._may_take = False
        return partial(self._take, ahead=self._decoding)

    def _prepare_step(self, size: int) -> _Job | bool | None:
        """The job to prepare a piece of, or True to take a rider. Jobs are prepared one after another."""
        if self._preparing or sum(len(job.ready) for job in self._jobs) >= _MOST_READY:
            return None
        if job := next((job for job in self._jobs if job.pieces is not None and not job.error), None):
            # One piece more than a batch shows whether the job ends with that batch.
            return job if self._weight <= size else None
        has_room = self._weight < size if self._unit.overlaps else not self._jobs
        return True if self._may_take and has_room else None

    def _fill_deadline(self) -> float | None:
        since = [job.ready_since for job in self._jobs if job.ready and job.ready_since is not None]
        return min(since) + _FILL_SECONDS if since else None

    def _fill_batch(self, size: int, now: float) -> list[_Job]:
        """Take pieces from the oldest jobs first."""
        sharing: list[_Job] = []
        for job in self._jobs:
            if sharing and (job.alone or sharing[0].alone):
                continue
            while job.ready and (weight := self._unit.weight(job.ready[0])) <= size:
                job.batch.append(job.ready.popleft())
                size -= weight
                self._weight -= weight
                if self._unit.is_awaited(job.batch[-1]):
                    break
            if job.batch:
                sharing.append(job)
                if not job.work.values and job.ready_since is not None:
                    job.work.spent.queue += now - job.ready_since
        self._decoding = True
        return sharing

    def _stages(self) -> Stages:
        return _stages_of(self._reason, *[job.stage for job in self._jobs])

    def _take(self, *, ahead: bool) -> None:
        work = self._desk.take(ahead=ahead)
        with self._changed:
            self._preparing = False
            if work:
                self._jobs.append(self._begin(work))
                self._may_take = True

    def _prepare(self, job: _Job) -> None:
        assert job.pieces is not None
        started, error = time.monotonic(), None
        try:
            found = list(itertools.islice(job.pieces, 1))
        except Exception as raised:
            found, error = [], _own_error(raised, [job])
        with self._changed:
            now = time.monotonic()
            job.work.spent.prepare += now - started
            self._preparing = job.busy = False
            if error:
                self._fail(job, error)
            elif not found:
                job.pieces = None
            elif not job.error:
                job.ready_since = job.ready_since if job.ready else now
                job.ready += found
                self._weight += self._unit.weight(found[0])

    def _decode(self, sharing: list[_Job], stages: Stages) -> None:
        self._desk.show(stages)
        pieces = [piece for job in sharing for piece in job.batch]
        weight, started = sum(map(self._unit.weight, pieces)), time.monotonic()
        if isinstance(pieces[0], Live):
            pieces[0].emit = partial(self._emit, sharing[0])
        try:
            outputs = self._unit.decode(pieces)
        except Exception as error:
            self._retreat(sharing, weight, error, time.monotonic() - started)
            return
        seconds = time.monotonic() - started
        if weight and self._unit.batch_size > 1:
            self._desk.batch_size = self._desk.batch_size.after_batch(weight, seconds, self._unit.batch_size)
        left = iter(outputs)
        for job in sharing:
            job.work.spent.decode += seconds
            job.work.device_seconds += seconds * len(job.batch) / len(pieces)
            self._record(job, [next(left) for _ in job.batch], last=job.pieces is None and not job.ready)
        with self._changed:
            for job in sharing:
                job.batch = []
            unfinished = [job.work for job in self._jobs if not job.is_done]
            self._decoding, self._may_take = False, True
        if unfinished and weight and self._desk.wants_device(unfinished):
            self._wind_up()
        elif unfinished and self._desk.is_closing():
            self._shed()

    def _emit(self, job: _Job, output: Output[Any]) -> None:
        self._record(job, [output], last=False)
        if job.error or self._desk.wants_device([job.work]):
            raise job.error or Postponed

    def _record(self, job: _Job, outputs: list[Output[Any]], *, last: bool) -> None:
        if stopped := self._desk.report(job.work, outputs, last=last):
            with self._changed:
                for each in self._jobs:
                    if each.work in stopped:
                        self._fail(each, stopped[each.work])
        job.work.values += [output.value for output in outputs]

    def _retreat(self, sharing: list[_Job], weight: int, error: Exception, seconds: float) -> None:
        """After a failed batch: try half as much, or each job alone, until only the cause is left."""
        halve = weight > 1 and is_out_of_memory(error)
        if halve:
            self._desk.batch_size = self._desk.batch_size.after_out_of_memory(weight)
        else:
            _own_error(error, sharing)
        with self._changed:
            for job in sharing:
                job.work.spent.decode += seconds
                if halve or len(sharing) > 1:
                    job.alone |= not halve
                    job.ready_since = time.monotonic()
                    if not job.error:
                        job.ready.extendleft(reversed(job.batch))
                        self._weight += sum(map(self._unit.weight, job.batch))
                else:
                    self._fail(job, error)
                job.batch = []
            self._decoding, self._may_take = False, True

    def _fail(self, job: _Job, error: Exception) -> None:
        job.error = job.error or error
        self._weight -= sum(map(self._unit.weight, job.ready))
        job.ready.clear()

    def _shed(self) -> None:
        with self._changed:
            # One that is being prepared would otherwise stay, and begin with the next batch.
            self._changed.wait_for(
                lambda: self._over or not any(job.busy and not job.work.values for job in self._jobs)
            )
            fresh = [job for job in self._jobs if not (job.work.values or job.busy or job.is_done)]
            for job in fresh:
                self._fail(job, JobCancelled("cancelled", "Its worker is closing."))
                self._jobs.remove(job)
                if job.pieces is not None:
                    job.pieces.close()
        self._desk.put_back([job.work for job in fresh])

    def _wind_up(self) -> None:
        """End the jobs that need the device no more, and leave the rest."""
        with self._changed:
            self._stop()
            done = [job for job in self._jobs if job.is_done and not job.busy]
        for job in done:
            self._finalize(job)

    def _finalize(self, job: _Job) -> None:
        started = time.monotonic()
        outcome: Result | Exception | None = job.error
        try:
            if job.pieces is not None:
                job.pieces.close()
            if outcome is None and (values := self._desk.gather(job.work)) is not None:
                outcome = self._unit.finalize(job.work.request, job.work.part, values)
        except Exception as error:
            outcome = _own_error(error, [job])
        job.work.spent.finalize += time.monotonic() - started
        with self._changed:
            self._jobs.remove(job)
            stages = self._stages()
        self._desk.end(job.work, outcome, stages)


def _own_error(error: Exception, jobs: Sequence[_Job]) -> Exception:
    """The error, if it is the jobs' own. The device's is raised again, for the residency manager."""
    if is_out_of_memory(error) or is_sticky(error):
        for job in jobs:
            job.work.suspect = True
        raise error
    return error
