"""Running one job at a time, for a kind whose decoding may last any time. No job is taken before its turn."""

import time
from collections.abc import Iterator, Sequence

from speechfleet.contract.status import Stages
from speechfleet.scheduler.stages import ONE_AT_A_TIME
from speechfleet.worker.runner.steps import finalize, own_error, report
from speechfleet.worker.runner.work import JobSource, Work
from speechfleet.worker.units.base import AnyUnit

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
        started = time.monotonic()
        try:
            decoded = unit.decode([piece])
        except Exception as error:
            return own_error(error, [work])
        finally:
            seconds = time.monotonic() - started
            work.spent.decode += seconds
            work.device_seconds += seconds
        if stop := report(source, work, decoded, last=number == len(pieces)).get(work):
            return stop
    return None
