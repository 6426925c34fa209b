"""Reading a recording one part at a time, with each seam in a pause.

Seeking is inexact in most formats, so a reader only goes forward, and starts over to go back.
"""

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from speechfleet.contract.limits import PART_SECONDS
from speechfleet.contract.results import Diarization, JobWarning
from speechfleet.worker.audio.recording import Recording
from speechfleet.worker.audio.samples import RATE, Samples
from speechfleet.worker.audio.voice_activity import VoiceActivity
from speechfleet.worker.audio.windows import Window
from speechfleet.worker.source import Source
from speechfleet.worker.units.base import Speaker

#: A seam lies this near to a multiple of a part's length, and the voice model hears a little more to find its feet.
_REACH_SECONDS, _HEARD_SECONDS = 5, 7
#: A shorter remainder stays with the part before it.
_LEAST_SECONDS = 20
#: Parts that were read and not finished. One that made way for an urgent job is soon wanted again.
_MOST_KEPT = 16

#: Given a part and its first sample, or None if the recording ends before it, gives what all workers go by.
Agree = Callable[[int, int | None], int | None]


def expected_parts(seconds: float) -> int:
    return 1 + max(0, math.floor((seconds - _LEAST_SECONDS) / PART_SECONDS))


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
    """One job's, for one thread at a time."""

    def __init__(
        self, source: Source, agree: Agree = lambda _, sample: sample, channels: int | None = None
    ) -> None:
        """With a number of `channels`, excerpts have a column for each."""
        self.source, self._channels = source, channels
        #: What a kind has learned of the recording from the parts that this worker ran.
        self.notes: dict[str, Any] = {}
        self._agree = agree
        self._seams: dict[int, int | None] = {0: 0}
        self._kept: dict[int, Excerpt] = {}
        self._recording = Recording(source, channels=channels)
        self._runs: Generator[Samples, None, None] | None = None
        #: The sound from sample `_first` up to where the recording has been read.
        self._held: list[Samples] = []
        self._first = 0

    def read(self, part: int, voice: VoiceActivity, meanwhile: Callable[[], None]) -> Excerpt:
        """`meanwhile` is called while earlier sound is passed over. If it raises, the way so far isn't lost."""
        if part not in self._kept:
            for old in list(self._kept)[:-_MOST_KEPT]:
                self.forget(old)
            self._kept[part] = self._cut(part, voice, meanwhile)
        return self._kept[part]

    def forget(self, part: int) -> None:
        self._kept.pop(part, None)

    def close(self) -> None:
        runs, self._runs, self._held = self._runs, None, []
        if runs:
            runs.close()

    def _cut(self, part: int, voice: VoiceActivity, meanwhile: Callable[[], None]) -> Excerpt:
        first, due = max(0, part * PART_SECONDS - _HEARD_SECONDS) * RATE, (part + 1) * PART_SECONDS
        sound = self._sound(first, (due + _LEAST_SECONDS) * RATE, meanwhile)
        if (start := self._seam(part, sound, voice)) is None:
            return Excerpt(self._recording.seconds, self._recording.silence(0), [], "beyond")
        if (end := self._seam(part + 1, sound, voice)) is None:
            sound = self._sound(first, math.inf, meanwhile)
        samples = sound[start - first : None if end is None else end - first].copy()
        warnings = self._recording.warnings(start / RATE, math.inf if end is None else end / RATE)
        return Excerpt(start / RATE, samples, warnings, "last" if end is None else "middle")

    def _seam(self, part: int, sound: Samples, voice: VoiceActivity) -> int | None:
        if part not in self._seams:
            due = part * PART_SECONDS
            spare = self._recording.seconds - due - _LEAST_SECONDS
            if spare < -1:
                return None  # No worker could think otherwise.
            proposal = None
            if spare >= 0:
                start = (due - _HEARD_SECONDS) * RATE - self._first
                around = sound[start : start + 2 * _HEARD_SECONDS * RATE]
                columns = around.reshape(len(around), -1).T
                chances = np.max([voice.chances(column) for column in columns], axis=0)
                window = Window(due - _HEARD_SECONDS, columns.mean(axis=0), chances)
                proposal = round(window.split(due - _REACH_SECONDS, due + _REACH_SECONDS)[1].start * RATE)
            self._seams[part] = self._agree(part, proposal)
        return self._seams[part]

    def _sound(self, first: int, last: float, meanwhile: Callable[[], None]) -> Samples:
        """From sample `first` to `last` or a little more, as far as the recording goes."""
        if self._runs is None or first < self._first:
            self.close()
            self._recording = Recording(self.source, channels=self._channels)
            self._runs = self._recording.__iter__()
        recording, self._first = self._recording, first
        # A second early, for the resampler to settle and for a frame that lies across the start.
        recording.wanted_from = first / RATE - 1
        while recording.position < last and (run := self._next_run()) is not None:
            self._held.append(run)
            if recording.position <= first:
                self._held.clear()
                meanwhile()
        joined = np.concatenate([recording.silence(0), *self._held])
        self._held = [joined[len(joined) - max(0, recording.position - first) :]]
        return self._held[0]

    def _next_run(self) -> Samples | None:
        assert self._runs is not None
        try:
            return next(self._runs, None)
        except BaseException:
            self.close()  # The stream would seem to have ended.
            raise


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

    @property
    def seconds(self) -> float:
        return self.reader.source.seconds

    def share(self, excerpt: Excerpt, until: float) -> float:
        """How much of the recording lies between the part's start and this time."""
        whole = excerpt.end if excerpt.place == "last" else max(self.seconds, excerpt.end)
        return (until - excerpt.start) / (whole or 1)

    def finish(self) -> None:
        self.reader.forget(self.number)

    def read(self, voice: VoiceActivity) -> Excerpt:
        excerpt = self.reader.read(self.number, voice, self.meanwhile)
        self.place = excerpt.place
        return excerpt
