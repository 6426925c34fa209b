"""Load shedding for live jobs. When a unit falls behind, partial transcripts are skipped to keep final ones on time."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from speechfleet.gateway.live.endpointing import LiveUtterance

#: The latency of live jobs above which each kind of partial transcript is shed. One in mid-speech goes first, since it
#: is only shown. One at a pause usually becomes the final transcript, which is then ready sooner.
_MID_SPEECH_MAX_LATENCY_SECONDS = 0.25
_PAUSE_MAX_LATENCY_SECONDS = 0.6


class _ConcurrencyLimit:
    """An AIMD limit on the number of jobs that run at once. Fast jobs raise it slowly, and a slow job halves it."""

    def __init__(self, max_latency: float) -> None:
        self._max_latency = max_latency
        self._limit = 2.0

    def has_room(self, running: int) -> bool:
        return running + 1 <= self._limit

    def adjust(self, latency: float, running: int) -> None:
        if latency > self._max_latency:
            self._limit = max(1, self._limit / 2)
        elif not self.has_room(running):
            self._limit += 1 / (4 * self._limit)


class LoadShedder:
    """Decides which partial transcripts a unit has time for. Final ones always run."""

    def __init__(self) -> None:
        self._running = 0
        self._mid_speech = _ConcurrencyLimit(_MID_SPEECH_MAX_LATENCY_SECONDS)
        self._pause = _ConcurrencyLimit(_PAUSE_MAX_LATENCY_SECONDS)

    def has_room_for(self, partial: LiveUtterance) -> bool:
        limit = self._pause if partial.ends_in_pause else self._mid_speech
        return limit.has_room(self._running)

    @contextmanager
    def track_job(self) -> Iterator[None]:
        started = time.monotonic()
        self._running += 1
        try:
            yield
        finally:
            for limit in (self._mid_speech, self._pause):
                limit.adjust(time.monotonic() - started, self._running)
            self._running -= 1


@cache
def load_shedder(unit: str) -> LoadShedder:
    """The shedder that all of this process's live sessions on the unit share."""
    return LoadShedder()
