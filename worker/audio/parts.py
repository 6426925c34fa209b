"""Reading a recording part by part. The boundary (seam) between two parts lies in a pause."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from speechfleet.contract.limits import PART_SECONDS
from speechfleet.contract.results import Diarization, JobWarning
from speechfleet.worker.audio.blocks import LEAST_PART_SECONDS, Block, block_start
from speechfleet.worker.audio.decoders import MOST_CURSORS, BlockReader, Decoders
from speechfleet.worker.audio.recording import clip_spans
from speechfleet.worker.audio.samples import RATE, Samples
from speechfleet.worker.audio.source import Source
from speechfleet.worker.audio.speaker import Speaker
from speechfleet.worker.audio.voice_activity import Activity
from speechfleet.worker.audio.windows import Window

#: A seam lies this near to a multiple of a part's length. Voice activity runs on a little more, to settle.
_REACH_SECONDS, _HEARD_SECONDS = 5, 7

#: Proposes a part's first sample, or None past the end, and returns the one that all workers have agreed on.
Agree = Callable[[int, int | None], int | None]


def expected_parts(seconds: float) -> int:
    return 1 + max(0, math.floor((seconds - LEAST_PART_SECONDS) / PART_SECONDS))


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


@dataclass
class _Shared:
    """A block, which two parts need. The first to take the lock decodes it."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    block: Block | None = None
    uses: int = 0


class PartReader:
    """Reads one job's recording. Several threads may each read a different part."""

    def __init__(
        self,
        source: Source,
        agree: Agree = lambda _, sample: sample,
        channels: int | None = None,
        decoders: Decoders | None = None,
    ) -> None:
        """With a number of `channels`, excerpts have a column for each."""
        decoders = decoders or Decoders(1)
        self.source = source
        #: What a kind has learned of the recording from the parts that this worker ran.
        self.notes: dict[str, Any] = {}
        #: What the job's first part is to warn of.
        self.warnings: list[JobWarning] = []
        self._agree = agree
        self._reader = BlockReader(source, channels, decoders)
        #: How far out of order its threads may come to their parts.
        self._slack = min(decoders.threads, MOST_CURSORS) + 1
        self._lock = threading.Lock()
        #: One for each seam, so that many threads can search for theirs at once.
        self._seam_locks: dict[int, threading.Lock] = {}
        self._seams: dict[int, int | None] = {0: 0}
        #: The parts that were read and not finished, and which of them have gone back to their queue.
        self._kept: dict[int, Excerpt] = {}
        self._put_back: set[int] = set()
        self._blocks: dict[int, _Shared] = {}

    def read(self, part: int, voice: Activity, meanwhile: Callable[[], None]) -> Excerpt:
        """Read a part. `meanwhile` is called while earlier audio is skipped. If it raises, the position is kept."""
        excerpt = self._kept.get(part) or self._cut(part, voice, meanwhile)
        with self._lock:
            self._kept[part] = excerpt
            self._put_back.discard(part)
            # A preempted part is read again first, unless another worker has taken it.
            for taken in [each for each in self._put_back if each < part - self._slack]:
                self._put_back.remove(taken)
                self._kept.pop(taken, None)
        return excerpt

    def leave(self, part: int) -> None:
        """This worker no longer holds the part."""
        with self._lock:
            self._put_back |= self._kept.keys() & {part}

    def forget(self, part: int) -> None:
        with self._lock:
            self._kept.pop(part, None)

    def close(self) -> None:
        self._reader.close()

    def _cut(self, part: int, voice: Activity, meanwhile: Callable[[], None]) -> Excerpt:
        blocks = self._blocks_of(part, meanwhile)
        if (start := self._seam(part, blocks[0], voice)) is None:
            return Excerpt(blocks[0].until, blocks[0].samples[:0], [], "beyond")
        if (end := self._seam(part + 1, blocks[-1], voice)) is None:
            while not blocks[-1].is_last:
                blocks.append(self._reader.read(blocks[-1].number + 1, meanwhile))
        runs = [_between(block, start, end) for block in blocks]
        damage: list[tuple[float, float]] = []
        for since, until in (span for block in blocks for span in block.damage):
            # Two blocks may each have a share of one stretch.
            damage.append((damage.pop()[0] if damage and since <= damage[-1][1] else since, until))
        damage = clip_spans(damage, start / RATE, math.inf if end is None else end / RATE)
        samples = runs[0] if len(runs) == 1 else np.concatenate(runs)
        warnings = [*(() if part else self.warnings), *map(_warning, damage)]
        return Excerpt(start / RATE, samples, warnings, "last" if end is None else "middle")

    def _blocks_of(self, part: int, meanwhile: Callable[[], None]) -> list[Block]:
        """The one that has its start, and the one that has its end."""
        own = range(max(0, part - 1), part + 1)
        if self._reader.is_shared:
            # The neighbouring part is probably decoding the earlier block, and waiting for it would leave a decoder
            # idle.
            order = list(reversed(own) if own[0] in self._blocks else own)
        else:
            # A block that a lone cursor has gone past would cost all the sound before it again.
            position = self._reader.position
            order = list(range(min(position, own[0]), part + 1) if part - position <= self._slack else own)
        with self._lock:
            shared = {number: self._blocks.setdefault(number, _Shared()) for number in order}
        found = {}
        for number, each in shared.items():
            with each.lock:
                found[number] = each.block = each.block or self._reader.read(number, meanwhile)
        with self._lock:
            for number in own:
                shared[number].uses += 1
                if shared[number].uses > 1:
                    self._blocks.pop(number, None)
            for oldest in list(self._blocks)[: -2 * self._slack]:
                del self._blocks[oldest]
        return [found[number] for number in own]

    def _seam(self, part: int, block: Block, voice: Activity) -> int | None:
        """`block` is the one before the part's own."""
        due = part * PART_SECONDS
        if part and block.until < due + LEAST_PART_SECONDS - 1:
            return None  # All workers find the same.
        with self._seam_locks.setdefault(part, threading.Lock()):
            if part not in self._seams:
                self._seams[part] = self._agree(
                    part, None if block.is_last else _pause_near(due, block, voice)
                )
            return self._seams[part]


def _pause_near(due: int, block: Block, voice: Activity) -> int:
    around = _between(block, (due - _HEARD_SECONDS) * RATE, (due + _HEARD_SECONDS) * RATE)
    channels = np.ascontiguousarray(around.reshape(len(around), -1).T)
    probabilities = np.max([voice.probabilities(channel) for channel in channels], axis=0)
    window = Window(due - _HEARD_SECONDS, channels.mean(axis=0), probabilities)
    return round(window.split(due - _REACH_SECONDS, due + _REACH_SECONDS)[1].start * RATE)


def _between(block: Block, start: int, end: int | None) -> Samples:
    first = block_start(block.number)
    return block.samples[max(0, start - first) : None if end is None else max(0, end - first)]


def _warning(span: tuple[float, float]) -> JobWarning:
    start, end = span
    message = f"The sound from {start:.2f} s to {end:.2f} s is damaged or missing, and was skipped."
    return JobWarning(code="damaged_audio", message=message, start=round(start, 3), end=round(end, 3))


@dataclass
class AudioPart:
    """What a kind is given to read."""

    reader: PartReader
    number: int = 0
    meanwhile: Callable[[], None] = lambda: None
    #: Known once it has been read.
    place: str | None = None
    #: The enrolled voices that the job names.
    voices: Sequence[Speaker] = ()
    #: What the job's first unit found.
    speakers: Diarization | None = None
    #: By the channels' numbers, from zero.
    channel_names: Mapping[int, str] = field(default_factory=dict)

    @property
    def seconds(self) -> float:
        return self.reader.source.seconds

    @property
    def expects_more(self) -> bool:
        return self.number > 0 or expected_parts(self.seconds) > 1

    def share(self, excerpt: Excerpt, until: float) -> float:
        """How much of the recording lies between the part's start and this time."""
        whole = excerpt.end if excerpt.place == "last" else max(self.seconds, excerpt.end)
        return (until - excerpt.start) / (whole or 1)

    def finish(self) -> None:
        self.reader.forget(self.number)

    def read(self, voice: Activity) -> Excerpt:
        excerpt = self.reader.read(self.number, voice, self.meanwhile)
        self.place = excerpt.place
        return excerpt
