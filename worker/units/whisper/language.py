"""Following the language through a recording, without being thrown by one doubtful window."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from speechfleet.worker.audio.windows import Window

_SPAN_SECONDS = 4.5
_SURE = 0.8
_SURE_SPEECH_SECONDS = 1.5
#: A change inside a window rests on two short spans, so it needs more.
_SURE_OF_SPAN = 0.9
_LOYALTY = 3.0

Chances = dict[str, float]


def spans_of(window: Window) -> list[tuple[float, float]]:
    """The times to detect the language in: the whole window, then each few seconds of it."""
    count = round(window.seconds / _SPAN_SECONDS)
    edges = [window.start + window.seconds * step / count for step in range(count + 1)] if count > 1 else []
    return [(window.start, window.end), *itertools.pairwise(edges)]


@dataclass(frozen=True)
class Reading:
    """What the model thinks of one window's language."""

    window: Window
    #: For each of `spans_of(window)`.
    spans: Sequence[Chances]

    @property
    def chances(self) -> Chances:
        """The whole window's view, evened out by its spans', which an accent misleads less often."""
        whole, *parts = self.spans
        parts = parts or [whole]
        return {code: (whole[code] + sum(part[code] for part in parts) / len(parts)) / 2 for code in whole}

    def change(self) -> tuple[float, float] | None:
        """The times between which the language changes. Decoded whole, such a window would lose one side."""
        sure = [
            (code, (start + end) / 2)
            for (start, end), chances in list(zip(spans_of(self.window), self.spans, strict=True))[1:]
            if chances[code := _likeliest(chances)] >= _SURE_OF_SPAN
            and self.window.speech_seconds(start, end) >= _SURE_SPEECH_SECONDS
        ]
        return next(((t0, t1) for (a, t0), (b, t1) in itertools.pairwise(sure) if a != b), None)

    def sure(self) -> str | None:
        chances = self.chances
        code = _likeliest(chances)
        return (
            code if chances[code] >= _SURE and self.window.speech_seconds() >= _SURE_SPEECH_SECONDS else None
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
        self._evidence.update({code: round(weight * chance) for code, chance in reading.chances.items()})

    def choose(self, reading: Reading) -> str:
        chances = reading.chances
        known = {code: chances[code] * (_LOYALTY if code == self._current else 1) for code in self._shown}
        self._current = reading.sure() or (
            _likeliest(known) if known else self._evidence.most_common(1)[0][0]
        )
        return self._current


def _likeliest(chances: Chances) -> str:
    return max(chances, key=chances.__getitem__)
