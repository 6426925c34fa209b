"""The dispatcher: it receives every runner's messages, and tracks every part that this worker has leased."""

import os
import threading
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from kombu.exceptions import OperationalError
from redis import RedisError

from speechfleet.contract.status import Stages
from speechfleet.scheduler.dispatch import send_resume
from speechfleet.scheduler.policy.batch_size import BatchSize
from speechfleet.scheduler.policy.stage_arbiter import BETWEEN_DECODE_STEPS, ONE_AT_A_TIME
from speechfleet.store.jobs.leases import Claim, PutBack
from speechfleet.worker.device.batcher import Batcher, stop_part
from speechfleet.worker.device.job_processes import JobProcesses, count_job_processes
from speechfleet.worker.device.run import Run
from speechfleet.worker.device.serial import SerialRun
from speechfleet.worker.device.services import DeviceServices
from speechfleet.worker.device.tracking import QueuedPiece, RunnerHandle, TrackedPart
from speechfleet.worker.jobs import messages
from speechfleet.worker.jobs.messages import ToDevice
from speechfleet.worker.jobs.part import part_info
from speechfleet.worker.jobs.postponed import Postponed
from speechfleet.worker.jobs.runner import JobRunner
from speechfleet.worker.models.base import AnyModel
from speechfleet.worker.models.loading import model_label

#: A limit on the local runner's threads. They share one GIL, so more would prepare no faster and delay the device.
_MAX_THREADS = 8
#: How long a batch that isn't full waits for more pieces. The wait is short, since an idle GPU is wasted.
_FILL_SECONDS = 0.02
#: How long a batch that isn't full waits when the model is on the CPU. The wait is longer than on a GPU, since an
#: early batch would take the cores that are preparing the next pieces.
_CPU_FILL_SECONDS = 0.5


class Dispatcher:
    """Every leased part is in one of three states.

    - In the run: the present run batches its pieces.
    - Detached: it is busy with something slow, such as a download, and no run waits for it.
    - Parked: it needs its unit, and waits for a run of that unit to begin.
    """

    def __init__(self, services: DeviceServices) -> None:
        self._services, self._leases, self._worker_id = services, services.leases, services.worker.id
        self._changed = threading.Condition()
        self._parts: dict[str, TrackedPart] = {}
        #: An ordered set of the parked parts.
        self._parked: dict[TrackedPart, None] = {}
        #: The parts to requeue, each with the time at which it was claimed.
        self._put_backs: list[tuple[float, PutBack]] = []
        self._run: Run | None = None
        self._is_in_task = False
        #: Whether a resume task for the parked parts is on its way to this worker.
        self._is_resume_sent = False
        threads = min(_MAX_THREADS, services.threads)
        self._local_runner = JobRunner(
            services.app, services.worker, os.getpid(), threads, self._receive_local
        )
        self._local = RunnerHandle(self._local_runner.handle)
        self._processes = JobProcesses(
            services.settings, services.worker, self._receive, self._on_runner_died
        )
        #: How many job processes the present run should have.
        self._process_count = 0
        #: The message that tells each job process to build the present run's processor.
        self._unit_loaded: messages.UnitLoaded | None = None
        self._stage_reason: str | None = None
        #: Set whenever the result of `stages` may have changed.
        self.stages_changed = threading.Event()

    # Only the device process's main thread calls the methods from here to `unload`.

    def begin_task(self) -> None:
        """Note that a Celery task has begun."""
        with self._changed:
            self._is_in_task = True
            self._is_resume_sent = False

    def start(self, unit: str, claim: Claim) -> bool:
        """Start the part that Celery delivered, and wait until it needs its unit. False if it ends or detaches."""
        with self._changed:
            part = TrackedPart(part_info(claim), unit, self._runners_for(unit)[0], outranks_high=True)
            self._parts[part.info.token] = part
            part.runner.send(messages.StartPart(unit, claim))
            self.stages_changed.set()
            self._changed.wait_for(
                lambda: part in self._parked or part.is_detached or part.info.token not in self._parts
            )
            return part in self._parked

    def parked(self, unit: str | None = None) -> list[TrackedPart]:
        with self._changed:
            return [part for part in self._parked if unit in (None, part.unit)]

    def serve(
        self, unit: str, model: AnyModel, device: str, sizes: dict[str, BatchSize], load_seconds: float
    ) -> None:
        """Run the unit's parked parts and their riders. If the device fails, the unfinished parts are parked again."""
        settings = self._services.settings
        if model.is_serial or model.runs_decode_steps:
            # A function's call or a chat needs almost no CPU beside the model, so a job process would only add delay.
            self._process_count = 0
            fill_seconds = 0.0
        else:
            self._process_count = count_job_processes(settings, device, self._services.threads)
            shares_cores = device == "cpu" and not self._process_count
            fill_seconds = _CPU_FILL_SECONDS if shares_cores else _FILL_SECONDS
        batcher = Batcher(model, sizes[unit], settings.arbiter.decode_burst, fill_seconds)
        run = Run(self._services, unit, batcher, self._changed, partial(self._runners_for, unit))
        try:
            with self._changed:
                self._begin_run(run, load_seconds)
            run.serve(self._processes.pin_memory if device.startswith("cuda") else lambda: None)
            if model.is_serial:
                riders = SerialRun(unit, model, self._local_runner, self._leases)
                riders.serve(run.next_riders, partial(self._track_call, unit))
            elif model.runs_decode_steps:
                model.run([])  # An empty batch makes the model free the last pieces' KV cache.
        finally:
            with self._changed:
                run.feeder.is_enabled = False
                self._changed.wait_for(lambda: not any(runner.pending_claim for runner in self._runners))
                self._parked |= dict.fromkeys(part for part in run.batcher.parts if part.needs_device)
                self._run = self._unit_loaded = None
                sizes[unit] = run.batcher.size
                self._local.send(messages.UnitUnloaded(unit))

    def stop(self, errors: Sequence[tuple[TrackedPart, Exception]]) -> None:
        """Make these parked parts end, each with its error, and wait until they have."""
        with self._changed:
            for part, error in errors:
                self._parked.pop(part, None)
                stop_part(part, error)
            self._changed.wait_for(lambda: not any(part.info.token in self._parts for part, _ in errors))

    def end_task(self) -> None:
        """Note that the Celery task is ending. Any part that is parked from now on needs a resume task."""
        with self._changed:
            self._is_in_task = False
            self._put_back()
            for runner in self._runners:
                if runner.publishing:
                    runner.send(messages.FlushOutcomes())
            self._request_resume()

    def drain(self) -> None:
        """Put back every part that still needs the device, and wait until the worker holds no lease."""
        with self._changed:
            while self.lease_tokens():
                for part in self._parts.values():
                    if part.needs_device and not part.is_stopped:
                        stop_part(part, Postponed())
                self._changed.wait()

    def unload(self, unit: str) -> None:
        """Tell the job processes to drop an evicted unit's processor."""
        with self._changed:
            for runner in self._processes.runners:
                runner.offered_units.discard(unit)
                runner.ready_units.discard(unit)
                runner.send(messages.UnitUnloaded(unit))

    # Any thread may call the next three methods.

    def lease_tokens(self) -> set[str]:
        """The tokens of all the leases that this worker holds."""
        with self._changed:
            tokens = {*self._parts, *(put_back.lease.token for _, put_back in self._put_backs)}
            return tokens.union(*(runner.publishing for runner in self._runners))

    def stages(self) -> Stages:
        with self._changed:
            return Stages(reason=self._stage_reason, **Counter(part.stage for part in self._parts.values()))

    def tidy(self) -> None:
        """Close idle inputs, and send the resume task again in case Redis has lost it."""
        with self._changed:
            for runner in self._runners:
                runner.send(messages.CloseIdleJobs())
            if not self._is_in_task:
                self._is_resume_sent = False
            self._request_resume()

    @property
    def _runners(self) -> list[RunnerHandle]:
        return [self._local, *self._processes.runners]

    def _runners_for(self, unit: str) -> list[RunnerHandle]:
        """The job processes that have the unit's processor, or the local runner until there are any."""
        return [runner for runner in self._processes.runners if unit in runner.ready_units] or [self._local]

    def _begin_run(self, run: Run, load_seconds: float) -> None:
        model = run.batcher.model
        label = model_label(self._services.settings.units[run.unit])
        self._run = run
        loaded = messages.UnitLoaded(run.unit, model.new_processor, label, load_seconds)
        self._unit_loaded = loaded if self._process_count else None
        parts = self.parked(run.unit)
        self._add_to_run(parts, run)
        if load_seconds:
            run.stop_cancelled(parts)  # A job may have been cancelled during the load.
        # The local runner shares the model's own processor, and builds none.
        processor = model.processor
        self._local.send(loaded._replace(new_processor=lambda: processor))
        self._offer_unit()

    def _offer_unit(self) -> None:
        """Tell the job processes that lack the present run's processor to build it."""
        for runner in self._processes.runners:
            if self._unit_loaded and self._unit_loaded.unit not in runner.offered_units:
                runner.offered_units.add(self._unit_loaded.unit)
                runner.send(self._unit_loaded)

    def _add_to_run(self, parts: Sequence[TrackedPart], run: Run) -> None:
        self._leases.limit(self._worker_id, [part.info.token for part in parts], run.time_limit)
        for part in parts:
            self._parked.pop(part, None)
            part.is_suspect = False
            run.join(part)

    def _track_call(self, unit: str, claim: Claim) -> None:
        with self._changed:
            part = TrackedPart(part_info(claim), unit, self._local, outranks_high=False, running_batches=1)
            self._parts[claim.lease.token] = part
            self._after_change()

    def _receive_local(self, *received: ToDevice) -> None:
        self._receive(self._local, *received)

    def _receive(self, runner: RunnerHandle, *received: ToDevice) -> None:
        with self._changed:
            for message in received:
                match message:
                    case messages.PartsClaimed(parts):
                        self._on_claimed(runner, parts)
                    case messages.ProcessorReady(unit):
                        if unit in runner.offered_units:
                            runner.ready_units.add(unit)
                    # A token's `LeasesReleased` may come before or after its `Ended`. Each toggles the token in
                    # `publishing`, so the token is gone once both have come.
                    case messages.LeasesReleased(tokens):
                        runner.publishing ^= set(tokens)
                    case messages.Ended(token, put_back, is_publishing):
                        if is_publishing:
                            runner.publishing ^= {token}
                        self._on_ended(self._parts.pop(token), put_back)
                    case _ if part := self._parts.get(message.token):
                        self._on_part_message(part, message)
            self._after_change()

    def _on_claimed(self, runner: RunnerHandle, infos: Sequence[messages.PartInfo]) -> None:
        request, run = runner.pending_claim, self._run
        runner.pending_claim = None
        assert request
        assert run
        run.feeder.note_reply(request, len(infos))
        for info in infos:
            part = TrackedPart(info, request.unit, runner, request.outranks_high)
            self._parts[info.token] = part
            run.join(part)
        # Job processes start only once there is a backlog, so that a lone job doesn't pay for them.
        if infos and len(self._processes.runners) < self._process_count:
            self._processes.start(self._process_count)
            self._offer_unit()

    def _on_part_message(self, part: TrackedPart, message: ToDevice) -> None:
        run = self._run if self._run and self._run.unit == part.unit else None
        match message:
            case messages.Submitted(_, number, piece, is_follow_up):
                if not part.is_stopped and (is_follow_up or not part.is_preempted):
                    queued = QueuedPiece(part, number, *piece, is_follow_up, time.monotonic())
                    part.queued.insert(0 if is_follow_up else len(part.queued), queued)
            case messages.Prepared(_, reason):
                part.is_prepared = True
                if run:
                    self._stage_reason = _fixed_stage_reason(run.batcher.model) or reason
                    run.feeder.note_prepared(part)
            case messages.HasMoreParts():
                part.has_more = message
                if run:
                    run.feeder.note_long_job(part)
            case messages.Awaiting(_, number):
                part.awaited_number = number
                part.unreported_batches = 0
            case messages.Detached() if not (part.queued or part.is_in_batch):
                self._remove_from_run(part)
                part.is_detached = True
                self._leases.limit(self._worker_id, [part.info.token], None)
                return
        # A part that now needs the device joins its unit's run. With no such run, it is parked until one starts.
        if run and part in run.batcher.parts:
            run.batcher.update(part)
        elif part.needs_device and not part.is_stopped:
            part.is_detached = False
            if run:
                self._add_to_run([part], run)
            else:
                self._parked[part] = None
                self._request_resume()

    def _on_ended(self, part: TrackedPart, put_back: PutBack | None) -> None:
        part.is_stopped = True
        if put_back:
            self._put_backs.append((part.claimed_at, put_back))
            self._remove_from_run(part)
        else:
            self._parked.pop(part, None)
            if self._run:
                self._run.leave(part)

    def _remove_from_run(self, part: TrackedPart) -> None:
        """Take an unfinished part out of the present run, and claim no more parts of its job."""
        self._parked.pop(part, None)
        if self._run:
            self._run.leave(part)
            self._run.feeder.forget(part.info.job_id)

    def _on_runner_died(self, runner: RunnerHandle) -> None:
        """Give up the leases of a dead job process, so that recovery requeues its parts and no others."""
        with self._changed:
            self._processes.runners = [each for each in self._processes.runners if each is not runner]
            if runner.pending_claim:
                self._on_claimed(runner, [])
            if self._run:
                self._run.feeder.forget_runner(runner)
            lost = [part for part in self._parts.values() if part.runner is runner]
            for part in lost:
                self._on_ended(self._parts.pop(part.info.token), None)
            tokens = runner.publishing | {part.info.token for part in lost}
            held = self._leases.of_worker(self._worker_id)
            self._leases.give_up(*(lease for lease in held if lease.token in tokens))
            self._after_change()

    def _after_change(self) -> None:
        # Hold the put-backs until every preempted part has ended, so that the parts are requeued in their order.
        if not (self._run and self._run.preempted):
            self._put_back()
        if self._run and self._run.feeder.is_enabled:
            self._run.advance()
        else:
            self._changed.notify_all()
        if not self.stages_changed.is_set():
            self.stages_changed.set()

    def _put_back(self) -> None:
        if parts := sorted(self._put_backs, key=lambda each: each[0]):
            self._put_backs = []
            # After a Redis error, housekeeping finds the leases and gives them up.
            with suppress(RedisError):
                self._leases.put_back(*(put_back for _, put_back in parts))

    def _request_resume(self) -> None:
        """Send this worker a resume task, which runs the parked parts. Its arrival also ends another unit's run."""
        is_about_to_run = self._is_in_task and not self._run
        if self._parked and not (self._is_resume_sent or is_about_to_run):
            self._is_resume_sent = True
            # After a Redis error, the next `tidy` sends the task again.
            with suppress(RedisError, OperationalError):
                send_resume(self._services.app, self._services.redis, self._worker_id)


def _fixed_stage_reason(model: AnyModel) -> str | None:
    """The reason that `status` shows for a model whose jobs leave the stage arbiter no choice."""
    if model.is_serial:
        return ONE_AT_A_TIME
    return BETWEEN_DECODE_STEPS if model.runs_decode_steps else None
