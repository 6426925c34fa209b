"""Steps that the serial and the pipelined runner share: classifying errors, reporting outputs, and finalizing."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from speechfleet.worker.residency.faults import is_out_of_memory, is_sticky
from speechfleet.worker.runner.work import JobSource, Work
from speechfleet.worker.units.base import AnyUnit, Decoded, Finalized, Output


def own_error(error: Exception, works: Sequence[Work]) -> Exception:
    """Return an error that is the jobs' own. Raise one that is the device's, for the residency manager to handle."""
    if is_out_of_memory(error) or is_sticky(error):
        for work in works:
            work.suspect = True
        raise error
    return error


def report(
    source: JobSource, work: Work, decoded: Sequence[Decoded[Any]], *, last: bool
) -> Mapping[Work, Exception]:
    """Finish the outputs that follow `work.values`, and keep them. Returns the parts that must now stop."""
    try:
        outputs = [each if isinstance(each, Output) else each() for each in decoded]
    except Exception as error:
        return {work: own_error(error, [work])}
    stopped = source.report(work, outputs, last=last)
    work.values += [output.value for output in outputs]
    return stopped


def finalize(unit: AnyUnit, source: JobSource, work: Work) -> Finalized | Exception | None:
    """Build the job's result. Returns None while other parts are unfinished."""
    started = time.monotonic()
    try:
        values = source.gather(work)
        return None if values is None else unit.finalize(work.request, work.part, values)
    except Exception as error:
        return own_error(error, [work])
    finally:
        work.spent.finalize += time.monotonic() - started
