"""The feeder: during a run, it asks runners to claim as many parts as keep the device busy, and no more."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from speechfleet.scheduler.policy.queue_arbiter import Pick
from speechfleet.scheduler.routing import PRIORITIES, queues_of
from speechfleet.worker.device.batcher import Batcher
from speechfleet.worker.device.selector import JobSelector
from speechfleet.worker.device.tracking import RunnerHandle, TrackedPart
from speechfleet.worker.jobs.messages import ClaimParts

#: A runner is asked for more parts only when fewer than this many of its parts are busy on its CPU.
_REFILL_BELOW_BUSY_PARTS = 8
_MAX_BUSY_PARTS = 32
#: The most parts of one long job that a runner claims at once. They are consecutive, so that the audio around their
#: seams is decoded once.
_MAX_PARTS_PER_CLAIM = 8
#: Bounds a runner's threads and open files, since each part has one of each.
_MAX_PARTS_PER_RUNNER = 256


@dataclass
class _LongJob:
    """A job in the run that may have unclaimed parts."""

    rank: int
    #: The runner that has the job's input open, and so can read the next part without seeking.
    home_runner: RunnerHandle
    expected_parts: int
    #: Whether another runner could start one of the job's parts cheaply.
    is_shareable: bool


class Feeder:
    def __init__(self, unit: str, batcher: Batcher, selector: JobSelector, time_limit: float | None) -> None:
        self._unit, self._batcher, self._selector, self._time_limit = unit, batcher, selector, time_limit
        #: False once the run is to claim no more: a job must run alone, or the run is preempted or over.
        self.is_enabled = True
        #: The run's jobs that may have unclaimed parts, by job id, the oldest first.
        self._long_jobs: dict[str, _LongJob] = {}
        #: A moving average of the total weight of a part's pieces.
        self._part_weight = float(batcher.model.piece_weight)
        #: How many parts the runners have been asked to claim, and have not yet replied about.
        self.requested_parts = 0
        self._queues_may_have_jobs = True
        #: Whether the last claim of riders got all that it asked for. Several runners may then claim at once.
        self._has_backlog = False

    def recheck_queues(self) -> None:
        """Allow another claim of riders, since jobs may have arrived after the queues were found empty."""
        self._queues_may_have_jobs = True

    def note_reply(self, request: ClaimParts, count: int) -> None:
        self.requested_parts -= request.max_parts
        if not request.job_id:
            self._queues_may_have_jobs = self._has_backlog = count == request.max_parts
        elif count < request.max_parts:
            self.forget(request.job_id)

    def note_prepared(self, part: TrackedPart) -> None:
        weight = sum(piece.weight for piece in part.queued)
        self._part_weight = max(1, (self._part_weight + weight) / 2)

    def note_long_job(self, part: TrackedPart) -> None:
        if more := part.has_more:
            known = self._long_jobs.get(part.info.job_id)
            home_runner = known.home_runner if known else part.runner
            job = _LongJob(part.info.rank, home_runner, more.expected_parts, more.is_shareable)
            self._long_jobs[part.info.job_id] = job

    def forget(self, job_id: str) -> None:
        """Claim no more of the job's parts, unless one of them reports again that there are more."""
        self._long_jobs.pop(job_id, None)

    def forget_runner(self, runner: RunnerHandle) -> None:
        self._long_jobs = {
            job_id: job for job_id, job in self._long_jobs.items() if job.home_runner is not runner
        }

    def feed(self, runners: Sequence[RunnerHandle]) -> None:
        """Ask the least busy of `runners` to claim parts. A job that can't be shared stays with its home runner."""
        if self._batcher.model.is_serial or not self.is_enabled:
            return
        if not (self._queues_may_have_jobs or self._long_jobs) or self._parts_wanted() <= 0:
            return
        busy, held = self._batcher.busy_by_runner, self._batcher.parts_by_runner
        home_runners = [job.home_runner for job in self._long_jobs.values() if not job.is_shareable]
        for runner in sorted({*runners, *home_runners}, key=lambda each: (busy[each], held[each])):
            if runner.pending_claim or busy[runner] >= _REFILL_BELOW_BUSY_PARTS:
                continue
            count = min(
                self._parts_wanted(), _MAX_BUSY_PARTS - busy[runner], _MAX_PARTS_PER_RUNNER - held[runner]
            )
            if count > 0 and (request := self._next_request(runner, count, runners)):
                runner.pending_claim = request
                self.requested_parts += request.max_parts
                runner.send(request)

    def next_riders(self, count: int) -> ClaimParts | None:
        """A request for a serial unit's next riders, once its last job has ended. None if its run is over."""
        if not self.is_enabled:
            return None
        picks = self._selector.riders_from((), is_prefetch=False)
        return self._request_riders(picks, 1 if self._selector.has_mixed_priorities() else count)

    def _parts_wanted(self) -> int:
        """How many more parts the run needs to fill its next batch."""
        batcher, model = self._batcher, self._batcher.model
        if model.runs_decode_steps:
            room = batcher.budget - sum(batch.weight for batch in batcher.running)
        else:
            # Prepare one batch ahead, or two for a model that pads, so that pieces of similar length can be grouped.
            room = batcher.budget * (2 if model.pads else 1)
        unprepared_parts = len(batcher.preparing) + self.requested_parts
        room -= batcher.queued_weight + round(unprepared_parts * self._part_weight)
        return max(1, int(room / self._part_weight)) if room > 0 else 0

    def _next_request(
        self, runner: RunnerHandle, count: int, runners: Sequence[RunnerHandle]
    ) -> ClaimParts | None:
        """Ask for a long job's next parts if they outrank every waiting job, and otherwise for riders."""
        selector, batcher = self._selector, self._batcher
        picks = selector.riders_from(batcher.active_ranks, is_prefetch=bool(batcher.running))
        if selector.has_mixed_priorities():
            count = 1  # Claim one at a time, since the round robin between priorities counts single jobs.
        if job_id := self._long_job_for(runner, runners, picks):
            job = self._long_jobs[job_id]
            outranks_high = selector.count_taken(job.rank)
            if job.is_shareable:
                count = min(count, math.ceil(job.expected_parts / len(runners)))
            return ClaimParts(
                self._unit,
                min(count, _MAX_PARTS_PER_CLAIM),
                self._time_limit,
                job_id=job_id,
                helpers_wanted=selector.has_idle_peer(),
                outranks_high=outranks_high,
            )
        if not (picks and self._queues_may_have_jobs and runner in runners):
            return None
        self._queues_may_have_jobs = self._has_backlog
        # Waiting jobs are divided among the runners, so that a few long ones don't all go to the first.
        share = math.ceil(sum(pick.waiting for pick in picks) / len(runners))
        return self._request_riders(picks, 1 if self._long_jobs else min(count, max(1, share)))

    def _long_job_for(
        self, runner: RunnerHandle, runners: Sequence[RunnerHandle], picks: Sequence[Pick]
    ) -> str | None:
        """The id of the long job whose next parts the runner should claim, if any.

        A runner prefers the jobs that it has open. Joining another runner's costs a seek, so it needs an empty backlog.
        """
        # A single waiting message is no backlog: it may be the one that a long job queues to attract idle workers.
        has_backlog = sum(pick.waiting for pick in picks) > 1
        jobs = sorted(
            self._long_jobs.items(), key=lambda each: (each[1].rank, each[1].home_runner is not runner)
        )
        for job_id, job in jobs:
            can_share = job.is_shareable and runner in runners
            if can_share and job.home_runner not in runners:
                job.home_runner = runner
            best_rank = next((pick.rank for pick in picks if pick.waiting or pick.rank == job.rank), None)
            if best_rank == job.rank and (job.home_runner is runner or (can_share and not has_backlog)):
                return job_id
        return None

    def _request_riders(self, picks: Sequence[Pick], count: int) -> ClaimParts | None:
        if not picks:
            return None
        first = next((pick for pick in picks if pick.waiting), None)
        outranks_high = self._selector.count_taken(first.rank) if first else False
        queues: list[str] = []
        for pick in picks:
            queues += queues_of(self._unit, PRIORITIES[pick.rank])
        return ClaimParts(self._unit, count, self._time_limit, queues, outranks_high=outranks_high)
