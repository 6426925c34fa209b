"""A recording's recent blocks of samples, which the threads that read its parts share."""

import itertools
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from speechfleet.contract.limits import PART_SECONDS
from speechfleet.worker.audio.decoding.converter import RUN_SECONDS
from speechfleet.worker.audio.decoding.recording import Recording
from speechfleet.worker.audio.samples import RATE, Samples
from speechfleet.worker.audio.source import Source

BLOCK = RUN_SECONDS * RATE
#: Enough for eight parts that are read in any order, and a few before them that were preempted.
_MAX_KEPT = 13 * PART_SECONDS // RUN_SECONDS


@dataclass(frozen=True)
class Block:
    samples: Samples
    #: The start and end of each damaged stretch, in seconds of the recording.
    damage: list[tuple[float, float]]


class BlockCache:
    """Decodes with one cursor, which seeks to a missing block if it can, and otherwise reads on or starts over."""

    def __init__(self, source: Source, channels: int | None) -> None:
        self.recording = Recording(source, channels=channels)
        #: The recording's length in samples, once the cursor has reached its end.
        self.length = math.inf
        self._kept: dict[int, Block] = {}
        self._cursor: Iterator[Block] | None = None
        self._next = 0
        self._waiting: list[int] = []
        self._is_busy = False
        self._changed = threading.Condition()

    def read(self, numbers: range) -> list[Block]:
        """These blocks, or as many as the recording has."""
        with self._turn(numbers.start):
            within = itertools.takewhile(lambda number: number * BLOCK <= self.length, numbers)
            return [block for number in within if (block := self._kept.get(number) or self._decode(number))]

    def drop(self, number: int) -> None:
        self._kept.pop(number, None)

    def close(self) -> None:
        self._cursor = None
        self.recording.close()

    @contextmanager
    def _turn(self, first: int) -> Iterator[None]:
        """One thread has the cursor at a time. The earliest block goes first, which saves seeks."""
        with self._changed:
            self._waiting.append(first)
            self._changed.wait_for(lambda: not self._is_busy and first == min(self._waiting))
            self._waiting.remove(first)
            self._is_busy = True
        try:
            yield
        finally:
            with self._changed:
                self._is_busy = False
                self._changed.notify_all()

    def _decode(self, number: int) -> Block | None:
        try:
            if self._cursor is None or number < self._next or (number > self._next and self.recording.seeks):
                self._next = self.recording.seek(number * BLOCK) // BLOCK
                self._cursor = self._blocks()
            for block in self._cursor:
                self._kept[self._next] = block
                self._next += 1
                for oldest in list(self._kept)[:-_MAX_KEPT]:
                    self.drop(oldest)
                if self._next > number:
                    return block
        except BaseException:
            self.close()  # Otherwise the next read would take the failed cursor for the recording's end.
            raise
        return None

    def _blocks(self) -> Iterator[Block]:
        recording = self.recording
        first, held = recording.position, [recording.silence(0)]
        for run in recording.runs():
            held.append(run)
            while recording.position >= first + BLOCK:
                samples = np.concatenate(held)
                yield Block(samples[:BLOCK], recording.damage(first / RATE, (first + BLOCK) / RATE))
                first, held = first + BLOCK, [samples[BLOCK:]]
        self.length = recording.position
        yield Block(np.concatenate(held), recording.damage(first / RATE))
