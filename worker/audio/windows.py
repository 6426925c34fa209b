"""Cutting a stream of audio, at its pauses, into windows that hold speech."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from speechfleet.worker.audio.samples import FRAME, RATE, Samples, loudness

FRAME_SECONDS = FRAME / RATE
#: Hysteresis: a span of frames above the low probability is speech if enough of them exceed the high one.
_LOW_PROBABILITY, _HIGH_PROBABILITY = 0.2, 0.5
_MIN_SPEECH_FRAMES = 3
#: A window keeps this much audio before and after its speech.
_PAD_FRAMES = 18
#: A pause of this length ends a window, since Whisper invents words in long silences and encoding them is wasted work.
_LONG_PAUSE_FRAMES = 125
#: The kernel that scores cut points is a sum of three moving averages. The narrow one keeps a cut off a word, and the
#: wide one prefers the longer pause.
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
        """The spans of speech, in seconds from the start of the recording."""
        times = np.minimum(self.start + _speech_spans(self.probabilities) * FRAME_SECONDS, self.end)
        return [(start, end) for start, end in times.tolist()]

    def speech_seconds(self, start: float = 0, end: float = float("inf")) -> float:
        return sum(max(0.0, min(end, last) - max(start, first)) for first, last in self.speech)

    def frames(self, first: int, last: int | None = None) -> "Window":
        samples = self.samples[first * FRAME : None if last is None else last * FRAME]
        return Window(self.start + first * FRAME_SECONDS, samples, self.probabilities[first:last])

    def trimmed(self) -> "Window":
        """The window without the silence at either end, or an empty window if it holds no speech."""
        spans = _speech_spans(self.probabilities)
        if not len(spans):
            return self.frames(0, 0)
        return self.frames(max(0, int(spans[0, 0]) - _PAD_FRAMES), int(spans[-1, 1]) + _PAD_FRAMES)

    def split(self, earliest: float, latest: float) -> tuple["Window", "Window"]:
        """Split the window at the clearest pause between two times, given in seconds of the recording."""
        first, last = (max(0, round((time - self.start) / FRAME_SECONDS)) for time in (earliest, latest))
        cut = _clearest_pause(self, first, last)
        return self.frames(0, cut), self.frames(cut)


def cut_windows(
    chunks: Iterable[tuple[Samples, Samples]], max_seconds: float, start: float = 0
) -> Iterator[Window]:
    """Cut a VAD's `scan` into windows of up to `max_seconds`. `start` is the time of its first sample."""
    max_frames = int(max_seconds / FRAME_SECONDS)
    pending = Window(start, np.zeros(0, np.float32), np.zeros(0, np.float32))
    for samples, probabilities in chunks:
        if len(pending.samples):
            samples = np.concatenate([pending.samples, samples])
            probabilities = np.concatenate([pending.probabilities, probabilities])
        pending = _from_first_speech(Window(pending.start, samples, probabilities))
        while len(pending.probabilities) > max_frames + _LONG_PAUSE_FRAMES:
            window, rest = _take_window(pending, max_frames)
            if len(window.samples):
                yield window
            pending = _from_first_speech(rest)
    pending = pending.trimmed()
    while len(pending.samples):
        window, rest = _take_window(pending, max_frames)
        if len(window.samples):
            yield window
        pending = rest.trimmed()


def _take_window(pending: Window, max_frames: int) -> tuple[Window, Window]:
    """Cut the first window from `pending`, and return it with the remainder."""
    spans = _speech_spans(pending.probabilities)
    count = len(pending.probabilities)
    pauses = np.append(spans[1:, 0], count) - spans[:, 1]
    before_long_pause = spans[pauses >= _LONG_PAUSE_FRAMES, 1] + _PAD_FRAMES
    if len(before_long_pause) and before_long_pause[0] <= max_frames:
        cut = int(before_long_pause[0])
    elif count <= max_frames:
        cut = count
    else:
        # Leave at least a fifth of `max_frames` after the cut, since a very short last window is recognised poorly.
        cut = _clearest_pause(pending, max_frames // 2, min(max_frames, count - max_frames // 5))
    return pending.frames(0, cut).trimmed(), pending.frames(cut)


def _from_first_speech(pending: Window) -> Window:
    spans = _speech_spans(pending.probabilities)
    # With no speech yet, keep the last frames, since they may prove to be the start of a word.
    first = int(spans[0, 0]) if len(spans) else len(pending.probabilities) - 2 * _PAD_FRAMES
    return pending.frames(max(0, first - _PAD_FRAMES))


def _speech_spans(probabilities: Samples) -> NDArray[np.intp]:
    """The spans of speech, as rows of the first frame and the frame after the last."""
    is_above = np.concatenate([[False], probabilities > _LOW_PROBABILITY, [False]])
    spans = (is_above[1:] != is_above[:-1]).nonzero()[0].reshape(-1, 2)
    confident = (probabilities > _HIGH_PROBABILITY).nonzero()[0].searchsorted(spans)
    speech: NDArray[np.intp] = spans[confident[:, 1] - confident[:, 0] >= _MIN_SPEECH_FRAMES]
    return speech


def _clearest_pause(window: Window, first: int, last: int) -> int:
    """The frame to cut at, from `first` to `last`: the middle of the widest pause, or with no pause the quietest."""
    count = len(window.probabilities)
    last = max(1, min(last, count - 1))
    first = max(1, min(first, last))
    levels = loudness(window.samples)
    levels = np.concatenate([levels, np.zeros(count - len(levels))])
    cost = window.probabilities + 0.1 * np.minimum(levels / (np.median(levels) + 1e-12), 2)
    outside = np.ones(len(_SMOOTHING) // 2)
    score = np.convolve(np.concatenate([outside, cost, outside]), _SMOOTHING, "valid")
    return first + int(score[first : last + 1].argmin())
