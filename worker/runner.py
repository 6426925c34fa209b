"""The stage runner: it drives every kind through prepare, decode and finalize, for several jobs at once."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from speechfleet.contract.errors import JobCancelled
from speechfleet.contract.requests import Request
from speechfleet.contract.results import Result
from speechfleet.worker.source import Source
from speechfleet.worker.units.base import Output, Unit


@dataclass(frozen=True, eq=False)
class Work:
    """One job's share of a run."""

    request: Request
    source: Source | None
    #: Hears the number of a batch's first piece, and its outputs. It answers whether the job is still wanted.
    report: Callable[[int, Sequence[Output[Any]]], bool]


@dataclass(eq=False)
class _Progress:
    work: Work
    #: None once the last piece has been taken.
    pieces: Generator[Any, None, None] | None
    batch: list[Any] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)
    error: Exception | None = None


def run(unit: Unit[Any, Any, Any], jobs: Sequence[Work]) -> Iterator[tuple[Work, Result | Exception]]:
    """Each job with its result or its error, as soon as it ends. One job's error never touches another."""
    waiting = deque(_Progress(work, _prepare(unit, work)) for work in jobs)
    while waiting:
        sharing = _fill_batch(waiting, unit.batch_size)
        _decode(unit, [job for job in sharing if job.batch and not job.error])
        for job in sharing:
            job.batch = []
            if job.error or job.pieces is None:
                waiting.remove(job)
                yield job.work, _finalize(unit, job)


def _prepare(unit: Unit[Any, Any, Any], work: Work) -> Generator[Any, None, None]:
    yield from unit.prepare(work.request, work.source)


def _fill_batch(waiting: Sequence[_Progress], size: int) -> list[_Progress]:
    """Take pieces from the oldest jobs first, and give the jobs that were asked."""
    asked = []
    for job in waiting:
        if not size:
            break
        asked.append(job)
        try:
            while job.pieces is not None and len(job.batch) < size:
                job.batch.append(next(job.pieces))
        except StopIteration:
            job.pieces = None
        except Exception as error:
            job.error = error
        size -= len(job.batch)
    return asked


def _decode(unit: Unit[Any, Any, Any], jobs: Sequence[_Progress]) -> None:
    if not jobs:
        return
    try:
        outputs = iter(unit.decode([piece for job in jobs for piece in job.batch]))
    except Exception as error:
        if len(jobs) == 1:
            jobs[0].error = error
            return
    else:
        for job in jobs:
            own = [next(outputs) for _ in job.batch]
            if not job.work.report(len(job.values), own):
                job.error = JobCancelled("cancelled", "The job is no longer wanted.")
            job.values += [output.value for output in own]
        return
    # Alone, only the job that caused the error meets it again.
    for job in jobs:
        _decode(unit, [job])


def _finalize(unit: Unit[Any, Any, Any], job: _Progress) -> Result | Exception:
    if job.pieces is not None:
        job.pieces.close()
    try:
        return job.error or unit.finalize(job.work.request, job.values)
    except Exception as error:
        return error
