"""Cutting live sound into turns, and each turn into the utterances that become jobs."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from speechfleet.gateway.live import pcm
from speechfleet.gateway.live.vad import FRAME_SECONDS

MAX_PAUSE_MS = 10_000
#: These lengths are in frames of 32 ms. Less speech than the first is a click.
_MIN_SPEECH = 3
#: An utterance keeps this much of the pause after it. Its text is asked for then, before the pause has ended it.
_TAIL = 3
#: A long utterance ends at a pause of this length, though its turn goes on.
_BREATH = 8
_PARTIAL_EVERY = 31
#: A forced cut lies in this last share of an utterance. No partial text reaches into it, or deltas would come twice.
_CUT_SHARE = 0.25
_SILENT_RMS = 30
#: Once speech has begun, it goes on until its probability is under this share of the threshold.
_HYSTERESIS = 0.4


@dataclass(frozen=True)
class TurnRules:
    """The lengths are in seconds."""

    #: The pause that ends a turn. With None, only a commit does.
    pause: float | None
    threshold: float = 0.5
    #: The sound that is kept before speech.
    lead: float = 0.5
    #: From this length on, a breath ends an utterance. At the next it is cut where speech is least likely.
    long: float = 15
    longest: float = 25


@dataclass(frozen=True)
class Utterance:
    turn: int
    sound: bytes
    #: In seconds of the stream: where the sound begins, and where its speech ends.
    start: float
    end: float
    seconds: float
    is_final: bool
    #: It ends in a pause, so the final one will have the same sound unless speech goes on.
    is_settled: bool


@dataclass(frozen=True)
class TurnStarted:
    turn: int
    at: float


@dataclass(frozen=True)
class TurnEnded:
    turn: int
    at: float
    #: False if a commit ended it before any speech was found.
    had_started: bool


Cut = Utterance | TurnStarted | TurnEnded


class Utterances:
    def __init__(self, rate: int, rules: TurnRules, hear: Callable[[bytes], float]) -> None:
        """`hear` gives a frame's probability of speech."""
        self.rules, self._hear, self._rate = rules, hear, rate
        self.turn, self._has_started = 0, False
        self._unread = bytearray()
        self._frames: list[bytes] = []
        self._probabilities: list[float] = []
        #: The stream's seconds before those frames.
        self._start = 0.0
        #: How many of the frames are speech, and the frames since the first of those, the last, and a partial text.
        self._spoken = self._age = self._quiet = self._unasked = 0

    @property
    def is_empty(self) -> bool:
        return not (self._has_started or self._frames or self._unread)

    @property
    def is_mid_word(self) -> bool:
        return self._has_started and self._quiet < _TAIL

    def add(self, sound: bytes) -> Iterator[Cut]:
        self._unread += sound
        while len(self._unread) >= (size := 2 * round(self._rate * FRAME_SECONDS)):
            frame = bytes(self._unread[:size])
            del self._unread[:size]
            yield from self._step(frame)

    def flush(self) -> Iterator[Cut]:
        """End the turn, if speech has begun one."""
        if self._has_started:
            yield from self._end_turn(self._settled_count if self._spoken else 0)

    def commit(self) -> Iterator[Cut]:
        """End the turn with all the sound there is, in which a worker may find speech that was missed here."""
        self._take_unread()
        yield from self._end_turn(len(self._frames))

    def clear(self) -> TurnEnded:
        """End the turn without the sound that is left."""
        self._take_unread()
        self._drop(len(self._frames))
        return self._next_turn()

    def change_rate(self, rate: int) -> Iterator[Cut]:
        if rate != self._rate:
            yield from self.commit() if self._has_started else ()
            self.clear()
            self._rate = rate

    @property
    def _settled_count(self) -> int:
        return len(self._frames) - max(0, self._quiet - _TAIL)

    def _step(self, frame: bytes) -> Iterator[Cut]:
        rules, probability = self.rules, self._hear(frame)
        pause = math.inf if rules.pause is None else rules.pause
        is_going_on = self._spoken >= _MIN_SPEECH and not self._quiet
        is_speech = probability >= rules.threshold * (_HYSTERESIS if is_going_on else 1)
        self._frames.append(frame)
        self._probabilities.append(probability)
        self._spoken, self._quiet = self._spoken + is_speech, 0 if is_speech else self._quiet + 1
        if self._spoken < _MIN_SPEECH and self._quiet >= _BREATH:
            self._spoken = 0
        self._age = self._age + 1 if self._spoken else 0
        if self._spoken >= _MIN_SPEECH and not self._has_started:
            self._has_started = True
            yield TurnStarted(self.turn, round(self._start, 3))
        if self._has_started and self._quiet >= max(_TAIL, pause / FRAME_SECONDS):
            yield from self.flush()
        elif self._spoken >= _MIN_SPEECH:
            yield from self._within_turn()
        elif not self._spoken and (excess := len(self._frames) - round(rules.lead / FRAME_SECONDS)) > 0:
            yield from self._without_speech(excess)

    def _without_speech(self, excess: int) -> Iterator[Utterance]:
        """A caller that commits wants all its sound read, and a worker hears whispering where this model doesn't."""
        if self.rules.pause is not None:
            self._drop(excess)
            return
        levels = [pcm.rms(frame, 2) for frame in self._frames]
        count = min(range(3 * len(levels) // 4, len(levels)), key=levels.__getitem__)
        if max(levels[:count]) > _SILENT_RMS:
            yield self._utterance(count, is_final=True)
        self._drop(count)

    def _within_turn(self) -> Iterator[Utterance]:
        rules, seconds = self.rules, self._age * FRAME_SECONDS
        self._unasked += 1
        if seconds >= rules.long and self._quiet >= _BREATH:
            yield self._cut(self._settled_count)
        elif seconds >= rules.longest:
            yield self._cut(self._least_likely())
        elif seconds >= (1 - _CUT_SHARE) * rules.longest:
            return
        elif (self._quiet == _TAIL and rules.pause is not None) or (
            not self._quiet and self._unasked >= _PARTIAL_EVERY
        ):
            self._unasked = 0
            yield self._utterance(len(self._frames), is_final=False)

    def _least_likely(self) -> int:
        """The middle of the clearest pause near the utterance's end."""
        sums, count = [0, *itertools.accumulate(self._probabilities)], len(self._frames)
        return min(
            range(count - int(_CUT_SHARE * self._age), count - _BREATH),
            key=lambda at: sum((sums[at + reach] - sums[at - reach]) / reach for reach in (1, _BREATH)),
        )

    def _end_turn(self, count: int) -> Iterator[Cut]:
        if count:
            yield self._cut(count)
        yield self._next_turn()

    def _next_turn(self) -> TurnEnded:
        ended = TurnEnded(
            self.turn, round(self._start + self._seconds(len(self._frames)), 3), self._has_started
        )
        self.turn, self._has_started, self._spoken = self.turn + 1, False, 0
        self._age = self._unasked = 0
        return ended

    def _utterance(self, count: int, *, is_final: bool) -> Utterance:
        end = min(count, len(self._frames) - self._quiet) if self._spoken else count
        times = round(self._start, 3), round(self._start + self._seconds(end), 3), self._seconds(count)
        return Utterance(self.turn, b"".join(self._frames[:count]), *times, is_final, self._quiet >= _TAIL)

    def _cut(self, count: int) -> Utterance:
        utterance = self._utterance(count, is_final=True)
        self._drop(count)
        self._spoken = max(0, len(self._frames) - self._quiet)
        self._age, self._unasked = len(self._frames) if self._spoken else 0, 0
        return utterance

    def _take_unread(self) -> None:
        if rest := bytes(self._unread[: len(self._unread) // 2 * 2]):
            self._frames.append(rest)
            self._probabilities.append(0)
            self._quiet += 1
        self._unread.clear()

    def _drop(self, count: int) -> None:
        self._start += self._seconds(count)
        del self._frames[:count], self._probabilities[:count]

    def _seconds(self, count: int) -> float:
        return sum(map(len, self._frames[:count])) / 2 / self._rate
