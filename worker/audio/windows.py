"""Cutting a stream of audio, at its pauses, into windows that hold speech."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from speechfleet.worker.audio.samples import FRAME, RATE, Samples, loudness

FRAME_SECONDS = FRAME / RATE
#: A stretch above the low probability is speech if it reaches the high one.
_LOW, _HIGH = 0.2, 0.5
_MIN_SPEECH_FRAMES = 3
_PAD_FRAMES = 18
#: Whisper invents words in long silences, and encoding them is wasted work.
_LONG_PAUSE_FRAMES = 125
#: Three moving averages in one. The narrow one keeps a cut off a word, and the wide one prefers the longer pause.
_SMOOTHING = np.sum([(abs(np.arange(-12, 13)) <= reach) / (2 * reach + 1) for reach in (1, 4, 12)], axis=0)


@dataclass(frozen=True)
class Window:
    """Samples from `start` seconds on, with each frame's probability of speech."""

    start: float
    samples: Samples
    probabilities: Samples

    @property
    def seconds(self) -> float:
        return len(self.samples) / RATE

    @property
    def end(self) -> float:
        return self.start + self.seconds

    @cached_property
    def speech(self) -> list[tuple[float, float]]:
        """The stretches of speech, in seconds from the start of the recording."""
        times = np.minimum(self.start + _speech_runs(self.probabilities) * FRAME_SECONDS, self.end)
        return [(start, end) for start, end in times.tolist()]

    def speech_seconds(self, start: float = 0, end: float = float("inf")) -> float:
        return sum(max(0.0, min(end, last) - max(start, first)) for first, last in self.speech)

    def frames(self, first: int, last: int | None = None) -> "Window":
        samples = self.samples[first * FRAME : None if last is None else last * FRAME]
        return Window(self.start + first * FRAME_SECONDS, samples, self.probabilities[first:last])

    def trimmed(self) -> "Window":
        """Without the silence at either end. Empty if it holds no speech."""
        runs = _speech_runs(self.probabilities)
        if not len(runs):
            return self.frames(0, 0)
        return self.frames(max(0, int(runs[0, 0]) - _PAD_FRAMES), int(runs[-1, 1]) + _PAD_FRAMES)

    def split(self, earliest: float, latest: float) -> tuple["Window", "Window"]:
        """The two sides of the clearest pause between these times in the recording."""
        first, last = (max(0, round((time - self.start) / FRAME_SECONDS)) for time in (earliest, latest))
        cut = _clearest_pause(self, first, last)
        return self.frames(0, cut), self.frames(cut)


def cut_windows(
    blocks: Iterable[tuple[Samples, Samples]], max_seconds: float, start: float = 0
) -> Iterator[Window]:
    """Windows of up to `max_seconds`, of a stream that begins at `start`."""
    longest = int(max_seconds / FRAME_SECONDS)
    held = Window(start, np.zeros(0, np.float32), np.zeros(0, np.float32))
    for samples, probabilities in blocks:
        if len(held.samples):
            samples, probabilities = (
                np.concatenate([held.samples, samples]),
                np.concatenate([held.probabilities, probabilities]),
            )
        held = Window(held.start, samples, probabilities)
        while len((held := _from_first_speech(held)).probabilities) > longest + _LONG_PAUSE_FRAMES:
            window, held = _take(held, longest)
            if len(window.samples):
                yield window
    while len((held := held.trimmed()).samples):
        window, held = _take(held, longest)
        if len(window.samples):
            yield window


def _take(held: Window, longest: int) -> tuple[Window, Window]:
    runs = _speech_runs(held.probabilities)
    count = len(held.probabilities)
    pauses = np.append(runs[1:, 0], count) - runs[:, 1]
    before_long_pause = runs[pauses >= _LONG_PAUSE_FRAMES, 1] + _PAD_FRAMES
    if len(before_long_pause) and before_long_pause[0] <= longest:
        cut = int(before_long_pause[0])
    elif count <= longest:
        cut = count
    else:
        # Leave the last window enough to be understood.
        cut = _clearest_pause(held, longest // 2, min(longest, count - longest // 5))
    return held.frames(0, cut).trimmed(), held.frames(cut)


def _from_first_speech(held: Window) -> Window:
    runs = _speech_runs(held.probabilities)
    # With no speech yet, keep the end: it may prove to be the start of a word.
    first = int(runs[0, 0]) if len(runs) else len(held.probabilities) - 2 * _PAD_FRAMES
    return held.frames(max(0, first - _PAD_FRAMES))


def _speech_runs(probabilities: Samples) -> NDArray[np.intp]:
    """A row of first and past-the-last frame for each stretch of speech."""
    is_above = np.concatenate([[False], probabilities > _LOW, [False]])
    runs = (is_above[1:] != is_above[:-1]).nonzero()[0].reshape(-1, 2)
    sure = (probabilities > _HIGH).nonzero()[0].searchsorted(runs)
    speech: NDArray[np.intp] = runs[sure[:, 1] - sure[:, 0] >= _MIN_SPEECH_FRAMES]
    return speech


def _clearest_pause(window: Window, first: int, last: int) -> int:
    """The frame in the middle of the widest pause. In unbroken speech, the quietest moment."""
    count = len(window.probabilities)
    last = max(1, min(last, count - 1))
    first = max(1, min(first, last))
    levels = np.concatenate([levels := loudness(window.samples), np.zeros(count - len(levels))])
    cost = window.probabilities + 0.1 * np.minimum(levels / (np.median(levels) + 1e-12), 2)
    outside = np.ones(len(_SMOOTHING) // 2)
    score = np.convolve(np.concatenate([outside, cost, outside]), _SMOOTHING, "valid")
    return first + int(score[first : last + 1].argmin())
