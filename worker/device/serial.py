"""Running the riders of a serial unit, such as a user's function, one after another on the device's own thread.

Handing a job to another thread would cost more than a short function does, and so would claiming each job singly.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress

from speechfleet.store.jobs.leases import Claim, Leases, PutBack
from speechfleet.worker.jobs.errors import PartError
from speechfleet.worker.jobs.messages import Answered, ClaimParts, Stop, Submitted
from speechfleet.worker.jobs.postponed import Postponed
from speechfleet.worker.jobs.runner import JobRunner
from speechfleet.worker.models.base import AnyModel
from speechfleet.worker.residency.faults import is_out_of_memory, is_sticky

#: A call that takes less than this counts as quick.
_QUICK_SECONDS = 0.005
#: After this many quick calls in a row, jobs are claimed `_GROUP_JOBS` at a time instead of singly.
_MIN_QUICK_CALLS = 100
_GROUP_JOBS = 16
#: A claimed job that has not started within this time goes back to its queue, where another worker can take it.
_MAX_WAIT_SECONDS = 0.1


class SerialRun:
    def __init__(self, unit: str, model: AnyModel, runner: JobRunner, leases: Leases) -> None:
        self._unit, self._model, self._runner, self._leases = unit, model, runner, leases
        self._quick_calls = 0
        #: A device error that is yet to be raised. It is in a list so that `raise pop()` leaves no reference to the
        #: error, whose traceback keeps tensors alive.
        self._device_errors: list[Exception] = []

    def serve(self, next_request: Callable[[int], ClaimParts | None], track: Callable[[Claim], None]) -> None:
        """Run riders until `next_request` allows no more. A device error is raised once its job is put back."""
        while request := next_request(_GROUP_JOBS if self._quick_calls >= _MIN_QUICK_CALLS else 1):
            claims = self._runner.claim(request)
            if not claims:
                return
            self._run_all(claims, track)

    def _run_all(self, claims: list[Claim], track: Callable[[Claim], None]) -> None:
        waiting = deque(claims)
        timer = threading.Timer(_MAX_WAIT_SECONDS, self._put_back, [waiting])
        if len(claims) > 1:
            timer.start()
        try:
            for claim in _pop_all(waiting):
                track(claim)
                self._runner.run_inline(self._unit, claim, self._answer)
                if self._device_errors:
                    raise self._device_errors.pop()
        finally:
            timer.cancel()
            self._put_back(waiting)

    def _put_back(self, waiting: deque[Claim]) -> None:
        if claims := list(_pop_all(waiting)):
            self._leases.put_back(*(PutBack(claim.lease) for claim in claims))

    def _answer(self, message: Submitted) -> list[Answered | Stop]:
        started = time.monotonic()
        answers, stops = [], []
        try:
            answers = list(enumerate(self._model.run([message.piece.input]), message.number))
        except Exception as error:
            if is_out_of_memory(error) or is_sticky(error):
                self._device_errors.append(error)
            stops = [Stop(message.token, Postponed() if self._device_errors else PartError.of(error))]
        seconds = time.monotonic() - started
        self._quick_calls = self._quick_calls + 1 if seconds < _QUICK_SECONDS else 0
        return [Answered(message.token, answers, 0, seconds, seconds), *stops]


def _pop_all(waiting: deque[Claim]) -> Iterator[Claim]:
    """Pop claims until none is left. The timer's thread may do so at the same time, and each claim goes to only one."""
    with suppress(IndexError):
        while True:
            yield waiting.popleft()
