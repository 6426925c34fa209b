"""Reading a recording part by part. The boundary (seam) between two parts lies in a pause."""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from speechfleet.contract.limits import PART_SECONDS
from speechfleet.contract.results import JobWarning
from speechfleet.worker.audio.blocks import BLOCK, BlockCache
from speechfleet.worker.audio.decoding.damage import Damage
from speechfleet.worker.audio.samples import RATE, Samples
from speechfleet.worker.audio.source import Source
from speechfleet.worker.audio.vad import Activity
from speechfleet.worker.audio.windows import Window

#: A shorter remainder stays with the part before it.
_MIN_PART_SECONDS = 20
#: A seam lies this near to a multiple of a part's length. Voice activity runs on a little more, to settle.
_REACH_SECONDS, _HEARD_SECONDS = 5, 7

#: Proposes a part's first sample, or None past the end, and returns the one that all workers have agreed on.
Agree = Callable[[int, int | None], int | None]


def expected_parts(seconds: float) -> int:
    return 1 + max(0, math.floor((seconds - _MIN_PART_SECONDS) / PART_SECONDS))


@dataclass(frozen=True)
class Excerpt:
    """One part's sound, from `start` seconds into the recording."""

    start: float
    samples: Samples
    warnings: list[JobWarning]
    #: A header may promise parts that lie beyond the end.
    place: Literal["middle", "last", "beyond"]

    @property
    def end(self) -> float:
        return self.start + len(self.samples) / RATE


class PartReader:
    """Reads one job's recording. Several threads may each read a different part."""

    def __init__(
        self, source: Source, agree: Agree = lambda _, sample: sample, channels: int | None = None
    ) -> None:
        """With a number of `channels`, excerpts have a column for each."""
        self.source = source
        self._agree = agree
        self._blocks = BlockCache(source, channels)
        #: One for each seam, so that many threads can search for theirs at once.
        self._seam_locks: dict[int, threading.Lock] = {}
        self._seams: dict[int, int | None] = {0: 0}
        self._finished = {-1}

    @property
    def seeks(self) -> bool:
        """Whether another reader could start at any part cheaply. Known after `open` or the first `read`."""
        return self._blocks.recording.seeks

    def open(self) -> None:
        self._blocks.recording.seek(0)

    def read(self, part: int, voice: Activity) -> Excerpt:
        numbers = _blocks_of(part)
        blocks, first = self._blocks.read(numbers), numbers.start * BLOCK
        samples = np.concatenate([self._blocks.recording.silence(0), *(block.samples for block in blocks)])
        if (start := self._seam(part, samples, first, voice)) is None:
            return Excerpt(min(self._blocks.length, first + len(samples)) / RATE, samples[:0], [], "beyond")
        end = self._seam(part + 1, samples, first, voice)
        if end is None and (rest := self._blocks.read(range(numbers.stop, 2**31))):
            # The worker that proposed this ending found the recording a little shorter.
            blocks, samples = blocks + rest, np.concatenate([samples, *(block.samples for block in rest)])
        damage = Damage()
        for span in (span for block in blocks for span in block.damage):
            damage.note(*span)
        spans = damage.between(start / RATE, math.inf if end is None else end / RATE)
        own = samples[start - first : None if end is None else end - first]
        return Excerpt(start / RATE, own, [*map(_warning, spans)], "last" if end is None else "middle")

    def forget(self, part: int) -> None:
        """The part is finished. The blocks around its seams are kept until its neighbours are too."""
        self._finished.add(part)
        needed = [_blocks_of(other) for other in (part - 1, part + 1) if other not in self._finished]
        for number in set(_blocks_of(part)).difference(*needed):
            self._blocks.drop(number)

    def close(self) -> None:
        self._blocks.close()

    def _seam(self, part: int, samples: Samples, first: int, voice: Activity) -> int | None:
        """The part's first sample, or None if there is no such part. `samples` begin at sample `first`."""
        due = part * PART_SECONDS
        remainder = min(self._blocks.length, first + len(samples)) / RATE - due
        if part and remainder < _MIN_PART_SECONDS - 1:
            return None  # All workers find the same.
        with self._seam_locks.setdefault(part, threading.Lock()):
            if part not in self._seams:
                around = samples[
                    (due - _HEARD_SECONDS) * RATE - first : (due + _HEARD_SECONDS) * RATE - first
                ]
                pause = _pause_near(due, around, voice) if remainder >= _MIN_PART_SECONDS else None
                self._seams[part] = self._agree(part, pause)
            return self._seams[part]


def _blocks_of(part: int) -> range:
    """From before the part's first seam until it is clear whether another part follows."""
    since = max(0, part * PART_SECONDS - _HEARD_SECONDS)
    until = (part + 1) * PART_SECONDS + _MIN_PART_SECONDS
    return range(since * RATE // BLOCK, math.ceil(until * RATE / BLOCK))


def _pause_near(due: int, around: Samples, voice: Activity) -> int:
    channels = np.ascontiguousarray(around.reshape(len(around), -1).T)
    probabilities = np.max([voice.probabilities(channel) for channel in channels], axis=0)
    window = Window(due - _HEARD_SECONDS, channels.mean(axis=0), probabilities)
    return round(window.split(due - _REACH_SECONDS, due + _REACH_SECONDS)[1].start * RATE)


def _warning(span: tuple[float, float]) -> JobWarning:
    start, end = span
    message = f"The sound from {start:.2f} s to {end:.2f} s is damaged or missing, and was skipped."
    return JobWarning(code="damaged_audio", message=message, start=round(start, 3), end=round(end, 3))
