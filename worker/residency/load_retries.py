"""When to try loading a unit again: after its loader has failed, or after its remembered size didn't fit."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from speechfleet.worker.residency.faults import LoadFailed, NoRoom

logger = logging.getLogger(__name__)

_FIRST_BACKOFF_SECONDS = 2
_MAX_BACKOFF_SECONDS = 60
#: A unit whose remembered size can never fit is loaded anyway at most this often, in case that size is wrong.
_REMEASURE_EVERY_SECONDS = 600
#: A unit that has found no room for this long is loaded anyway, in case its remembered size is too large. That is done
#: only once, since the load takes memory from other programs.
_REMEASURE_AFTER_SECONDS = 60

#: A unit's name and a device's name.
_UnitOnDevice = tuple[str, str]


@dataclass(frozen=True)
class _Failure:
    #: Makes a new exception for each raise, so that none keeps an earlier traceback alive.
    new_error: Callable[[], LoadFailed]
    backoff_seconds: float
    retry_at: float


class LoadBackoff:
    """Exponential backoff for each unit whose loader fails. Meanwhile its borrowers get the last error at once."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._failures: dict[str, _Failure] = {}

    def is_waiting(self, name: str) -> bool:
        failure = self._failures.get(name)
        return failure is not None and self._clock() < failure.retry_at

    def raise_if_waiting(self, name: str) -> None:
        if self.is_waiting(name):
            raise self._failures[name].new_error()

    def note_failure(self, name: str, message: str, *, is_transient: bool, is_disk_full: bool) -> LoadFailed:
        """Start the unit's next backoff, and return the error to raise."""
        last = self._failures.get(name)
        seconds = min(2 * last.backoff_seconds, _MAX_BACKOFF_SECONDS) if last else _FIRST_BACKOFF_SECONDS
        new_error = partial(
            LoadFailed, "load_failed", message, is_transient=is_transient, is_disk_full=is_disk_full
        )
        self._failures[name] = _Failure(new_error, seconds, self._clock() + seconds)
        logger.error("%s It is not tried again for %g s.", message, seconds)
        return new_error()

    def note_success(self, name: str) -> None:
        self._failures.pop(name, None)


class Remeasuring:
    """Decides when to load a unit that seems not to fit, to measure it again.

    A remembered size is too large if something else allocated memory while the unit was being measured.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._measured_at: dict[_UnitOnDevice, float] = {}
        self._refused_since: dict[_UnitOnDevice, float] = {}

    def is_due(self, key: _UnitOnDevice, refusal: NoRoom) -> bool:
        """Note that the unit was refused, and return whether to load it all the same, to measure it."""
        now = self._clock()
        if refusal.allocation_failed:
            return False
        if refusal.can_never_fit:
            return now >= self._measured_at.get(key, -math.inf) + _REMEASURE_EVERY_SECONDS
        if key in self._measured_at:
            return False
        refused_since = self._refused_since.setdefault(key, now)
        if now < refused_since + _REMEASURE_AFTER_SECONDS:
            return False
        self._measured_at[key] = now
        return True

    def note_measured(self, key: _UnitOnDevice) -> None:
        self._measured_at[key] = self._clock()

    def note_admitted(self, key: _UnitOnDevice) -> None:
        self._refused_since.pop(key, None)
