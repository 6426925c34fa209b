"""Reading a recording part by part. The boundary (seam) between two parts lies in a pause."""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from speechfleet.contract.limits import PART_SECONDS
from speechfleet.contract.results import JobWarning
from speechfleet.worker.audio.blocks import BLOCK_SAMPLES, BlockCache
from speechfleet.worker.audio.crosstalk import without_bleed
from speechfleet.worker.audio.decoding.damage import Damage
from speechfleet.worker.audio.samples import RATE, Samples
from speechfleet.worker.audio.source import Source
from speechfleet.worker.audio.vad import Vad
from speechfleet.worker.audio.windows import Window

#: A recording's tail that is shorter than this joins the part before it.
_MIN_PART_SECONDS = 20
#: A seam lies within this distance of a multiple of `PART_SECONDS`.
_SEAM_REACH_SECONDS = 5
#: To find a seam, the VAD reads this far on each side of a multiple of `PART_SECONDS`. That is more than
#: `_SEAM_REACH_SECONDS`, since the VAD needs a little audio to settle.
_VAD_REACH_SECONDS = 7

#: A function that takes a part's number and its proposed first sample (None if the recording ends before the part), and
#: returns the value that all workers have agreed on.
AgreeSeam = Callable[[int, int | None], int | None]


def expected_parts(seconds: float) -> int:
    return 1 + max(0, math.floor((seconds - _MIN_PART_SECONDS) / PART_SECONDS))


@dataclass(frozen=True)
class DecodedPart:
    """A part's samples, which begin `start` seconds into the recording."""

    start: float
    samples: Samples
    warnings: list[JobWarning]
    #: The part's place in the recording. A header that overstates the duration gives parts "beyond" the end.
    place: Literal["middle", "last", "beyond"]
    #: For stereo in which two speakers talk at once, each one's channel. `samples` is still their mix.
    separated: Sequence[Samples] = ()

    @property
    def end(self) -> float:
        return self.start + len(self.samples) / RATE


class PartReader:
    """Reads one job's recording. Several threads may each read a different part."""

    def __init__(
        self,
        source: Source,
        agree: AgreeSeam = lambda _, sample: sample,
        channels: int | None = None,
        *,
        separates: bool = False,
    ) -> None:
        """With a number of `channels`, the samples have a column for each, and are not mixed down.

        With `separates`, a part in which a mixdown buries one channel's speaker is read again by channel.
        """
        self.source = source
        self._agree = agree
        self._blocks = BlockCache(source, channels)
        self._stereo_blocks = BlockCache(source, 2) if separates else None
        #: Seams are locked separately, so that threads can search for different seams at once.
        self._seam_locks: dict[int, threading.Lock] = {}
        self._seams: dict[int, int | None] = {0: 0}
        self._finished = {-1}

    @property
    def is_seekable(self) -> bool:
        """Whether another reader could start at any part cheaply. The value is known after `open` or `read`."""
        return self._blocks.recording.is_seekable

    def open(self) -> None:
        self._blocks.recording.seek(0)

    def read(self, part: int, vad: Vad) -> DecodedPart:
        numbers = _blocks_of(part)
        blocks = self._blocks.read(numbers)
        first = numbers.start * BLOCK_SAMPLES
        samples = np.concatenate([self._blocks.recording.silence(0), *(block.samples for block in blocks)])
        start = self._seam(part, samples, first, vad)
        if start is None:
            return DecodedPart(
                min(self._blocks.length, first + len(samples)) / RATE, samples[:0], [], "beyond"
            )
        end = self._seam(part + 1, samples, first, vad)
        # The last part reads on to the recording's end, past its usual blocks. Another worker may have declared it the
        # last after decoding less of the recording than this one does.
        rest = self._blocks.read(range(numbers.stop, 2**31)) if end is None else []
        if rest:
            blocks += rest
            samples = np.concatenate([samples, *(block.samples for block in rest)])
        damage = Damage()
        for block in blocks:
            for span in block.damage:
                damage.note(*span)
        spans = damage.between(start / RATE, math.inf if end is None else end / RATE)
        own = samples[start - first : None if end is None else end - first]
        own_numbers = range(start // BLOCK_SAMPLES, math.ceil((start + len(own)) / BLOCK_SAMPLES))
        has_overlap = any(blocks[number - numbers.start].has_overlap for number in own_numbers)
        separated = self._separate(own_numbers, start, len(own)) if has_overlap else ()
        place: Literal["middle", "last"] = "last" if end is None else "middle"
        return DecodedPart(start / RATE, own, [*map(_warning, spans)], place, separated)

    def _separate(self, numbers: range, start: int, count: int) -> Sequence[Samples]:
        if self._stereo_blocks is None:
            return ()
        frames = np.concatenate([block.samples for block in self._stereo_blocks.read(numbers)])
        for number in numbers[:-1]:  # The next part begins in the last block.
            self._stereo_blocks.drop(number)
        return without_bleed(frames[start - numbers.start * BLOCK_SAMPLES :][:count])

    def forget(self, part: int) -> None:
        """Drop a finished part's blocks, except those around a seam that an unfinished neighbour still needs."""
        self._finished.add(part)
        needed = [_blocks_of(other) for other in (part - 1, part + 1) if other not in self._finished]
        for number in set(_blocks_of(part)).difference(*needed):
            self._blocks.drop(number)

    def close(self) -> None:
        self._blocks.close()
        if self._stereo_blocks:
            self._stereo_blocks.close()

    def _seam(self, part: int, samples: Samples, first: int, vad: Vad) -> int | None:
        """The part's first sample, or None if there is no such part. `samples` begin at sample `first`."""
        due = part * PART_SECONDS
        remainder = min(self._blocks.length, first + len(samples)) / RATE - due
        if part and remainder < _MIN_PART_SECONDS - 1:
            return None  # Clearly too little audio is left for a part, so the workers need not agree on it.
        with self._seam_locks.setdefault(part, threading.Lock()):
            if part not in self._seams:
                since, until = due - _VAD_REACH_SECONDS, due + _VAD_REACH_SECONDS
                around = samples[since * RATE - first : until * RATE - first]
                pause = _pause_near(due, around, vad) if remainder >= _MIN_PART_SECONDS else None
                self._seams[part] = self._agree(part, pause)
            return self._seams[part]


def _blocks_of(part: int) -> range:
    """The blocks that a part needs: from before its first seam until it is clear whether another part follows."""
    since = max(0, part * PART_SECONDS - _VAD_REACH_SECONDS)
    until = (part + 1) * PART_SECONDS + _MIN_PART_SECONDS
    return range(since * RATE // BLOCK_SAMPLES, math.ceil(until * RATE / BLOCK_SAMPLES))


def _pause_near(due: int, around: Samples, vad: Vad) -> int:
    """The sample index of the clearest pause near `due` seconds, counting only pauses that all channels share."""
    channels = np.ascontiguousarray(around.reshape(len(around), -1).T)
    probabilities = np.max([vad.probabilities(channel) for channel in channels], axis=0)
    window = Window(due - _VAD_REACH_SECONDS, channels.mean(axis=0), probabilities)
    _, after = window.split(due - _SEAM_REACH_SECONDS, due + _SEAM_REACH_SECONDS)
    return round(after.start * RATE)


def _warning(span: tuple[float, float]) -> JobWarning:
    start, end = span
    message = f"The audio from {start:.2f} s to {end:.2f} s is damaged or missing, and was skipped."
    return JobWarning(code="damaged_audio", message=message, start=round(start, 3), end=round(end, 3))
