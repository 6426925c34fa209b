"""A leased part, as its own thread sees it: all the ways in which it waits, each of which a stop ends at once."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TypeVar

from speechfleet.contract.errors import FleetError
from speechfleet.contract.status import ENDED, Timings
from speechfleet.scheduler.policy.stage_arbiter import Stage
from speechfleet.scheduler.routing import PRIORITIES
from speechfleet.store.jobs.leases import Claim, Costs, Leases
from speechfleet.store.jobs.records import Records
from speechfleet.worker.jobs.errors import error_for
from speechfleet.worker.jobs.messages import Answered, Awaiting, Away, PartInfo, Submitted, Tell
from speechfleet.worker.jobs.postponed import Postponed
from speechfleet.worker.jobs.stage_gate import StageGate
from speechfleet.worker.models.pieces import Piece

T = TypeVar("T")

#: How often a part looks up from slow work: at first, and once it is away.
_LOOK_SECONDS, _AWAY_LOOK_SECONDS = 0.1, 0.25
#: A part that is only decoding its input goes away after this long. Any sooner, a busy CPU would be given more parts.
_DECODING_SECONDS = 2


def info_of(claim: Claim) -> PartInfo:
    lease, rank = claim.lease, PRIORITIES.index(claim.record.fields["priority"])
    return PartInfo(lease.token, lease.job_id, rank, claim.tries, claim.backoffs, bool(claim.values))


class _Turn(threading.local):
    """A part's turn at a stage. The thread that does its slow work has none."""

    stage: Stage | None = None
    began = 0.0


@dataclass(frozen=True)
class Surroundings:
    """What a part is given by its runner."""

    tell: Tell
    gate: StageGate
    #: For slow work.
    threads: Executor
    leases: Leases
    records: Records


class Part:
    def __init__(self, claim: Claim, unit: str, around: Surroundings) -> None:
        self.claim, self.unit, self.token = claim, unit, claim.lease.token
        self.tell, self.gate = around.tell, around.gate
        self._threads, self._leases, self._records = around.threads, around.leases, around.records
        #: Celery brought it, and the device process waits to hear that it is open.
        self.is_first = False
        #: Its lease has passed to `Outcomes`.
        self.is_publishing = False
        #: Closed when the part ends.
        self.files = ExitStack()
        self.spent, self.device_seconds = Timings(), 0.0
        self._turn = _Turn()
        self._submitted = self._awaited = 0
        self._work: Future[Any] | None = None
        self._activity = ""
        # The runner's other threads write these.
        self._changed = threading.Condition()
        self._answers = defaultdict[int, deque[Any]](deque)
        self._error: Exception | None = None
        self._is_preempted = False

    @property
    def costs(self) -> Costs:
        return Costs(self.spent, self.device_seconds)

    def enter(self, stage: Stage | None) -> None:
        """Leave the present stage, and wait for a turn at this one. With None, the part needs no CPU for now."""
        turn = self._turn
        if turn.stage:
            self.gate.leave(turn.stage)
            self._count_time(turn.stage, time.monotonic() - turn.began)
        if stage:
            self.gate.enter(stage)
        turn.stage, turn.began = stage, time.monotonic()

    def announce(self, activity: str, progress: float | None = None) -> None:
        """Tell the job's client what the part waits for."""
        if activity != self._activity or progress is not None:
            self._leases.announce(self.claim.lease, activity, progress)
        self._activity = activity

    def submission(self, piece: Piece, *, is_follow_up: bool = False) -> Submitted:
        """The message that submits the part's next piece."""
        self._submitted += 1
        return Submitted(self.token, self._submitted - 1, piece, is_follow_up)

    def has_answer(self, number: int) -> bool:
        return bool(self._answers.get(number))

    def collect(self, number: int, *, is_follow_up: bool = False) -> Any:
        """Wait for a piece's next answer."""
        if not self.has_answer(number):
            if self._awaited != number:
                self._awaited = number
                self.tell(Awaiting(self.token, number))
            self.wait_until(lambda: self.has_answer(number), despite_preemption=is_follow_up)
        return self._answers[number].popleft()

    def run_model(self, pieces: Sequence[Piece]) -> list[Any]:
        """A `RunModel`."""
        messages = [self.submission(piece, is_follow_up=True) for piece in pieces]
        self.tell(*messages)
        return [self.collect(message.number, is_follow_up=True) for message in messages]

    def wait_until(self, is_done: Callable[[], object], *, despite_preemption: bool = False) -> None:
        """Wait outside of any stage, and return to the present one."""
        stage = self._turn.stage
        self.enter(None)
        self._wait(is_done, None, despite_preemption=despite_preemption)
        self.enter(stage)

    def slow_work(
        self, work: Callable[[], T], limit: float | None, waits_for: Callable[[], str] | None = None
    ) -> T:
        """Do work that may block or take long, for up to `limit` seconds. After a stop, it goes on unheeded.

        For work on an input, `waits_for` says what it is blocked on, if anything.
        """
        self._wait(bool, 0)
        self._work = future = self._threads.submit(work)
        future.add_done_callback(lambda _: self.wake())
        began = time.monotonic()
        while not self._wait(future.done, _LOOK_SECONDS):
            if waits_for is None or waits_for() or time.monotonic() > began + _DECODING_SECONDS:
                self._wait_away(future, limit, waits_for or str)
        return future.result()

    def close(self) -> None:
        """Its files stay open for as long as work that it has left behind still reads them."""
        self.enter(None)
        files, work, self._work = self.files, self._work, None
        if work:
            work.add_done_callback(lambda _: files.close())
        else:
            files.close()

    # The runner calls these.

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def receive(self, message: Answered) -> None:
        with self._changed:
            for number, answer in message.answers:
                self._answers[number].append(answer)
            self.spent.queue += message.queue_seconds
            self.spent.decode += message.batch_seconds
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
        def is_stopped() -> bool:
            return bool(self._error) or (self._is_preempted and not despite_preemption)

        with self._changed:
            self._changed.wait_for(lambda: is_done() or is_stopped(), seconds)
        if is_done():
            return True
        if is_stopped():
            raise self._error or Postponed()
        return False

    def _wait_away(self, work: Future[Any], limit: float | None, waits_for: Callable[[], str]) -> None:
        """Meanwhile nobody else watches the job's state or its time limit."""
        stage, began = self._turn.stage, time.monotonic()
        self.enter(None)
        self.tell(Away(self.token))
        while not work.done():
            if activity := waits_for():
                self.announce(activity)
            if self._records.state(self.claim.lease.job_id) in (*ENDED, None):
                raise error_for("ended")
            if limit and time.monotonic() > began + limit:
                raise FleetError("timeout", f"The job made no end within its time limit of {limit:g} s.")
            self._wait(work.done, _AWAY_LOOK_SECONDS)
        self.announce("")
        self._count_time(stage, time.monotonic() - began)
        self.enter(stage)

    def _count_time(self, stage: Stage | None, seconds: float) -> None:
        if stage == "prepare":
            self.spent.prepare += seconds
        elif stage == "finalize":
            self.spent.finalize += seconds
