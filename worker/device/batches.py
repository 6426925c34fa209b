"""Choosing the pieces of the next batch."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from speechfleet.worker.device.tracking import QueuedPiece, TrackedPart
from speechfleet.worker.models.runtime.grouping import indices_by_key


class PieceBatch(NamedTuple):
    pieces: list[QueuedPiece]
    #: How much of the budget the batch uses, including padding.
    weight: int
    #: Whether the budget had no room for another piece.
    is_full: bool

    def by_part(self) -> dict[TrackedPart, list[int]]:
        """For each part in the batch, the indices of its pieces."""
        return indices_by_key(piece.part for piece in self.pieces)


def fill_batch(parts: Sequence[TrackedPart], budget: int, *, pads: bool) -> PieceBatch:
    """Fill a batch from `parts`, in their order. The first piece always goes, even if it is over the budget.

    For a model that pads, the pieces closest in weight to the first follow it, so that little padding is needed.
    """
    parts = parts[:1] if parts[0].runs_alone else [part for part in parts if not part.runs_alone]
    first, *others = chain.from_iterable(map(_eligible_pieces, parts))
    if pads:
        others.sort(key=lambda piece: (not piece.part.is_urgent, abs(piece.weight - first.weight)))
    chosen = [first]
    weight = longest = first.weight
    for piece in others:
        longest = max(longest, piece.weight)
        grown = longest * (len(chosen) + 1) if pads else weight + piece.weight
        if grown > budget:
            break
        chosen.append(piece)
        weight = grown
    return PieceBatch(chosen, weight, weight >= budget or len(chosen) <= len(others))


def _eligible_pieces(part: TrackedPart) -> Iterator[QueuedPiece]:
    """The part's queued pieces, up to the first that a listener waits for. Later ones would only delay that one."""
    for piece in part.queued:
        yield piece
        if piece.is_awaited:
            return
