"""The feeder: during a run, it has runners take as many jobs as keep the device busy, and no more."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from speechfleet.scheduler.policy.queue_arbiter import Pick
from speechfleet.scheduler.routing import PRIORITIES, queues_of
from speechfleet.worker.device.batcher import Batcher
from speechfleet.worker.device.selector import JobSelector
from speechfleet.worker.device.tracking import Runner, TrackedPart
from speechfleet.worker.jobs.messages import Take

#: A runner is asked once fewer than the first many of its parts need its CPU, for up to the second many in all.
_FEW_BUSY, _MAX_BUSY = 8, 32
#: Of one long job at a time. For each run of parts, a runner also decodes half a minute around its seams.
_MAX_PARTS = 8
#: In one runner. Each has a thread and an open file.
_MAX_HELD = 256


@dataclass
class _LongJob:
    rank: int
    #: The runner that has it open, and reads on where it stopped.
    home: Runner
    expected_parts: int
    #: Whether another runner could start one of its parts cheaply.
    is_shareable: bool


class Feeder:
    def __init__(self, unit: str, batcher: Batcher, selector: JobSelector, time_limit: float | None) -> None:
        self._unit, self._batcher, self._selector, self._time_limit = unit, batcher, selector, time_limit
        #: False once a job must run alone, or the run is preempted.
        self.is_on = True
        #: The jobs that may have more parts, by their ids, the oldest first.
        self._long_jobs: dict[str, _LongJob] = {}
        #: A moving average of what a part's pieces weigh.
        self._part_weight = float(batcher.model.piece_weight)
        #: The parts that runners have been asked for, and have not replied about.
        self.asked = 0
        #: Whether the queues are worth asking, and whether several runners may ask at once.
        self._may_ask, self._has_backlog = True, False

    def ask_again(self) -> None:
        """Jobs may have come since the queues were found empty."""
        self._may_ask = True

    def note_reply(self, take: Take, count: int) -> None:
        self.asked -= take.most
        if not take.job_id:
            self._may_ask = self._has_backlog = count == take.most
        elif count < take.most:
            self.forget(take.job_id)

    def note_prepared(self, part: TrackedPart) -> None:
        weight = sum(piece.weight for piece in part.queued)
        self._part_weight = max(1, (self._part_weight + weight) / 2)

    def note_long_job(self, part: TrackedPart) -> None:
        if news := part.has_more:
            known = self._long_jobs.get(job_id := part.info.job_id)
            home = known.home if known else part.runner
            self._long_jobs[job_id] = _LongJob(part.info.rank, home, news.expected_parts, news.is_shareable)

    def forget(self, job_id: str) -> None:
        """Take no more of the job's parts, unless one of them says again that there are more."""
        self._long_jobs.pop(job_id, None)

    def forget_runner(self, runner: Runner) -> None:
        self._long_jobs = {job_id: job for job_id, job in self._long_jobs.items() if job.home is not runner}

    def feed(self, runners: Sequence[Runner]) -> None:
        """`runners` may take riders. A long job's own runner goes on with it too."""
        batcher, may_find = self._batcher, self._may_ask or self._long_jobs
        if batcher.model.is_serial or not (self.is_on and may_find and self._room() > 0):
            return
        homes = [job.home for job in self._long_jobs.values() if not job.is_shareable]
        for runner in sorted({*runners, *homes}, key=lambda each: (batcher.busy[each], batcher.held[each])):
            is_free = not runner.take and batcher.busy[runner] < _FEW_BUSY
            count = min(self._room(), _MAX_BUSY - batcher.busy[runner], _MAX_HELD - batcher.held[runner])
            if is_free and count > 0 and (take := self._next_take(runner, count, runners)):
                runner.take, self.asked = take, self.asked + take.most
                runner.send(take)

    def next_riders(self, count: int) -> Take | None:
        """For a serial unit, whose last job has ended."""
        if not self.is_on:
            return None
        picks = self._selector.riders_from((), ahead=False)
        return self._riders(picks, 1 if self._selector.has_rivals() else count)

    def _room(self) -> int:
        """How many more parts the run should have."""
        batcher, model = self._batcher, self._batcher.model
        if model.is_stepped:
            room = batcher.budget - (batcher.running.weight if batcher.running else 0)
        else:
            # One batch is prepared ahead. A model that pads needs two to choose from.
            room = batcher.budget * (2 if model.pads else 1)
        room -= batcher.weight + round((len(batcher.preparing) + self.asked) * self._part_weight)
        return max(1, int(room / self._part_weight)) if room > 0 else 0

    def _next_take(self, runner: Runner, count: int, runners: Sequence[Runner]) -> Take | None:
        """A long job's next parts, if they come before every job that waits, and otherwise riders."""
        selector, batcher = self._selector, self._batcher
        picks = selector.riders_from(+batcher.ranks, ahead=batcher.running is not None)
        # The priorities' shares are counted in single jobs.
        count = 1 if selector.has_rivals() else count
        if job_id := self._long_job_for(runner, runners, picks):
            job = self._long_jobs[job_id]
            has_turn, is_invited = selector.took(job.rank), selector.has_idle_peer()
            share = math.ceil(job.expected_parts / len(runners)) if job.is_shareable else _MAX_PARTS
            return Take(
                self._unit, min(count, share, _MAX_PARTS), self._time_limit, (), job_id, is_invited, has_turn
            )
        if not (picks and self._may_ask and runner in runners):
            return None
        self._may_ask = self._has_backlog
        # Jobs are shared out, so that a few long ones don't all go to the first runner that asks.
        share = math.ceil(sum(pick.waiting for pick in picks) / len(runners))
        return self._riders(picks, 1 if self._long_jobs else min(count, max(1, share)))

    def _long_job_for(self, runner: Runner, runners: Sequence[Runner], picks: Sequence[Pick]) -> str | None:
        """A runner goes on with its own jobs. It helps with another's only if no job waits, since that costs a seek."""
        # One message in the queue may be a long job's invitation to other workers.
        has_backlog = sum(pick.waiting for pick in picks) > 1
        jobs = sorted(self._long_jobs.items(), key=lambda each: (each[1].rank, each[1].home is not runner))
        for job_id, job in jobs:
            if job.is_shareable and job.home not in runners and runner in runners:
                job.home = runner
            may_help = job.is_shareable and runner in runners and not has_backlog
            first = next((pick.rank for pick in picks if pick.waiting or pick.rank == job.rank), None)
            if first == job.rank and (job.home is runner or may_help):
                return job_id
        return None

    def _riders(self, picks: Sequence[Pick], count: int) -> Take | None:
        first = next((pick for pick in picks if pick.waiting), None)
        has_turn = first is not None and self._selector.took(first.rank)
        queues = [queue for pick in picks for queue in queues_of(self._unit, PRIORITIES[pick.rank])]
        return Take(self._unit, count, self._time_limit, queues, has_turn=has_turn) if picks else None
