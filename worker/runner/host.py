"""The steps of a pipelined run that need no device: taking jobs, preparing, reporting and finalizing."""

import bisect
import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

from speechfleet.contract.limits import PART_SECONDS
from speechfleet.contract.settings import ArbiterSettings
from speechfleet.contract.status import Stages
from speechfleet.scheduler.stages import Stage, next_step
from speechfleet.worker.runner.jobs import Job, Piece
from speechfleet.worker.runner.steps import finalize, own_error, report
from speechfleet.worker.runner.work import JobSource, Work
from speechfleet.worker.units.base import AnyUnit, Decoded

#: Pieces that need no model take nothing of the budget, but a job's buffer is bounded for them too.
_MOST_READY = 256
#: Each step looks through the active jobs, and the parent renews each one's lease.
_MOST_JOBS = 256
#: Stages change with every piece, and are published at most this often.
_SHOW_SECONDS = 0.05

Step = Callable[[], None]


class HostSteps:
    """Schedules the host's steps.

    Each change of state starts the steps that it has made possible, so no thread polls.
    """

    def __init__(
        self,
        unit: AnyUnit,
        works: Sequence[Work],
        source: JobSource,
        settings: ArbiterSettings,
        threads: int,
        changed: threading.Condition,
    ) -> None:
        self._unit, self._source, self._settings = unit, source, settings
        self._threads, self._changed = threads, changed
        #: Sorted by `Job.turn`.
        self.jobs: list[Job] = []
        for work in works:
            self._add(work, time.monotonic())
        self._running: Counter[str] = Counter()
        self._possible_since: dict[Stage, float] = {}
        #: The source is asked again only after it has given a rider, or after a batch.
        self._may_take, self._is_taking = True, False
        #: Set after a batch, until the source has been asked whether to go on. True if the jobs may be preempted.
        self._question: bool | None = None
        self._stopping = threading.Event()
        self._fault: BaseException | None = None
        self._reason: str | None = None
        self._shown = Stages()

    @property
    def budget(self) -> int:
        return self._source.batch_size.size(self._unit.batch_size, self._unit.piece_weight)

    @property
    def is_over(self) -> bool:
        return self._stopping.is_set() or not (self.jobs or self.is_preparing)

    @property
    def is_preparing(self) -> bool:
        return bool(self._running["prepare"]) or "prepare" in self._possible_since

    @property
    def owes_answer(self) -> bool:
        """Whether the last batch's jobs may yet turn out to be cancelled or preempted."""
        return bool(self._running["report"] or self._running["ask"])

    def after_batch(self, *, may_preempt: bool) -> None:
        self._may_take, self._question = True, may_preempt or bool(self._question)

    def finish(self) -> None:
        """Keep what was decoded, end the jobs that need the device no more, and leave the rest."""
        with self._changed:
            self._stopping.set()
            self.start_steps()
            self._changed.wait_for(lambda: not self._running.total())
        for job in self.jobs:
            job.close()
        self.jobs.clear()
        if fault := self._fault:
            self._fault = None
            raise fault

    def start_steps(self) -> None:
        """Call it with the lock held. One thread is kept free of preparing, so that slow inputs can't block reports."""
        while not self._fault:
            now, possible = time.monotonic(), self._possible_steps()
            self._possible_since = {stage: self._possible_since.get(stage, now) for stage in possible}
            ages = {stage: now - since for stage, since in self._possible_since.items()}
            busy = self._running["prepare"] + self._running["report"] + self._running["finalize"]
            if busy > self._threads or not (choice := next_step(ages, self._settings)):
                break
            stage, self._reason = choice
            del self._possible_since[stage]
            self._start(stage, possible[stage])
        if not self._stopping.is_set():
            if self._question is not None and not self._running["ask"]:
                self._submit("ask", None, partial(self._ask, may_preempt=self._question))
                self._question = None
            if not self._running["show"] and (stages := self._stages()) != self._shown:
                self._submit("show", None, partial(self._show, stages))

    def _possible_steps(self) -> dict[Stage, Job | None]:
        """The job that each stage would take up next. To prepare no job is to take a rider."""
        possible: dict[Stage, Job | None] = {}
        # One piece beyond a batch shows whether the job ends with it. A unit that pads needs two batches to choose
        # from.
        room = ahead = self.budget * (2 if self._unit.pads else 1)
        may_prepare = not self._stopping.is_set() and self._running["prepare"] < self._threads
        for job in self.jobs:
            room -= sum(piece.weight for piece in job.ready)
            if job.can_report:
                possible.setdefault("report", job)
            elif job.can_finalize and self._running["finalize"] < self._threads:
                possible.setdefault("finalize", job)
            if may_prepare and job.can_prepare and room >= 0 and len(job.ready) < _MOST_READY:
                possible.setdefault("prepare", job)
        # A job that is being prepared will need room too.
        room -= self._running["prepare"] * self._unit.piece_weight
        # A job's audio takes memory even where it needs no model, as in a long silence.
        has_memory = (
            sum(job.seconds for job in self.jobs) < ahead + self.budget + self._threads * PART_SECONDS
        )
        has_room = room > 0 and has_memory and len(self.jobs) < _MOST_JOBS
        if may_prepare and has_room and self._may_take and not self._is_taking:
            possible.setdefault("prepare", None)
        return possible

    def _start(self, stage: Stage, job: Job | None) -> None:
        if job is None:
            self._may_take, self._is_taking = False, True
            step = partial(self._take, ahead=any(each.batch for each in self.jobs))
        elif stage == "report":
            numbers = itertools.takewhile(job.decoded.__contains__, itertools.count(job.reported))
            decoded = [job.decoded.pop(number) for number in numbers]
            job.reported += len(decoded)
            last = not (job.needs_device or job.decoded)
            step = partial(self._report, job, decoded, job.unreported_batches, last=last)
        else:
            step = partial(self._prepare if stage == "prepare" else self._finalize, job)
        self._submit(stage, job, step)

    def _submit(self, stage: str, job: Job | None, step: Step) -> None:
        steps = job.steps if job else set()

        def run() -> None:
            try:
                step()
            except BaseException as fault:
                self._fault = self._fault or fault
                self._stopping.set()
            with self._changed:
                self._running[stage] -= 1
                steps.discard(stage)
                self._changed.notify_all()
                self.start_steps()

        self._running[stage] += 1
        steps.add(stage)
        _pool(self._threads).submit(run)

    def _add(self, work: Work, taken_at: float) -> None:
        def pieces() -> Generator[Any, None, None]:
            yield from self._unit.prepare(work.request, work.part, done)

        done = tuple(work.values)
        job = Job(work, taken_at, pieces(), len(done), len(done), has_begun=bool(done))
        bisect.insort(self.jobs, job, key=lambda each: each.turn)

    def _stages(self) -> Stages:
        return Stages(reason=self._reason, **Counter(job.stage for job in self.jobs))

    def _take(self, *, ahead: bool) -> None:
        """Riders are taken one after another, and opened side by side."""
        open_rider, taken_at = self._source.take(ahead=ahead), time.monotonic()
        with self._changed:
            self._is_taking = False
            self._may_take |= open_rider is not None
            self.start_steps()
        if open_rider and (work := open_rider()):
            with self._changed:
                self._add(work, taken_at)
                self._may_take = True

    def _prepare(self, job: Job) -> None:
        assert job.pieces is not None
        started, unit = time.monotonic(), self._unit
        try:
            found = list(itertools.islice(job.pieces, 1))
        except Exception as error:
            own_error(error, [job.work])
            with self._changed:
                job.fail(error)
            return
        with self._changed:
            now = time.monotonic()
            job.work.spent.prepare += now - started
            if not found:
                job.pieces = None
            elif not (job.error or job.is_leaving):
                job.ready.append(
                    Piece(job.prepared, found[0], unit.weight(found[0]), unit.is_awaited(found[0]), now)
                )
                job.prepared += 1

    def _report(self, job: Job, decoded: Sequence[Decoded[Any]], batches: int, *, last: bool) -> None:
        stopped = report(self._source, job.work, decoded, last=last)
        with self._changed:
            job.unreported_batches -= batches
            for each in self.jobs:
                if each.work in stopped:
                    each.fail(stopped[each.work])

    def _finalize(self, job: Job) -> None:
        job.close()
        outcome = job.error or finalize(self._unit, self._source, job.work)
        with self._changed:
            self.jobs.remove(job)
            self._may_take |= not self.jobs
            self._shown = stages = self._stages()
        self._source.end(job.work, outcome, stages)

    def _ask(self, *, may_preempt: bool) -> None:
        with self._changed:
            unfinished = [job.work for job in self.jobs if job.needs_device]
        if unfinished and may_preempt and self._source.wants_device(unfinished):
            self._stopping.set()
        elif unfinished and self._source.is_closing():
            self._put_back_unbegun()

    def _put_back_unbegun(self) -> None:
        with self._changed:
            leaving = [job for job in self.jobs if job.needs_device and not job.has_begun]
            for job in leaving:
                job.is_leaving, job.ready = True, []
            self._changed.wait_for(lambda: not any(job.steps for job in leaving))
            self.jobs = [job for job in self.jobs if not job.is_leaving]
        for job in leaving:
            job.close()
        self._source.put_back_many([job.work for job in leaving])

    def _show(self, stages: Stages) -> None:
        self._shown = stages
        self._source.show(stages)
        self._stopping.wait(_SHOW_SECONDS)


@cache
def _pool(threads: int) -> ThreadPoolExecutor:
    """With a thread for each step that may run: those of the jobs, and one each to ask and to show."""
    return ThreadPoolExecutor(threads + 3, "stages")
