"""Admission: holding new jobs back while the fleet is at one of its limits. Accepted work never waits on it."""

import time
from collections.abc import Callable, Mapping

import redis

from speechfleet.contract.errors import FleetBusy
from speechfleet.contract.settings import AdmissionSettings
from speechfleet.contract.status import AdmissionStatus, JobCounts
from speechfleet.store.admission import PLACE_SECONDS, Line, Standing
from speechfleet.store.orders import Order

#: A job's end wakes the first in line, but a change of stage wakes nobody.
_FIRST_IN_LINE_SECONDS = 0.1


def limits_of(settings: AdmissionSettings) -> dict[str, int]:
    """The limits that are on, by the name of what each counts."""
    limits = {name: getattr(settings, f"max_{name}") for name in JobCounts.model_fields}
    return {name: limit for name, limit in limits.items() if limit and settings.enabled}


def blocking(counts: JobCounts, limits: Mapping[str, int]) -> list[str]:
    return [name for name, limit in limits.items() if getattr(counts, name) >= limit]


def admission_status(line: Line, settings: AdmissionSettings) -> AdmissionStatus:
    standing, limits = line.standing(), limits_of(settings)
    return AdmissionStatus(
        counts=JobCounts.model_validate(standing.model_dump()),
        limits={f"max_{name}": limit for name, limit in limits.items()},
        blocking=[f"max_{name}" for name in blocking(standing, limits)],
        waiting=standing.producers,
    )


def refuse_if_blocked(line: Line, settings: AdmissionSettings) -> None:
    """For a producer that won't wait, before it copies its audio in vain."""
    if (limits := limits_of(settings)) and blocking(standing := line.standing(), limits):
        raise _busy(standing, limits, 0)


def admit(
    line: Line,
    job_id: str,
    order: Order,
    settings: AdmissionSettings,
    timeout: float,
    meanwhile: Callable[[], None] = lambda: None,
) -> None:
    """Return once the job is accepted, in order of arrival. Raises FleetBusy after `timeout` seconds."""
    limits, deadline, arrival = limits_of(settings), time.monotonic() + timeout, ""
    while True:
        meanwhile()
        try:
            if not (standing := line.enter(job_id, order, limits, arrival)):
                return
            arrival, left = standing.arrival, deadline - time.monotonic()
            if left <= 0:
                raise _busy(standing, limits, timeout)
            line.wait(job_id, min(left, PLACE_SECONDS / 4 if standing.producers else _FIRST_IN_LINE_SECONDS))
        except (redis.ConnectionError, redis.TimeoutError):
            # One that is in line waits for Redis too, and keeps its place.
            if not arrival or time.monotonic() > deadline:
                raise


def _busy(standing: Standing, limits: Mapping[str, int], waited: float) -> FleetBusy:
    names = blocking(standing, limits) or limits
    reasons = [f"max_{name} {getattr(standing, name)}/{limits[name]}" for name in names]
    if standing.producers:
        reasons.append(f"{standing.producers} in line before this job")
    still = f"still busy after {waited:g} s" if waited else "busy"
    return FleetBusy("busy", f"The fleet is {still}: {', '.join(reasons)}. Send the job again later.")
