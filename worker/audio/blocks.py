"""Decoding a recording a block at a time. A block is about a part long, and any reader finds the same samples in it."""

import math
import time
from collections.abc import Generator
from dataclasses import dataclass

import numpy as np

from speechfleet.contract.limits import PART_SECONDS
from speechfleet.worker.audio.recording import Recording
from speechfleet.worker.audio.samples import RATE, Samples
from speechfleet.worker.audio.source import Source

#: A shorter remainder stays with the part before it. Each block ends this far into a part, and so shows whether
#: there is such a part.
LEAST_PART_SECONDS = 20
_PASSING_SECONDS = 0.2


def block_start(number: int) -> int:
    """The number of a block's first sample."""
    return number and (number * PART_SECONDS + LEAST_PART_SECONDS) * RATE


@dataclass(frozen=True)
class Block:
    number: int
    samples: Samples
    #: The start and end of each damaged stretch, in seconds of the recording.
    damage: list[tuple[float, float]]
    #: Where it ends, or where the recording does if that is sooner.
    until: float
    #: Whether the audio before a block can be skipped much faster than it can be decoded.
    passes_quickly: bool

    @property
    def is_last(self) -> bool:
        return block_start(self.number) + len(self.samples) < block_start(self.number + 1)


class Cursor:
    """Reads a recording's blocks. Seeking is inexact in most formats, so it only reads forward, or starts over."""

    def __init__(self, source: Source, channels: int | None) -> None:
        self._source, self._channels = source, channels
        self._recording = Recording(source, channels=channels)
        self._runs: Generator[Samples, None, None] | None = None
        #: The sound from sample `_first` up to where the recording has been read.
        self._held: list[Samples] = []
        self._first = 0

    def read(self, number: int) -> Block | None:
        """Read a block. Returns None if skipping to it takes long, and the next call then continues the skip."""
        first, last = block_start(number), block_start(number + 1)
        if self._runs is None or first < self._first:
            self.close()
            self._recording = Recording(self._source, channels=self._channels)
            self._runs = self._recording.__iter__()
        recording, self._first = self._recording, first
        # A second early, for the resampler to settle and for a frame that lies across the start.
        recording.wanted_from = first / RATE - 1
        pause_at = time.monotonic() + _PASSING_SECONDS
        while recording.position < last and (run := self._next_run()) is not None:
            self._held.append(run)
            if recording.position <= first:
                self._held.clear()
                if time.monotonic() >= pause_at:
                    return None
        sound = np.concatenate([recording.silence(0), *self._held])
        sound = sound[len(sound) - max(0, recording.position - first) :]
        self._held, self._first = [sound[last - first :].copy()], last
        damage = recording.damage(first / RATE, last / RATE if recording.position >= last else math.inf)
        until = min(recording.seconds, last / RATE)
        return Block(number, sound[: last - first], damage, until, recording.passes_quickly)

    def close(self) -> None:
        runs, self._runs, self._held = self._runs, None, []
        if runs:
            runs.close()

    def _next_run(self) -> Samples | None:
        assert self._runs is not None
        try:
            return next(self._runs, None)
        except BaseException:
            self.close()  # The stream would seem to have ended.
            raise
