"""Choosing the pieces of the next batch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from speechfleet.worker.runner.jobs import Job, Piece


@dataclass(frozen=True)
class Batch:
    #: Each job's pieces of this batch are in its own `batch` attribute.
    jobs: list[Job]
    #: What it takes of the budget, with its padding.
    weight: int
    #: The budget had no room for another piece.
    is_full: bool

    @property
    def pieces(self) -> list[Piece]:
        return [piece for job in self.jobs for piece in job.batch]


def fill_batch(jobs: Sequence[Job], budget: int, *, pads: bool) -> Batch:
    """Fill a batch from `jobs`, in their order. The first ready piece always goes, even if it is over the budget.

    For a unit that pads, the pieces closest in weight to the first follow it. Otherwise the next in order do.
    """
    waiting = [job for job in jobs if job.ready]
    waiting = waiting[:1] if waiting[0].alone else [job for job in waiting if not job.alone]
    offered = [(job, piece) for job in waiting for piece in _offered(job) if piece.weight]
    if pads and offered:
        first = offered[0][1].weight
        offered.sort(key=lambda each: (not each[0].work.is_urgent, abs(each[1].weight - first)))
        offered.sort(key=lambda each: each[1] is not waiting[0].ready[0])
    chosen: set[Piece] = set()
    weight = longest = 0
    for _, piece in offered:
        longest = max(longest, piece.weight)
        grown = longest * (len(chosen) + 1) if pads else weight + piece.weight
        if chosen and grown > budget:
            break
        chosen.add(piece)
        weight = grown
    for job in waiting:
        _move_to_batch(job, chosen)
    return Batch(
        [job for job in waiting if job.batch], weight, weight >= budget or len(chosen) < len(offered)
    )


def _offered(job: Job) -> Iterator[Piece]:
    for piece in job.ready:
        yield piece
        if piece.is_awaited:
            return


def _move_to_batch(job: Job, chosen: set[Piece]) -> None:
    """A piece that needs no model goes as soon as all before it have."""
    is_in_order = True
    for piece in _offered(job):
        if piece in chosen or (is_in_order and not piece.weight):
            job.batch.append(piece)
        else:
            is_in_order = False
    job.ready = [piece for piece in job.ready if piece not in job.batch]
