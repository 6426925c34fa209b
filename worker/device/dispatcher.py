"""The dispatcher: the device process's end of every runner's messages. It knows each part that the worker holds."""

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
from speechfleet.scheduler.policy.stage_arbiter import BETWEEN_STEPS, ONE_AT_A_TIME
from speechfleet.store.jobs.leases import Claim, PutBack
from speechfleet.worker.device.batcher import Batcher, stop_part
from speechfleet.worker.device.job_processes import JobProcesses, count_job_processes
from speechfleet.worker.device.run import Run
from speechfleet.worker.device.serial import SerialRun
from speechfleet.worker.device.services import ChildServices
from speechfleet.worker.device.tracking import QueuedPiece, Runner, TrackedPart
from speechfleet.worker.jobs import messages
from speechfleet.worker.jobs.messages import ToDevice
from speechfleet.worker.jobs.part import info_of
from speechfleet.worker.jobs.postponed import Postponed
from speechfleet.worker.jobs.runner import JobRunner
from speechfleet.worker.models.base import AnyModel
from speechfleet.worker.models.loading import model_label

#: The threads of one process share its GIL. More would prepare no faster, and would keep the device waiting.
_MAX_THREADS = 8
#: How long pieces wait for more. An idle GPU loses nothing by a small batch, but a CPU also needs its cores to prepare.
_FILL_SECONDS, _CPU_FILL_SECONDS = 0.02, 0.5


class Dispatcher:
    """A part is in the present run, or away, or parked: it wants its unit, and waits for a run of that."""

    def __init__(self, services: ChildServices) -> None:
        self._services, self._leases, self._worker_id = services, services.leases, services.worker.id
        self._changed = threading.Condition()
        self._parts: dict[str, TrackedPart] = {}
        self._parked: dict[TrackedPart, None] = {}
        self._put_backs: list[tuple[float, PutBack]] = []
        self._run: Run | None = None
        #: Whether the child is in a task, and whether it has been sent one for the parked parts.
        self._is_in_task = self._is_called = False
        threads = min(_MAX_THREADS, services.threads)
        self._runner = JobRunner(services.app, services.worker, os.getpid(), threads, self._receive_own)
        self._own = Runner(self._runner.send)
        self._processes = JobProcesses(services.settings, services.worker, self._receive, self._note_death)
        #: For the present run: how many job processes it should have, and what they are offered.
        self._process_count = 0
        self._offer: messages.Loaded | None = None
        self._reason: str | None = None
        #: Set whenever `stages` may have changed.
        self.has_news = threading.Event()

    # The child's main thread calls these.

    def attend(self) -> None:
        """A task of the child's begins."""
        with self._changed:
            self._is_in_task, self._is_called = True, False

    def start(self, unit: str, claim: Claim) -> bool:
        """Start the part that Celery brought, and wait until it wants its unit. False if it ends or goes away first."""
        with self._changed:
            part = TrackedPart(info_of(claim), unit, self._runners_for(unit)[0], has_turn=True)
            self._parts[part.info.token] = part
            part.runner.send(messages.Start(unit, claim))
            self.has_news.set()
            self._changed.wait_for(
                lambda: part in self._parked or part.is_away or part.info.token not in self._parts
            )
            return part in self._parked

    def parked(self, unit: str | None = None) -> list[TrackedPart]:
        with self._changed:
            return [part for part in self._parked if unit in (None, part.unit)]

    def serve(
        self, unit: str, model: AnyModel, device: str, sizes: dict[str, BatchSize], load_seconds: float
    ) -> None:
        """Run the unit's parked parts and their riders. If the device fails, those that are left are parked again."""
        settings = self._services.settings
        # The host's share of a call or a chat is next to nothing, so a process would only add its delay.
        is_light = model.is_serial or model.is_stepped
        self._process_count = 0 if is_light else count_job_processes(settings, device, self._services.threads)
        shares_cores = device == "cpu" and not self._process_count
        fill_seconds = 0 if is_light else _CPU_FILL_SECONDS if shares_cores else _FILL_SECONDS
        batcher = Batcher(model, sizes[unit], settings.arbiter.decode_burst, fill_seconds)
        run = Run(self._services, unit, batcher, self._changed, partial(self._runners_for, unit))
        try:
            with self._changed:
                self._begin(run, load_seconds)
            run.serve(self._processes.pin_memory if device.startswith("cuda") else lambda: None)
            if model.is_serial:
                riders = SerialRun(unit, model, self._runner, self._leases)
                riders.serve(run.next_riders, partial(self._track_call, unit))
            elif model.is_stepped:
                model.run([])  # It frees the last pieces' state.
        finally:
            with self._changed:
                run.feeder.is_on = False
                self._changed.wait_for(lambda: not any(runner.take for runner in self._runners))
                self._parked |= dict.fromkeys(part for part in run.batcher.parts if part.needs_device)
                self._run, self._offer, sizes[unit] = None, None, run.batcher.size
                self._own.send(messages.Unloaded(unit))

    def stop(self, errors: Sequence[tuple[TrackedPart, Exception]]) -> None:
        """Have these parked parts end, each with its error, and wait until they have."""
        with self._changed:
            for part, error in errors:
                self._parked.pop(part, None)
                stop_part(part, error)
            self._changed.wait_for(lambda: not any(part.info.token in self._parts for part, _ in errors))

    def rest(self) -> None:
        """The child's task ends. Parts that are parked now or later get another."""
        with self._changed:
            self._is_in_task = False
            self._put_back()
            for runner in self._runners:
                if runner.publishing:
                    runner.send(messages.Flush())
            self._call_for_run()

    def drain(self) -> None:
        """Put back all that would need the device, and wait until no lease is held."""
        with self._changed:
            while self.tokens():
                for part in self._parts.values():
                    if part.needs_device and not part.is_stopped:
                        stop_part(part, Postponed())
                self._changed.wait()

    def unload(self, unit: str) -> None:
        with self._changed:
            for runner in self._processes.runners:
                runner.offered.discard(unit)
                runner.units.discard(unit)
                runner.send(messages.Unloaded(unit))

    # Any thread may call these.

    def tokens(self) -> set[str]:
        """Those of the leases that the worker holds."""
        with self._changed:
            leaving = (each.lease.token for _, each in self._put_backs)
            return {*self._parts, *leaving}.union(*(runner.publishing for runner in self._runners))

    def stages(self) -> Stages:
        with self._changed:
            return Stages(reason=self._reason, **Counter(part.stage for part in self._parts.values()))

    def tidy(self) -> None:
        with self._changed:
            for runner in self._runners:
                runner.send(messages.Tidy())
            # Redis may have lost the last call.
            self._is_called &= self._is_in_task
            self._call_for_run()

    @property
    def _runners(self) -> list[Runner]:
        return [self._own, *self._processes.runners]

    def _runners_for(self, unit: str) -> list[Runner]:
        """The job processes that are ready for the unit, and until there are any, the child's own threads."""
        return [runner for runner in self._processes.runners if unit in runner.units] or [self._own]

    def _begin(self, run: Run, load_seconds: float) -> None:
        services, model = self._services, run.batcher.model
        label, processor = model_label(services.settings.units[run.unit]), model.processor
        self._run = run
        offer = messages.Loaded(run.unit, model.new_processor, label, load_seconds)
        self._offer = offer if self._process_count else None
        self._admit(parts := self.parked(run.unit), run)
        if load_seconds:
            run.stop_cancelled(parts)
        self._own.send(offer._replace(new_processor=lambda: processor))
        self._offer_unit()

    def _offer_unit(self) -> None:
        for runner in self._processes.runners:
            if self._offer and self._offer.unit not in runner.offered:
                runner.offered.add(self._offer.unit)
                runner.send(self._offer)

    def _admit(self, parts: Sequence[TrackedPart], run: Run) -> None:
        self._leases.limit(self._worker_id, [part.info.token for part in parts], run.time_limit)
        for part in parts:
            self._parked.pop(part, None)
            part.is_suspect = False
            run.join(part)

    def _track_call(self, unit: str, claim: Claim) -> None:
        with self._changed:
            self._parts[claim.lease.token] = TrackedPart(
                info_of(claim), unit, self._own, False, is_in_batch=True
            )
            self._after_change()

    def _receive_own(self, *received: ToDevice) -> None:
        self._receive(self._own, *received)

    def _receive(self, runner: Runner, *received: ToDevice) -> None:
        with self._changed:
            for message in received:
                match message:
                    case messages.Took(parts):
                        self._note_taken(runner, parts)
                    case messages.Ready(unit):
                        runner.units |= runner.offered & {unit}
                    case messages.Released(tokens):
                        # A part that publishes at once is released before it has ended.
                        runner.publishing ^= set(tokens)
                    case messages.Ended(token, put_back, is_publishing):
                        runner.publishing ^= {token} if is_publishing else set()
                        self._note_end(self._parts.pop(token), put_back)
                    case _ if part := self._parts.get(message.token):
                        self._note_news(part, message)
            self._after_change()

    def _note_taken(self, runner: Runner, infos: Sequence[messages.PartInfo]) -> None:
        take, run, runner.take = runner.take, self._run, None
        assert take
        assert run
        run.feeder.note_reply(take, len(infos))
        for info in infos:
            self._parts[info.token] = part = TrackedPart(info, take.unit, runner, take.has_turn)
            run.join(part)
        if infos and len(self._processes.runners) < self._process_count:
            self._processes.start(self._process_count)
            self._offer_unit()

    def _note_news(self, part: TrackedPart, message: ToDevice) -> None:
        run = self._run if self._run and self._run.unit == part.unit else None
        match message:
            case messages.Submitted(_, number, piece, is_follow_up):
                if not part.is_stopped and (is_follow_up or not part.is_preempted):
                    queued = QueuedPiece(part, number, *piece, is_follow_up, time.monotonic())
                    part.queued.insert(0 if is_follow_up else len(part.queued), queued)
            case messages.Prepared(_, reason):
                part.is_prepared = True
                if run:
                    self._reason = _reason_for(run.batcher.model) or reason
                    run.feeder.note_prepared(part)
            case messages.HasMore():
                part.has_more = message
                if run:
                    run.feeder.note_long_job(part)
            case messages.Awaiting(_, number):
                part.awaited, part.unreported_batches = number, 0
            case messages.Away() if not (part.queued or part.is_in_batch):
                self._leave(part)
                part.is_away = True
                self._leases.limit(self._worker_id, [part.info.token], None)
                return
        if run and part in run.batcher.parts:
            run.batcher.update(part)
        elif part.needs_device and not part.is_stopped:
            part.is_away = False
            if run:
                self._admit([part], run)
            else:
                self._parked[part] = None
                self._call_for_run()

    def _note_end(self, part: TrackedPart, put_back: PutBack | None) -> None:
        part.is_stopped = True
        if put_back:
            self._put_backs.append((part.taken_at, put_back))
            self._leave(part)
        else:
            self._parked.pop(part, None)
            if self._run:
                self._run.leave(part)

    def _leave(self, part: TrackedPart) -> None:
        """The part's job goes on without the present run."""
        self._parked.pop(part, None)
        if self._run:
            self._run.leave(part)
            self._run.feeder.forget(part.info.job_id)

    def _note_death(self, runner: Runner) -> None:
        """A job process has died. Its parts are tried again, and nothing else is touched."""
        with self._changed:
            self._processes.runners = [each for each in self._processes.runners if each is not runner]
            if runner.take:
                self._note_taken(runner, [])
            if self._run:
                self._run.feeder.forget_runner(runner)
            lost = [part for part in self._parts.values() if part.runner is runner]
            for part in lost:
                self._note_end(self._parts.pop(part.info.token), None)
            tokens = runner.publishing | {part.info.token for part in lost}
            self._leases.give_up(
                *(each for each in self._leases.of_worker(self._worker_id) if each.token in tokens)
            )
            self._after_change()

    def _after_change(self) -> None:
        # Preempted parts go back together, so that they keep their order.
        if not (self._run and self._run.leaving):
            self._put_back()
        if self._run and self._run.feeder.is_on:
            self._run.advance()
        else:
            self._changed.notify_all()
        if not self.has_news.is_set():
            self.has_news.set()

    def _put_back(self) -> None:
        if parts := sorted(self._put_backs, key=lambda each: each[0]):
            self._put_backs = []
            # Housekeeping gives up the leases that are left.
            with suppress(RedisError):
                self._leases.put_back(*(put_back for _, put_back in parts))

    def _call_for_run(self) -> None:
        """Send the child a task for the parked parts. That also ends any other unit's run."""
        is_about_to_run = self._is_in_task and not self._run
        if self._parked and not (self._is_called or is_about_to_run):
            self._is_called = True
            # Housekeeping calls again.
            with suppress(RedisError, OperationalError):
                send_resume(self._services.app, self._services.redis, self._worker_id)


def _reason_for(model: AnyModel) -> str | None:
    """Why the stage arbiter has no choice to make, if it has none."""
    return ONE_AT_A_TIME if model.is_serial else BETWEEN_STEPS if model.is_stepped else None
