"""What both ways of running do with a job: blame it for an error, report its outputs, and build its outcome."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from speechfleet.contract.results import Result
from speechfleet.worker.residency.faults import is_out_of_memory, is_sticky
from speechfleet.worker.runner.work import Desk, Work
from speechfleet.worker.units.base import AnyUnit, Decoded, Output


def own_error(error: Exception, works: Sequence[Work]) -> Exception:
    """The error, if it is the jobs' own. The device's is raised again, for the residency manager."""
    if is_out_of_memory(error) or is_sticky(error):
        for work in works:
            work.suspect = True
        raise error
    return error


def report(
    desk: Desk, work: Work, decoded: Sequence[Decoded[Any]], *, last: bool
) -> Mapping[Work, Exception]:
    """Finish the outputs that follow `work.values`, and keep them. Gives the parts that must now stop."""
    try:
        outputs = [each if isinstance(each, Output) else each() for each in decoded]
    except Exception as error:
        return {work: own_error(error, [work])}
    stopped = desk.report(work, outputs, last=last)
    work.values += [output.value for output in outputs]
    return stopped


def finalize(unit: AnyUnit, desk: Desk, work: Work) -> Result | Exception | None:
    """There is no outcome while other parts are unfinished."""
    started = time.monotonic()
    try:
        values = desk.gather(work)
        return None if values is None else unit.finalize(work.request, work.part, values)
    except Exception as error:
        return own_error(error, [work])
    finally:
        work.spent.finalize += time.monotonic() - started
