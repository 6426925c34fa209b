"""Saving what a part has decoded, so that a crash loses at most a batch, and collecting it when the job is done."""

from collections.abc import Sequence
from typing import Any

from speechfleet.contract.errors import FleetError
from speechfleet.store.jobs.leases import Lease, Leases, Refusal
from speechfleet.store.jobs.parts import Parts
from speechfleet.worker.jobs.retry_policy import error_for
from speechfleet.worker.runner.work import Work
from speechfleet.worker.units.base import AnyUnit, Output


def is_whole_job(work: Work) -> bool:
    return work.part is None or (work.part.number == 0 and work.part.place == "last")


def save_outputs(
    leases: Leases,
    lease: Lease,
    unit: AnyUnit,
    model: str,
    work: Work,
    outputs: Sequence[Output[Any]],
    *,
    last: bool,
) -> Refusal | None:
    streamed = [each for output in outputs for each in output.streamed if work.is_streamed]
    last = last and is_whole_job(work) and not work.next_unit
    if last and not streamed and not work.values:
        return None  # The outcome is committed next, and has all of it.
    values, progress = unit.dump([output.value for output in outputs]), work.share * outputs[-1].progress
    values = list(map(work.seal.close, values)) if work.seal else values
    return leases.report(lease, progress, len(work.values), values, streamed, model, last=last)


def load_values(unit: AnyUnit, work: Work, saved: Sequence[Any]) -> list[Any]:
    return unit.load(list(map(work.seal.open, saved)) if work.seal else saved)


def finish_part(parts: Parts, lease: Lease, unit: AnyUnit, work: Work) -> Sequence[Any] | None:
    """Returns the values of all the job's parts, if this was the last to finish."""
    assert work.part
    # A job's parts wait for each other and share batches, and its timings must not count that twice.
    work.spent.decode, work.spent.queue = work.device_seconds, 0 if lease.part else work.spent.queue
    count = parts.finish(lease, work.part.place, len(work.values), work.spent, work.device_seconds)
    if isinstance(count, str):
        raise error_for(count)
    values = []
    for dumped in parts.values(lease.job_id, count):
        if dumped is None:
            raise FleetError("unit_failed", "Redis has lost a finished part. Send the job again.")
        values += load_values(unit, work, dumped)
    return values if count else None
