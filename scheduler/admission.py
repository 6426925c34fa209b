"""Admission: holding new jobs back while the fleet is at one of its limits. Accepted work never waits on it."""

import time
from collections.abc import Mapping

import redis

from speechfleet.contract.errors import FleetBusy
from speechfleet.contract.settings import AdmissionSettings
from speechfleet.contract.status import AdmissionStatus, JobCounts
from speechfleet.store.jobs.admission import KEEP_PLACE_SECONDS, AdmissionCounts, AdmissionQueue
from speechfleet.store.jobs.spec import JobSpec
from speechfleet.store.redis.waits import Operation, Wait

#: How often the first waiting producer polls. A job's end wakes it, but a job that changes stage can also make room.
_FIRST_POLL_SECONDS = 0.1


def limits_of(settings: AdmissionSettings) -> dict[str, int]:
    """The admission limits that are enabled, keyed by their settings' names without `max_`."""
    limits = {name: getattr(settings, f"max_{name}") for name in JobCounts.model_fields}
    return {name: limit for name, limit in limits.items() if limit and settings.enabled}


def blocking(counts: JobCounts, limits: Mapping[str, int]) -> list[str]:
    """The names of the limits that are reached."""
    return [name for name, limit in limits.items() if getattr(counts, name) >= limit]


def admission_status(queue: AdmissionQueue, settings: AdmissionSettings) -> AdmissionStatus:
    counts, limits = queue.counts(), limits_of(settings)
    return AdmissionStatus(
        counts=JobCounts.model_validate(counts.model_dump()),
        limits={f"max_{name}": limit for name, limit in limits.items()},
        blocking=[f"max_{name}" for name in blocking(counts, limits)],
        waiting=counts.producers,
    )


def count_admissible(queue: AdmissionQueue, settings: AdmissionSettings, wanted: int, timeout: float) -> int:
    """How many of `wanted` jobs are worth uploading audio for now: at least one, which may have to wait.

    With no `timeout`, raises FleetBusy at once if a limit is reached.
    """
    limits = limits_of(settings)
    if not limits or (timeout and wanted == 1):
        return wanted
    counts = queue.counts()
    is_blocked = blocking(counts, limits)
    if is_blocked and not timeout:
        raise _busy(counts, limits, 0)
    if is_blocked or counts.producers:
        return 1
    # A new job is in no stage yet, so only `max_active` and `max_backlog` bound how many more jobs fit.
    room = [limits[name] - getattr(counts, name) for name in ("active", "backlog") if name in limits]
    return min([wanted, *room])


def admit(
    queue: AdmissionQueue, jobs: Mapping[str, JobSpec], settings: AdmissionSettings, timeout: float
) -> Operation[int]:
    """Wait until the first job is accepted, in order of arrival. Raises FleetBusy after `timeout` seconds.

    Returns how many were accepted: the first, and those after it that didn't have to wait.
    """
    limits = limits_of(settings)
    deadline = time.monotonic() + timeout
    arrival = ""
    while True:
        try:
            reply = queue.enter(jobs, limits, arrival)
            if isinstance(reply, int):
                return reply
            arrival = reply.arrival
            seconds_left = deadline - time.monotonic()
            if seconds_left <= 0:
                raise _busy(reply, limits, timeout)
            poll_seconds = KEEP_PLACE_SECONDS / 4 if reply.producers else _FIRST_POLL_SECONDS
            yield queue.wait(next(iter(jobs)), min(seconds_left, poll_seconds))
        except (redis.ConnectionError, redis.TimeoutError):
            # A producer that is already waiting keeps its place through an outage.
            if not arrival or time.monotonic() > deadline:
                raise
            yield Wait(0)


def _busy(counts: AdmissionCounts, limits: Mapping[str, int], waited: float) -> FleetBusy:
    names = blocking(counts, limits) or limits
    reasons = [f"max_{name} {getattr(counts, name)}/{limits[name]}" for name in names]
    if counts.producers:
        reasons.append(f"{counts.producers} in line before this job")
    still = f"still busy after {waited:g} s" if waited else "busy"
    return FleetBusy("busy", f"The fleet is {still}: {', '.join(reasons)}. Send the job again later.")
