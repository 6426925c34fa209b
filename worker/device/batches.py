"""Choosing the pieces of the next batch."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from speechfleet.worker.device.tracking import QueuedPiece, TrackedPart
from speechfleet.worker.models.runtime.grouping import places_by


class Batch(NamedTuple):
    pieces: list[QueuedPiece]
    #: What it takes of the budget, with its padding.
    weight: int
    #: The budget had no room for another piece.
    is_full: bool

    def by_part(self) -> dict[TrackedPart, list[int]]:
        """Each part's places in the batch."""
        return places_by(piece.part for piece in self.pieces)


def fill_batch(parts: Sequence[TrackedPart], budget: int, *, pads: bool) -> Batch:
    """Fill a batch from `parts`, in their order. The first piece always goes, even if it is over the budget.

    For a model that pads, the pieces closest in weight to the first follow it. Otherwise the next in order do.
    """
    parts = parts[:1] if parts[0].runs_alone else [part for part in parts if not part.runs_alone]
    first, *others = [piece for part in parts for piece in _offered(part)]
    if pads:
        others.sort(key=lambda piece: (not piece.part.is_urgent, abs(piece.weight - first.weight)))
    chosen, weight, longest = [first], first.weight, first.weight
    for piece in others:
        longest = max(longest, piece.weight)
        grown = longest * (len(chosen) + 1) if pads else weight + piece.weight
        if grown > budget:
            break
        chosen.append(piece)
        weight = grown
    return Batch(chosen, weight, weight >= budget or len(chosen) <= len(others))


def _offered(part: TrackedPart) -> Iterator[QueuedPiece]:
    for piece in part.queued:
        yield piece
        if piece.is_awaited:
            return
