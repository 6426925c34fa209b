"""Following the language through a recording, without being thrown by one doubtful window."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from speechfleet.worker.audio.windows import Window

_MIN_SPAN_SECONDS, _MAX_SPAN_SECONDS = 1.5, 5.0
#: A window shows its language with one of these probabilities, given that many seconds of speech.
_SURE = ((0.8, 1.5), (0.95, 0.8))
_SPAN_SPEECH_SECONDS = 0.8
#: For a change, one of two neighbouring spans is this sure, and each prefers its own language by the margin.
_SURE_OF_SPAN, _MARGIN = 0.9, 0.15
_LOYALTY = 3.0

Probabilities = dict[str, float]


def spans_of(window: Window) -> list[tuple[float, float]]:
    """The times to detect the language in: the whole window, then each few seconds between its pauses."""
    phrases = _phrases(window)
    return [(each.start, each.end) for each in [window, *(phrases if len(phrases) > 1 else [])]]


def _phrases(window: Window) -> list[Window]:
    if window.seconds <= _MAX_SPAN_SECONDS:
        return [window]
    halves = window.split(window.start + _MIN_SPAN_SECONDS, window.end - _MIN_SPAN_SECONDS)
    return [phrase for half in halves for phrase in _phrases(half)]


@dataclass(frozen=True)
class Reading:
    """The language probabilities of one window."""

    window: Window
    times: Sequence[tuple[float, float]]
    #: For each of `times`, which are `spans_of(window)`.
    spans: Sequence[Probabilities]

    @cached_property
    def _spoken(self) -> list[tuple[float, float, Probabilities]]:
        """The start, the seconds of speech and the probabilities of each span that has enough speech to judge."""
        spans = [
            (t[0], self.window.speech_seconds(*t), each)
            for t, each in zip(self.times, self.spans, strict=True)
        ]
        return [span for span in spans[1:] if span[1] >= _SPAN_SPEECH_SECONDS]

    @cached_property
    def probabilities(self) -> Probabilities:
        """The whole window's probabilities, averaged with its spans', which an accent misleads less often."""
        whole, total = self.spans[0], sum(seconds for _, seconds, _ in self._spoken)
        if not total:
            return whole
        return {
            code: (whole[code] + sum(seconds * span[code] for _, seconds, span in self._spoken) / total) / 2
            for code in whole
        }

    def change(self) -> float | None:
        """The time at which the language seems to change. Decoded whole, such a window would lose one side."""
        changes = []
        for (_, _, before), (time, _, after) in itertools.pairwise(self._spoken):
            old, new = _likeliest(before), _likeliest(after)
            margin = min(before[old] - before[new], after[new] - after[old])
            if margin >= _MARGIN and max(before[old], after[new]) >= _SURE_OF_SPAN:
                changes.append((margin, time))
        return max(changes)[1] if changes else None

    def sure(self) -> str | None:
        probabilities = self.probabilities
        code, spoken = _likeliest(probabilities), self.window.speech_seconds()
        return (
            code
            if any(probabilities[code] >= probability and spoken >= seconds for probability, seconds in _SURE)
            else None
        )


class LanguageTracker:
    """One job's languages. A doubtful window takes one that the job has clearly shown."""

    def __init__(self) -> None:
        self._shown: dict[str, None] = {}
        self._evidence: Counter[str] = Counter()
        self._current: str | None = None

    def observe(self, reading: Reading) -> None:
        """Note a window. A batch is observed before any choice, so a doubtful opening gains from what follows."""
        if code := reading.sure():
            self._shown[code] = None
        weight = 1000 * reading.window.speech_seconds()
        self._evidence.update(
            {code: round(weight * probability) for code, probability in reading.probabilities.items()}
        )

    def choose(self, reading: Reading) -> str:
        probabilities = reading.probabilities
        known = {
            code: probabilities[code] * (_LOYALTY if code == self._current else 1) for code in self._shown
        }
        self._current = reading.sure() or (
            _likeliest(known) if known else self._evidence.most_common(1)[0][0]
        )
        return self._current


def _likeliest(probabilities: Probabilities) -> str:
    return max(probabilities, key=probabilities.__getitem__)
