"""Tracking the language through a recording, so that one doubtful window doesn't change it."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from speechfleet.worker.audio.samples import Samples
from speechfleet.worker.audio.windows import Window

_MIN_SPAN_SECONDS, _MAX_SPAN_SECONDS = 1.5, 5.0
#: Pairs of a minimum probability and minimum seconds of speech. A window that meets either pair has a sure language.
_SURE_THRESHOLDS = ((0.8, 1.5), (0.95, 0.8))
_MIN_SPAN_SPEECH_SECONDS = 0.8
_MAX_ABSENT_PROBABILITY = 0.05
#: A change of language is found between two neighbouring spans if either is this sure of its language, and each span
#: gives its own language a probability that is higher than the other's by the margin.
_MIN_CHANGE_PROBABILITY, _MIN_CHANGE_MARGIN = 0.9, 0.15
#: In a doubtful window, the previous window's language has its probability multiplied by this.
_CURRENT_LANGUAGE_BOOST = 3.0


def spans_of(window: Window) -> list[tuple[float, float]]:
    """The time spans to detect the language in: the whole window, then its phrases of a few seconds each."""
    phrases = _phrases(window)
    windows = [window, *phrases] if len(phrases) > 1 else [window]
    return [(each.start, each.end) for each in windows]


def _phrases(window: Window) -> list[Window]:
    if window.seconds <= _MAX_SPAN_SECONDS:
        return [window]
    halves = window.split(window.start + _MIN_SPAN_SECONDS, window.end - _MIN_SPAN_SECONDS)
    return [phrase for half in halves for phrase in _phrases(half)]


@dataclass(frozen=True)
class LanguageScores:
    """The language probabilities of one window."""

    window: Window
    times: Sequence[tuple[float, float]]
    #: The probabilities as [spans, languages], for the spans of `times`, which is `spans_of(window)`.
    spans: Samples
    codes: Sequence[str]

    @cached_property
    def _spoken(self) -> list[tuple[float, float, Samples]]:
        """The start, the seconds of speech and the probabilities of each span that has enough speech to judge."""
        spoken = []
        for (start, end), probabilities in zip(self.times[1:], self.spans[1:], strict=True):
            seconds = self.window.speech_seconds(start, end)
            if seconds >= _MIN_SPAN_SPEECH_SECONDS:
                spoken.append((start, seconds, probabilities))
        return spoken

    @cached_property
    def probabilities(self) -> Samples:
        """The whole window's probabilities averaged with its spans', as accents mislead short spans less often."""
        whole: Samples = self.spans[0]
        if not self._spoken:
            return whole
        _, seconds, spans = zip(*self._spoken, strict=True)
        return np.asarray((whole + np.average(spans, axis=0, weights=seconds)) / 2, np.float32)

    def change(self) -> float | None:
        """The time at which the language seems to change within the window, if it does.

        The window must be split there, since Whisper would otherwise drop the speech in one of the two languages.
        """
        changes = []
        for (_, _, before), (time, _, after) in itertools.pairwise(self._spoken):
            old, new = before.argmax(), after.argmax()
            margin = min(before[old] - before[new], after[new] - after[old])
            if margin >= _MIN_CHANGE_MARGIN and max(before[old], after[new]) >= _MIN_CHANGE_PROBABILITY:
                changes.append((margin, time))
        return max(changes)[1] if changes else None

    @cached_property
    def sure(self) -> int | None:
        """The index of the window's language, if that is beyond doubt."""
        likeliest = int(self.probabilities.argmax())
        spoken = self.window.speech_seconds()
        for min_probability, min_seconds in _SURE_THRESHOLDS:
            if self.probabilities[likeliest] >= min_probability and spoken >= min_seconds:
                return likeliest
        return None

    def contradicts(self, language: str) -> str | None:
        """The window's language, if it is beyond doubt and no phrase of the window is in `language`."""
        is_absent = self.spans[:, self.codes.index(language)].max() < _MAX_ABSENT_PROBABILITY
        return self.codes[self.sure] if is_absent and self.sure is not None else None


class LanguageTracker:
    """Chooses a language for each window of one job. A doubtful window gets one that another window was sure of."""

    def __init__(self, count: int) -> None:
        """Languages are known by their indices, of which there are `count`."""
        self._is_sure = np.zeros(count, np.bool_)
        self._evidence = np.zeros(count)
        self._current: int | None = None

    def observe(self, scores: LanguageScores) -> None:
        """Record a window's language scores.

        All of a batch's windows are observed before `choose` is called, so a doubtful first window gains from later
        ones.
        """
        if scores.sure is not None:
            self._is_sure[scores.sure] = True
        self._evidence += scores.window.speech_seconds() * scores.probabilities

    def choose(self, scores: LanguageScores) -> str:
        if scores.sure is not None:
            self._current = scores.sure
        elif self._is_sure.any():
            known = np.where(self._is_sure, scores.probabilities, -1)
            if self._current is not None:
                known[self._current] *= _CURRENT_LANGUAGE_BOOST
            self._current = int(known.argmax())
        else:
            self._current = int(self._evidence.argmax())
        return scores.codes[self._current]
