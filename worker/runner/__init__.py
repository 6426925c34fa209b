"""The stage runner: it drives every kind through prepare, decode and finalize. The calling thread is the device's."""

from collections.abc import Sequence

from speechfleet.contract.settings import ArbiterSettings
from speechfleet.worker.runner.pipelined import PipelinedRun
from speechfleet.worker.runner.serial import run_serially
from speechfleet.worker.runner.stepped import SteppedRun
from speechfleet.worker.runner.work import JobSource, Work
from speechfleet.worker.units.base import AnyUnit

#: The host's threads share the GIL with the device's. More would prepare no faster, and would keep a card waiting.
_MOST_THREADS = 8


def run(
    unit: AnyUnit, works: Sequence[Work], source: JobSource, settings: ArbiterSettings, threads: int
) -> None:
    """Run these jobs and the riders that `source` gives, until there are no more or it calls for the device.

    Up to `threads` of them are prepared at once. One job's error never touches another. A fault of the device is
    raised, and marks the jobs that met it.
    """
    for work in works:
        work.suspect = False
    if unit.is_stepped:
        SteppedRun(unit, works, source).run()
    elif unit.overlaps:
        PipelinedRun(unit, works, source, settings, min(threads, _MOST_THREADS)).run()
    else:
        run_serially(unit, works, source)
