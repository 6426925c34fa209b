"""A leased part, as its own thread sees it. The thread waits only in `Part`'s methods, so `stop` can end any wait."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TypeVar

from speechfleet.contract.errors import FleetError
from speechfleet.contract.status import ENDED, PartTimings
from speechfleet.scheduler.policy.stage_arbiter import Stage
from speechfleet.scheduler.routing import PRIORITIES
from speechfleet.store.jobs.leases import Claim, Costs, Leases
from speechfleet.store.jobs.records import Records
from speechfleet.worker.jobs.errors import refusal_error
from speechfleet.worker.jobs.messages import Answered, Awaiting, Detached, PartInfo, SendToDevice, Submitted
from speechfleet.worker.jobs.postponed import Postponed
from speechfleet.worker.jobs.stage_gate import StageGate
from speechfleet.worker.jobs.time_limits import timeout_message
from speechfleet.worker.models.pieces import Piece

T = TypeVar("T")

#: How often a part checks on its slow work, before and after it has detached from its run.
_POLL_SECONDS = 0.1
_DETACHED_POLL_SECONDS = 0.25
#: A part whose slow work is on the CPU, such as decoding audio, detaches from its run after this long. The run then
#: claims another part in its place, so a shorter time would overload a busy CPU.
_DETACH_AFTER_SECONDS = 2


def part_info(claim: Claim) -> PartInfo:
    lease = claim.lease
    rank = PRIORITIES.index(claim.record.fields["priority"])
    return PartInfo(lease.token, lease.job_id, rank, claim.tries, claim.backoffs, bool(claim.values))


class _CurrentStage(threading.local):
    """The stage that a part is in, and since when. It is per thread, since `run_slow`'s thread is in no stage."""

    stage: Stage | None = None
    began = 0.0


@dataclass(frozen=True)
class PartContext:
    """The runner's connections, thread pool and stage gate, which all of its parts share."""

    send_to_device: SendToDevice
    gate: StageGate
    #: The pool that `Part.run_slow` uses.
    threads: Executor
    leases: Leases
    records: Records


class Part:
    def __init__(self, claim: Claim, unit: str, context: PartContext) -> None:
        self.claim, self.unit, self.token = claim, unit, claim.lease.token
        self.send_to_device, self.gate = context.send_to_device, context.gate
        self._threads, self._leases, self._records = context.threads, context.leases, context.records
        #: Whether Celery delivered this part's message. The device process then waits for the part's `NeedsUnit`.
        self.starts_run = False
        #: Whether `Outcomes` has taken over the part's lease.
        self.is_publishing = False
        #: Files and other resources to close when the part ends.
        self.resources = ExitStack()
        self.timings = PartTimings()
        self.device_seconds = 0.0
        self._current = _CurrentStage()
        self._next_number = 0
        #: The number of the piece that the last `Awaiting` message named, so that the message is not sent twice.
        self._awaited_number = 0
        self._slow_work: Future[Any] | None = None
        self._activity = ""
        # The runner's other threads write the fields below, and notify `_changed`.
        self._changed = threading.Condition()
        self._answers = defaultdict[int, deque[Any]](deque)
        self._error: Exception | None = None
        self._is_preempted = False

    @property
    def costs(self) -> Costs:
        return Costs(self.timings, self.device_seconds)

    def enter_stage(self, stage: Stage | None) -> None:
        """Leave the present stage, and wait for a slot in `stage`. With None, the part only gives up its slot."""
        current = self._current
        if current.stage:
            self.gate.leave(current.stage)
            self._count_time(current.stage, time.monotonic() - current.began)
        if stage:
            self.gate.enter(stage)
        current.stage, current.began = stage, time.monotonic()

    def announce(self, activity: str, progress: float | None = None) -> None:
        """Set the job's `activity`, which tells its client what the part is waiting for."""
        if activity != self._activity or progress is not None:
            self._leases.announce(self.claim.lease, activity, progress)
        self._activity = activity

    def new_submission(self, piece: Piece, *, is_follow_up: bool = False) -> Submitted:
        """Number the part's next piece, and return the message that submits it."""
        message = Submitted(self.token, self._next_number, piece, is_follow_up)
        self._next_number += 1
        return message

    def has_answer(self, number: int) -> bool:
        return bool(self._answers.get(number))

    def wait_for_answer(self, number: int, *, is_follow_up: bool = False) -> Any:
        """The model's next answer to a piece. A preemption ends the wait, unless the piece came from `run_model`."""
        if not self.has_answer(number):
            if self._awaited_number != number:
                self._awaited_number = number
                self.send_to_device(Awaiting(self.token, number))
            self.wait_until(lambda: self.has_answer(number), despite_preemption=is_follow_up)
        return self._answers[number].popleft()

    def run_model(self, pieces: Sequence[Piece]) -> list[Any]:
        """Submit follow-up pieces, such as a second pass over a window, and wait for their answers."""
        messages = [self.new_submission(piece, is_follow_up=True) for piece in pieces]
        self.send_to_device(*messages)
        return [self.wait_for_answer(message.number, is_follow_up=True) for message in messages]

    def wait_until(self, is_done: Callable[[], object], *, despite_preemption: bool = False) -> None:
        """Wait for `is_done`. The part's slot in its stage is freed for other parts meanwhile, and then retaken."""
        stage = self._current.stage
        self.enter_stage(None)
        self._wait(is_done, None, despite_preemption=despite_preemption)
        self.enter_stage(stage)

    def run_slow(
        self, work: Callable[[], T], time_limit: float | None, waits_for: Callable[[], str] | None = None
    ) -> T:
        """Run `work` on another thread, and detach from the run if it blocks or takes long.

        For work on an input, `waits_for` names the I/O that it is blocked on, if any. If the part is stopped, `work`
        runs on and its result is dropped.
        """
        self._wait(lambda: False, 0)  # Raises if the part is already stopped.
        self._slow_work = future = self._threads.submit(work)
        future.add_done_callback(lambda _: self.wake())
        began = time.monotonic()
        while not self._wait(future.done, _POLL_SECONDS):
            if waits_for is None or waits_for() or time.monotonic() > began + _DETACH_AFTER_SECONDS:
                self._wait_detached(future, time_limit, waits_for)
        return future.result()

    def close(self) -> None:
        """Give up the part's slot, and close its resources once no abandoned slow work is reading them."""
        self.enter_stage(None)
        resources, work = self.resources, self._slow_work
        self._slow_work = None
        if work:
            work.add_done_callback(lambda _: resources.close())
        else:
            resources.close()

    # The runner calls the next four methods from other threads.

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def receive(self, message: Answered) -> None:
        with self._changed:
            for number, answer in message.answers:
                self._answers[number].append(answer)
            self.timings.queue += message.queue_seconds
            self.timings.decode += message.batch_seconds
            self.timings.busy += message.busy_seconds
            self.device_seconds += message.device_seconds
            self._changed.notify_all()

    def preempt(self) -> None:
        self._is_preempted = True
        self.wake()

    def stop(self, error: Exception) -> None:
        self._error = self._error or error
        self.wake()

    def _wait(
        self, is_done: Callable[[], object], seconds: float | None, *, despite_preemption: bool = False
    ) -> bool:
        """Wait up to `seconds`, and return whether `is_done`. Raises if the part is stopped or preempted first."""

        def is_stopped() -> bool:
            return bool(self._error) or (self._is_preempted and not despite_preemption)

        with self._changed:
            self._changed.wait_for(lambda: is_done() or is_stopped(), seconds)
        if is_done():
            return True
        if is_stopped():
            raise self._error or Postponed()
        return False

    def _wait_detached(
        self, work: Future[Any], time_limit: float | None, waits_for: Callable[[], str] | None
    ) -> None:
        """Wait for slow work outside the run. The part must then watch for a cancel and its time limit itself."""
        stage, began = self._current.stage, time.monotonic()
        self.enter_stage(None)
        self.send_to_device(Detached(self.token))
        while not work.done():
            if waits_for and (activity := waits_for()):
                self.announce(activity)
            if self._records.state(self.claim.lease.job_id) in (*ENDED, None):
                raise refusal_error("ended")
            if time_limit and time.monotonic() > began + time_limit:
                raise FleetError("timeout", timeout_message(time_limit))
            self._wait(work.done, _DETACHED_POLL_SECONDS)
        self.announce("")
        self._count_time(stage, time.monotonic() - began)
        self.enter_stage(stage)

    def _count_time(self, stage: Stage | None, seconds: float) -> None:
        if stage == "prepare":
            self.timings.prepare += seconds
        elif stage == "finalize":
            self.timings.finalize += seconds
