"""Running one job at a time, for a kind whose decoding may last any time. No job is taken before its turn."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any

from speechfleet.contract.status import Stages
from speechfleet.scheduler.stages import ONE_AT_A_TIME
from speechfleet.worker.runner.steps import finalize, own_error, report
from speechfleet.worker.runner.work import JobSource, Postponed, Work
from speechfleet.worker.units.base import AnyUnit, Live, Output

DECODING_ONE, _IDLE = Stages(decoding=1, reason=ONE_AT_A_TIME), Stages(reason=ONE_AT_A_TIME)


def run_serially(unit: AnyUnit, works: Sequence[Work], source: JobSource) -> None:
    for work in _with_riders(works, source):
        source.show(DECODING_ONE)
        source.end(work, _decode(unit, source, work) or finalize(unit, source, work), _IDLE)


def _with_riders(works: Sequence[Work], source: JobSource) -> Iterator[Work]:
    yield from works
    while open_rider := source.take(ahead=False):
        if work := open_rider():
            yield work


def _decode(unit: AnyUnit, source: JobSource, work: Work) -> Exception | None:
    started = time.monotonic()
    try:
        pieces = list(unit.prepare(work.request, work.part, tuple(work.values)))
    except Exception as error:
        return own_error(error, [work])
    work.spent.prepare += time.monotonic() - started
    for number, piece in enumerate(pieces, 1):
        started, progress = time.monotonic(), _Progress(source, work)
        if isinstance(piece, Live):
            piece.emit = progress.emit
        try:
            decoded = unit.decode([piece])
        except Exception as error:
            return own_error(error, [work])
        finally:
            seconds = time.monotonic() - started
            work.spent.decode += seconds
            work.device_seconds += seconds
            progress.wait()
        if stop := progress.refusal or report(source, work, decoded, last=number == len(pieces)).get(work):
            return stop
    return None


class _Progress:
    """Reports a piece's early outputs from another thread. The device's thread gets the answer at its next output."""

    def __init__(self, source: JobSource, work: Work) -> None:
        self._source, self._work = source, work
        self._last: Future[None] | None = None
        self._is_preempted = False
        self.refusal: Exception | None = None

    def emit(self, output: Output[Any]) -> None:
        self.wait()
        if self.refusal:
            raise self.refusal
        is_preempted, self._last = self._is_preempted, _reporter().submit(self._report, output)
        if is_preempted:
            raise Postponed

    def wait(self) -> None:
        if self._last:
            self._last.result()

    def _report(self, output: Output[Any]) -> None:
        self.refusal = report(self._source, self._work, [output], last=False).get(self._work)
        self._is_preempted = not self.refusal and self._source.wants_device([self._work])


@cache
def _reporter() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "progress")
