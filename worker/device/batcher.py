"""The batcher: it queues a run's pieces, forms batches, and hands out answers. Callers hold the dispatcher's lock."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from speechfleet.scheduler.policy.batch_size import BatchSize
from speechfleet.worker.device.batches import PieceBatch, fill_batch
from speechfleet.worker.device.tracking import QueuedPiece, RunnerHandle, TrackedPart
from speechfleet.worker.jobs.errors import PartError
from speechfleet.worker.jobs.messages import Answered, Stop
from speechfleet.worker.models.base import AnyModel
from speechfleet.worker.models.pieces import Interim
from speechfleet.worker.residency.faults import is_out_of_memory, is_sticky


class Batcher:
    def __init__(self, model: AnyModel, size: BatchSize, decode_burst: int, fill_seconds: float = 0) -> None:
        """A batch that isn't full waits up to `fill_seconds` for the parts that are still being prepared."""
        self.model, self.size, self._fill_seconds = model, size, fill_seconds
        # `decode_burst` makes a part sit out batches until it has checkpointed. That is turned off for continuous
        # batching, where the model drops the state of any piece that misses a batch.
        self._decode_burst = 0 if model.runs_decode_steps else decode_burst
        #: The run's parts, each with its queued weight and whether it is busy on its runner's CPU.
        self.parts: dict[TrackedPart, tuple[int, bool]] = {}
        self.preparing: set[TrackedPart] = set()
        # The next four are running totals over `parts`, which is too large to scan for every message.
        self.queued_weight = 0
        self.parts_by_rank = Counter[int]()
        self.parts_by_runner = Counter[RunnerHandle]()
        self.busy_by_runner = Counter[RunnerHandle]()
        #: The batches that are on the device: one, or two that overlap.
        self.running: list[PieceBatch] = []
        self._fill_deadline = math.inf
        self._answered_at = time.monotonic()

    @property
    def budget(self) -> int:
        """The maximum weight of the next batch."""
        if self.model.runs_decode_steps:
            return min(self.model.batch_size, self.size.ceiling or self.model.batch_size)
        return self.size.size(self.model.batch_size, self.model.piece_weight)

    @property
    def active_ranks(self) -> list[int]:
        """The ranks of the priorities that have parts in the run."""
        return [rank for rank, count in self.parts_by_rank.items() if count > 0]

    def update(self, part: TrackedPart) -> None:
        """Add a part, or recount it after a change."""
        self.remove(part)
        weight = sum(piece.weight for piece in part.queued)
        is_busy = not (part.queued or part.is_in_batch)
        self.parts[part] = weight, is_busy
        self._count(part, 1, weight, is_busy)
        if not part.is_prepared:
            self.preparing.add(part)
        for piece in part.queued:
            deadline = piece.queued_at + (0 if piece.is_awaited else self._fill_seconds)
            self._fill_deadline = min(self._fill_deadline, deadline)

    def remove(self, part: TrackedPart) -> None:
        if counted := self.parts.pop(part, None):
            self._count(part, -1, *counted)
            self.preparing.discard(part)

    def due_at(self, *, expects_more: bool) -> float:
        """When to start the next batch, if nothing changes. `expects_more` says that runners are claiming parts."""
        if not self.queued_weight:
            return math.inf
        may_grow = self.queued_weight < self.budget and (expects_more or self.preparing)
        return self._fill_deadline if may_grow else 0

    def next_batch(self) -> PieceBatch | None:
        """Take the next batch's pieces off their queues. None if every part with pieces must first checkpoint."""
        parts = [part for part in self.parts if part.queued and not self._must_report_first(part)]
        if not parts:
            return None
        parts.sort(key=lambda part: part.batch_order)
        batch = fill_batch(parts, self.budget, pads=self.model.pads)
        self.running.append(batch)
        now = time.monotonic()
        taken = set(map(id, batch.pieces))
        for part in batch.by_part():
            if not part.has_begun:
                part.queue_seconds += now - part.queued[0].queued_at
            part.queued = [piece for piece in part.queued if id(piece) not in taken]
            part.has_run = True
            part.running_batches += 1
            self.update(part)
        # The pieces that didn't fit have already waited for this batch to fill, so the next one is due at once.
        self._fill_deadline = now if self.queued_weight else math.inf
        return batch

    def answer(self, batch: PieceBatch, answers: Sequence[Any], seconds: float) -> None:
        """Send each part its answers. A piece with an `Interim` answer is unfinished, and is queued again."""
        self._end(batch)
        max_weight = self.model.batch_size
        if max_weight > 1:
            is_full = batch.is_full and not all(isinstance(answer, Interim) for answer in answers)
            self.size = self.size.after_batch(batch.weight, seconds, max_weight, is_full=is_full)
        now = time.monotonic()
        busy_seconds, self._answered_at = now - self._answered_at, now
        messages: dict[RunnerHandle, list[Answered]] = {}
        for part, indices in batch.by_part().items():
            part.batch_seconds += seconds
            share = len(indices) / len(batch.pieces)
            part.device_seconds += share * seconds
            part.busy_seconds += share * busy_seconds
            self._requeue(part, [batch.pieces[i] for i in indices if isinstance(answers[i], Interim)])
            numbered = [(batch.pieces[i].number, answers[i]) for i in indices if _has_content(answers[i])]
            if numbered:
                messages.setdefault(part.runner, []).append(_answered(part, numbered))
        for runner, own in messages.items():
            runner.send(*own)

    def recover(self, batch: PieceBatch, error: Exception, seconds: float) -> None:
        """Requeue a failed batch, to retry it at half the size or part by part until only the cause is left.

        A device error, or out-of-memory for a single piece, is raised for the residency manager to handle.
        """
        self.requeue(batch)
        parts = batch.by_part()
        for part in parts:
            part.batch_seconds += seconds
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
            self.stop(batch.pieces[0].part, PartError.of(error))

    def requeue(self, batch: PieceBatch) -> None:
        """Put back all the pieces of a batch that gave no answers."""
        self._end(batch)
        for part, indices in batch.by_part().items():
            self._requeue(part, [batch.pieces[i] for i in indices])

    def stop(self, part: TrackedPart, error: Exception) -> None:
        stop_part(part, error)
        if part in self.parts:
            self.update(part)

    def _end(self, batch: PieceBatch) -> None:
        self.running = [each for each in self.running if each is not batch]

    def _count(self, part: TrackedPart, sign: int, weight: int, is_busy: bool) -> None:
        self.queued_weight += sign * weight
        self.parts_by_rank[part.info.rank] += sign
        self.parts_by_runner[part.runner] += sign
        if is_busy:
            self.busy_by_runner[part.runner] += sign

    def _must_report_first(self, part: TrackedPart) -> bool:
        """Whether the part must checkpoint before its next batch, because it has `decode_burst` unsaved batches.

        A part that is blocked on one of its queued pieces can't checkpoint, so it is never held back.
        """
        is_over_burst = 0 < self._decode_burst <= part.unreported_batches
        return is_over_burst and all(piece.number != part.awaited_number for piece in part.queued)

    def _requeue(self, part: TrackedPart, pieces: list[QueuedPiece]) -> None:
        """Put pieces back at the head of their part's queue, unless the part was stopped during their batch."""
        part.running_batches -= 1
        if not part.is_stopped:
            part.queued = pieces + part.queued
        if part in self.parts:
            self.update(part)


def stop_part(part: TrackedPart, error: Exception) -> None:
    """Drop a part's pieces, and make it end with `error`. An empty `Answered` first delivers its timings."""
    part.queued = []
    part.is_stopped = True
    part.runner.send(_answered(part, []), Stop(part.info.token, error))


def _has_content(answer: Any) -> bool:
    return not (isinstance(answer, Interim) and answer.answer is None)


def _answered(part: TrackedPart, answers: list[tuple[int, Any]]) -> Answered:
    """The part's next `Answered` message. Building it resets the timings that it carries."""
    timings = part.queue_seconds, part.batch_seconds, part.device_seconds, part.busy_seconds
    message = Answered(part.info.token, answers, *timings)
    part.queue_seconds = part.batch_seconds = part.device_seconds = part.busy_seconds = 0
    part.unreported_batches += 1
    part.outranks_high = False
    return message
