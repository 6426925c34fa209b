"""A cache of a recording's decoded 10 s blocks, shared by the threads that read its parts."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from speechfleet.contract.limits import PART_SECONDS
from speechfleet.worker.audio.decoding.converter import CHUNK_SECONDS
from speechfleet.worker.audio.decoding.recording import Recording
from speechfleet.worker.audio.samples import RATE, Samples
from speechfleet.worker.audio.source import Source

BLOCK_SAMPLES = CHUNK_SECONDS * RATE
#: The cache has room for 13 parts: eight that threads may be reading in any order, and five that
#: were preempted and will be read again.
_MAX_CACHED_BLOCKS = 13 * PART_SECONDS // CHUNK_SECONDS


@dataclass(frozen=True)
class Block:
    samples: Samples
    #: The damaged spans, in seconds from the start of the recording.
    damage: list[tuple[float, float]]
    #: Whether the block is a mixdown of two channels whose speakers talk at once.
    has_overlap: bool


class BlockCache:
    """Decodes blocks on demand with one decoder.

    For a missing block, the decoder seeks if the format allows it, and otherwise reads forward or restarts from the
    first byte.
    """

    def __init__(self, source: Source, channels: int | None) -> None:
        self.recording = Recording(source, channels=channels)
        #: The recording's length in samples, or infinity until the decoder has reached its end.
        self.length = math.inf
        self._cached: dict[int, Block] = {}
        self._cursor: Iterator[Block] | None = None
        self._next_number = 0
        self._waiting: list[int] = []
        self._is_busy = False
        self._changed = threading.Condition()

    def read(self, numbers: range) -> list[Block]:
        """The blocks with the given numbers, leaving out any past the recording's end."""
        with self._lock_cursor(numbers.start):
            blocks = []
            for number in numbers:
                if number * BLOCK_SAMPLES > self.length:
                    break
                if block := self._cached.get(number) or self._decode(number):
                    blocks.append(block)
            return blocks

    def drop(self, number: int) -> None:
        self._cached.pop(number, None)

    def close(self) -> None:
        self._cursor = None
        self.recording.close()

    @contextmanager
    def _lock_cursor(self, first: int) -> Iterator[None]:
        """Lock the decoder for this thread. Waiters are served in order of their `first` block, which saves seeks."""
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
            is_behind = number < self._next_number
            can_skip_ahead = number > self._next_number and self.recording.is_seekable
            if self._cursor is None or is_behind or can_skip_ahead:
                self._next_number = self.recording.seek(number * BLOCK_SAMPLES) // BLOCK_SAMPLES
                self._cursor = self._blocks()
            for block in self._cursor:
                self._cached[self._next_number] = block
                self._next_number += 1
                for oldest in list(self._cached)[:-_MAX_CACHED_BLOCKS]:
                    self.drop(oldest)
                if self._next_number > number:
                    return block
        except BaseException:
            # Discard the cursor after an error. Its generator would yield nothing more, which the next read would
            # mistake for the recording's end.
            self.close()
            raise
        return None

    def _blocks(self) -> Iterator[Block]:
        recording = self.recording
        first = recording.position
        pending = [recording.silence(0)]
        for chunk in recording.chunks():
            pending.append(chunk)
            while recording.position >= first + BLOCK_SAMPLES:
                samples = np.concatenate(pending)
                damage = recording.damage(first / RATE, (first + BLOCK_SAMPLES) / RATE)
                yield Block(samples[:BLOCK_SAMPLES], damage, first // BLOCK_SAMPLES in recording.overlaps)
                first += BLOCK_SAMPLES
                pending = [samples[BLOCK_SAMPLES:]]
        self.length = recording.position
        yield Block(
            np.concatenate(pending),
            recording.damage(first / RATE),
            first // BLOCK_SAMPLES in recording.overlaps,
        )
