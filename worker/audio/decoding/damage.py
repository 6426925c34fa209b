"""The spans of a recording that are damaged or missing."""

import math

_MAX_SPANS = 100
#: Damaged spans that are closer together than this are reported as one.
_MIN_GAP_SECONDS = 1


class Damage:
    def __init__(self) -> None:
        self.spans: list[tuple[float, float]] = []

    def note(self, start: float, end: float) -> None:
        if self.spans and (start - self.spans[-1][1] < _MIN_GAP_SECONDS or len(self.spans) >= _MAX_SPANS):
            last_start, last_end = self.spans.pop()
            start, end = min(last_start, start), max(last_end, end)
        self.spans.append((start, end))

    def between(self, since: float = 0, until: float = math.inf) -> list[tuple[float, float]]:
        return [
            (max(start, since), min(end, until))
            for start, end in self.spans
            if end >= since and start < until
        ]
