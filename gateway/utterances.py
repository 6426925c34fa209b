"""Cutting live sound into utterances at its pauses. It goes by loudness, since a gateway holds no model."""

import math
import sys
from array import array
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

_FRAME_SECONDS = 0.02
#: All the lengths below are in frames.
_MEMORY = 250
_LEAD = 50
#: At a short pause the text so far is requested, so that it is ready if the pause ends the utterance.
_BREATH, _PAUSE = 12, 30
#: From `_LONG` on a breath is enough, which keeps each job short.
_LONG, _LONGEST = 250, 750
_PARTIAL = 50
_LEAST_SPEECH = 4
#: This many of the loudest frames are ignored, as knocks. Gaps within a word are shorter than `_GAP`.
_KNOCK, _GAP = 20, 5
#: Speech is this many times as loud as the noise, and no quieter than this share of the loudest or than this.
_OVER_NOISE, _UNDER_PEAK, _LEAST_LEVEL = 2.5, 1 / 20, 20


@dataclass(frozen=True)
class Utterance:
    """Two with the same `start` and `end` hold the same speech."""

    sound: bytes
    #: In seconds of the stream: where the sound begins, and where its speech ends.
    start: float
    end: float
    is_final: bool
    #: It ends in a pause.
    is_settled: bool


class Utterances:
    def __init__(self, rate: int) -> None:
        self._size = 2 * round(rate * _FRAME_SECONDS)
        self._seconds = self._size / 2 / rate
        self._unread = bytearray()
        self._levels = deque[float](maxlen=_MEMORY)
        self._frames: list[bytes] = []
        #: The frames before those, those of them that are speech, and the frames since speech and since a partial.
        self._before = self._spoken = self._quiet = self._unasked = 0

    @property
    def is_mid_word(self) -> bool:
        return self._quiet < _GAP

    def add(self, sound: bytes) -> Iterator[Utterance]:
        self._unread += sound
        while len(self._unread) >= self._size:
            frame = bytes(self._unread[: self._size])
            del self._unread[: self._size]
            yield from self._step(frame)

    def flush(self) -> Iterator[Utterance]:
        if self._spoken >= _LEAST_SPEECH:
            yield self._cut(len(self._frames))

    def _step(self, frame: bytes) -> Iterator[Utterance]:
        is_speech = self._is_speech(frame)
        self._frames.append(frame)
        self._spoken, self._quiet = self._spoken + is_speech, 0 if is_speech else self._quiet + 1
        count = len(self._frames)
        if self._spoken < _LEAST_SPEECH:
            self._spoken *= self._quiet < _PAUSE  # A click
            self._drop(0 if self._spoken else max(0, count - _LEAD))
            return
        self._unasked += 1
        if self._quiet >= (_PAUSE if count < _LONG else _BREATH):
            yield self._cut(count)
        elif count >= _LONGEST:
            recent = list(self._levels)[-_LONG // 2 :]
            yield self._cut(count - len(recent) + recent.index(min(recent)) + 1)
        elif self._quiet == _BREATH or (is_speech and self._unasked >= _PARTIAL):
            self._unasked = 0
            yield self._utterance(count, is_final=False)

    def _is_speech(self, frame: bytes) -> bool:
        samples = array("h", frame)
        if sys.byteorder == "big":
            samples.byteswap()
        mean = sum(samples) / len(samples)
        self._levels.append(level := math.sqrt(max(0, math.hypot(*samples) ** 2 / len(samples) - mean**2)))
        ranked = sorted(self._levels)
        peak = ranked[max(0, len(ranked) - _KNOCK)]
        return level > max(_OVER_NOISE * ranked[0], _UNDER_PEAK * peak, _LEAST_LEVEL)

    def _utterance(self, count: int, *, is_final: bool) -> Utterance:
        end = min(count, len(self._frames) - self._quiet)
        times = (round(each * self._seconds, 3) for each in (self._before, self._before + end))
        return Utterance(
            b"".join(self._frames[:count]), next(times), next(times), is_final, self._quiet >= _BREATH
        )

    def _cut(self, count: int) -> Utterance:
        utterance = self._utterance(count, is_final=True)
        self._drop(count)
        self._spoken, self._unasked = max(0, len(self._frames) - self._quiet), 0
        return utterance

    def _drop(self, count: int) -> None:
        del self._frames[:count]
        self._before += count
