"""Running a serial unit's riders on the device's own thread, one after another.

To pass a job between threads would cost more than a short function does, and so would a claim of its own.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress

from speechfleet.store.jobs.leases import Claim, Leases, PutBack
from speechfleet.worker.jobs.errors import Fault
from speechfleet.worker.jobs.messages import Answered, Stop, Submitted, Take
from speechfleet.worker.jobs.postponed import Postponed
from speechfleet.worker.jobs.runner import JobRunner
from speechfleet.worker.models.base import AnyModel
from speechfleet.worker.residency.faults import is_out_of_memory, is_sticky

#: After so many calls in a row, each of less than so many seconds, jobs are claimed so many at once.
_QUICK_CALLS, _QUICK_SECONDS, _GROUP_JOBS = 100, 0.005, 16
#: A claimed job that has not started by then goes back to its queue, where another worker can take it.
_WAIT_SECONDS = 0.1


class SerialRun:
    def __init__(self, unit: str, model: AnyModel, runner: JobRunner, leases: Leases) -> None:
        self._unit, self._model, self._runner, self._leases = unit, model, runner, leases
        self._quick_calls = 0
        #: A list, so that nothing keeps the error and its traceback once it is raised.
        self._faults: list[Exception] = []

    def serve(self, next_take: Callable[[int], Take | None], track: Callable[[Claim], None]) -> None:
        """`next_take` asks for up to so many jobs. A fault of the device is raised once its job is put back."""
        while (take := next_take(self._count)) and (claims := self._runner.claim(take)):
            self._run_all(claims, track)

    @property
    def _count(self) -> int:
        return _GROUP_JOBS if self._quick_calls >= _QUICK_CALLS else 1

    def _run_all(self, claims: list[Claim], track: Callable[[Claim], None]) -> None:
        waiting = deque(claims)
        timer = threading.Timer(_WAIT_SECONDS, self._put_back, [waiting])
        if len(claims) > 1:
            timer.start()
        try:
            for claim in _taken_from(waiting):
                track(claim)
                self._runner.run_here(self._unit, claim, self._answer)
                if self._faults:
                    raise self._faults.pop()
        finally:
            timer.cancel()
            self._put_back(waiting)

    def _put_back(self, waiting: deque[Claim]) -> None:
        if claims := list(_taken_from(waiting)):
            self._leases.put_back(*(PutBack(claim.lease) for claim in claims))

    def _answer(self, message: Submitted) -> list[Answered | Stop]:
        started, answers, stops = time.monotonic(), [], []
        try:
            answers = list(enumerate(self._model.run([message.piece.input]), message.number))
        except Exception as error:
            if is_out_of_memory(error) or is_sticky(error):
                self._faults.append(error)
            stops = [Stop(message.token, Postponed() if self._faults else Fault.of(error))]
        seconds = time.monotonic() - started
        self._quick_calls = self._quick_calls + 1 if seconds < _QUICK_SECONDS else 0
        return [Answered(message.token, answers, 0, seconds, seconds), *stops]


def _taken_from(waiting: deque[Claim]) -> Iterator[Claim]:
    """Two threads may take from it at once."""
    with suppress(IndexError):
        while True:
            yield waiting.popleft()
