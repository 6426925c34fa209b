"""Running a serial unit's riders on the device's own thread, one after another.

Passing each job between threads, and claiming it in a call of its own, would cost more than a short function does.
"""

import time
from collections.abc import Callable

from speechfleet.store.jobs.leases import Claim
from speechfleet.worker.jobs.errors import Fault
from speechfleet.worker.jobs.messages import Answered, Stop, Submitted, Take
from speechfleet.worker.jobs.runner import JobRunner
from speechfleet.worker.postponed import Postponed
from speechfleet.worker.residency.faults import is_out_of_memory, is_sticky
from speechfleet.worker.units.base import AnyModel


def run_riders(
    unit: str,
    model: AnyModel,
    runner: JobRunner,
    next_take: Callable[[], Take | None],
    track: Callable[[Claim], None],
) -> None:
    """A fault of the device is raised, once its job is back in the queue."""
    faults: list[Exception] = []

    def answer(message: Submitted) -> list[Answered | Stop]:
        started, answers, stops = time.monotonic(), [], []
        try:
            answers = list(enumerate(model.run([message.piece.input]), message.number))
        except Exception as error:
            if is_out_of_memory(error) or is_sticky(error):
                faults.append(error)
            stops = [Stop(message.token, Postponed() if faults else Fault.of(error))]
        seconds = time.monotonic() - started
        return [Answered(message.token, answers, 0, seconds, seconds), *stops]

    claims = runner.claim(next_take())
    while claims:
        track(claims[0])
        following = runner.run_here(unit, claims[0], answer, next_take)
        if faults:
            raise faults.pop()
        claims = runner.claim(next_take()) if following is None else following
