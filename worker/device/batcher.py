"""The batcher: the parts of one run, and their pieces' way through the model. It does no I/O, and has no lock."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from speechfleet.scheduler.policy.batch_size import BatchSize
from speechfleet.worker.device.batches import Batch, fill_batch
from speechfleet.worker.device.tracking import QueuedPiece, Runner, TrackedPart
from speechfleet.worker.jobs.errors import Fault
from speechfleet.worker.jobs.messages import Answered, Stop
from speechfleet.worker.models.base import AnyModel
from speechfleet.worker.models.pieces import Interim
from speechfleet.worker.residency.faults import is_out_of_memory, is_sticky


class Batcher:
    def __init__(self, model: AnyModel, size: BatchSize, decode_burst: int, fill_seconds: float = 0) -> None:
        """Pieces wait up to `fill_seconds` for those that are being prepared."""
        self.model, self.size, self._fill_seconds = model, size, fill_seconds
        # A stepped model would drop the state of a piece that sits out a step.
        self._burst = 0 if model.is_stepped else decode_burst
        #: Each part, with the weight that it has queued and whether it needs its runner's CPU.
        self.parts: dict[TrackedPart, tuple[int, bool]] = {}
        self.preparing: set[TrackedPart] = set()
        #: The sums over `parts`, which are too many to walk for each message.
        self.weight = 0
        self.ranks = Counter[int]()
        self.held, self.busy = Counter[Runner](), Counter[Runner]()
        self.running: Batch | None = None
        self._due_at = math.inf

    @property
    def budget(self) -> int:
        if self.model.is_stepped:
            return min(self.model.batch_size, self.size.ceiling or self.model.batch_size)
        return self.size.size(self.model.batch_size, self.model.piece_weight)

    def update(self, part: TrackedPart) -> None:
        """Add a part, or take note of a change in it."""
        self.remove(part)
        weight, is_busy = sum(piece.weight for piece in part.queued), not (part.queued or part.is_in_batch)
        self.parts[part] = weight, is_busy
        self._count(part, 1, weight, is_busy)
        if not part.is_prepared:
            self.preparing.add(part)
        for piece in part.queued:
            self._due_at = min(self._due_at, piece.since + (0 if piece.is_awaited else self._fill_seconds))

    def remove(self, part: TrackedPart) -> None:
        if counted := self.parts.pop(part, None):
            self._count(part, -1, *counted)
            self.preparing.discard(part)

    def due_at(self, *, expects_more: bool) -> float:
        """When to begin a batch, if nothing changes. `expects_more` says that parts are being claimed."""
        if not self.weight:
            return math.inf
        may_grow = self.weight < self.budget and (expects_more or self.preparing)
        return self._due_at if may_grow else 0

    def next_batch(self) -> Batch | None:
        """None if every part with pieces is behind with its reports."""
        parts = [part for part in self.parts if part.queued and not self._is_behind(part)]
        if not parts:
            return None
        parts.sort(key=lambda part: part.turn)
        self.running = batch = fill_batch(parts, self.budget, pads=self.model.pads)
        now, taken = time.monotonic(), set(map(id, batch.pieces))
        for part in batch.by_part():
            part.queue_seconds += 0 if part.has_run or part.info.has_begun else now - part.queued[0].since
            part.queued = [piece for piece in part.queued if id(piece) not in taken]
            part.has_run = part.is_in_batch = True
            self.update(part)
        # What is left has waited already.
        self._due_at = now if self.weight else math.inf
        return batch

    def answer(self, batch: Batch, answers: Sequence[Any], seconds: float) -> None:
        self.running, messages = None, dict[Runner, list[Answered]]()
        if (most := self.model.batch_size) > 1:
            is_full = batch.is_full and not all(isinstance(answer, Interim) for answer in answers)
            self.size = self.size.after_batch(batch.weight, seconds, most, is_full=is_full)
        for part, places in batch.by_part().items():
            part.batch_seconds += seconds
            part.device_seconds += seconds * len(places) / len(batch.pieces)
            self._requeue(part, [batch.pieces[at] for at in places if isinstance(answers[at], Interim)])
            if news := [(batch.pieces[at].number, answers[at]) for at in places if _is_news(answers[at])]:
                messages.setdefault(part.runner, []).append(_answered(part, news))
        for runner, own in messages.items():
            runner.send(*own)

    def recover(self, batch: Batch, error: Exception, seconds: float) -> None:
        """After a failed batch: try half as much, or each part alone, until only the cause is left.

        Raises an error that is the device's, for the residency manager to handle.
        """
        self.running, parts = None, batch.by_part()
        for part, places in parts.items():
            part.batch_seconds += seconds
            self._requeue(part, [batch.pieces[at] for at in places])
        if is_out_of_memory(error) and len(batch.pieces) > 1:
            self.size = self.size.after_out_of_memory(batch.weight)
        elif is_out_of_memory(error) or is_sticky(error):
            for part in parts:
                part.is_suspect = True
            raise error
        elif len(parts) > 1:
            for part in parts:
                part.runs_alone = True
        else:
            self.stop(batch.pieces[0].part, Fault.of(error))

    def stop(self, part: TrackedPart, error: Exception) -> None:
        stop_part(part, error)
        if part in self.parts:
            self.update(part)

    def _count(self, part: TrackedPart, sign: int, weight: int, is_busy: bool) -> None:
        self.weight += sign * weight
        self.ranks[part.info.rank] += sign
        self.held[part.runner] += sign
        self.busy[part.runner] += sign * is_busy

    def _is_behind(self, part: TrackedPart) -> bool:
        has_enough = 0 < self._burst <= part.unreported_batches
        return has_enough and all(piece.number != part.awaited for piece in part.queued)

    def _requeue(self, part: TrackedPart, pieces: list[QueuedPiece]) -> None:
        """After a batch. The part may have been stopped or have ended meanwhile."""
        part.is_in_batch = False
        if not part.is_stopped:
            part.queued = pieces + part.queued
        if part in self.parts:
            self.update(part)


def stop_part(part: TrackedPart, error: Exception) -> None:
    """Drop a part's pieces, and have it end with this error. It is first told what its batches have cost."""
    part.queued, part.is_stopped = [], True
    part.runner.send(_answered(part, []), Stop(part.info.token, error))


def _is_news(answer: Any) -> bool:
    return not (isinstance(answer, Interim) and answer.answer is None)


def _answered(part: TrackedPart, answers: list[tuple[int, Any]]) -> Answered:
    message = Answered(part.info.token, answers, part.queue_seconds, part.batch_seconds, part.device_seconds)
    part.queue_seconds = part.batch_seconds = part.device_seconds = 0
    part.unreported_batches += 1
    part.has_turn = False
    return message
