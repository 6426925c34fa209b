"""A runner's cache of open jobs. A job stays open between its parts, since reopening it may mean another download."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from speechfleet.contract.errors import FleetError
from speechfleet.contract.kinds import describe_units
from speechfleet.contract.names import find_unit, suggest
from speechfleet.contract.requests import AudioRequest, RedactRequest, SpeakRequest
from speechfleet.contract.settings import Settings
from speechfleet.contract.status import ENDED
from speechfleet.store.jobs.leases import Claim
from speechfleet.store.jobs.records import Records
from speechfleet.store.redis.client import Redis
from speechfleet.worker.jobs.errors import naming_missing_extra
from speechfleet.worker.jobs.open_job import OpenJob
from speechfleet.worker.jobs.open_text import OpenText
from speechfleet.worker.jobs.plan import plan_job

_MAX_IDLE_JOBS = 3
_MAX_IDLE_SECONDS = 300


class _JobKey(NamedTuple):
    """Identifies one unit's work on one submission of a job."""

    job_id: str
    #: When the job was sent or retried. An idempotency key may reuse an id, and a retry may follow a repaired file.
    sent_at: str
    step: int
    has_advanced: bool
    is_transcribed: bool


@dataclass
class _CachedJob:
    job: OpenJob
    users: int = 0
    idle_since: float = 0


class OpenJobs:
    def __init__(self, settings: Settings, redis: Redis) -> None:
        self._settings, self._redis = settings, redis
        self._units = describe_units(settings.units)
        self._lock = threading.Lock()
        self._entries: dict[_JobKey, _CachedJob] = {}
        #: The keys of the jobs that no part is using, as an ordered set with the oldest first.
        self._idle: dict[_JobKey, None] = {}

    @contextmanager
    def using(self, claim: Claim, unit: str) -> Iterator[OpenJob]:
        """Borrow the claim's open job, creating it if need be. `unit` is the unit that would run it."""
        key = _key(claim)
        while not (entry := self._borrow(key)):
            job = self._new_job(claim, unit)
            with self._lock:
                self._entries.setdefault(key, _CachedJob(job))
        try:
            yield entry.job
        finally:
            with self._lock:
                entry.users -= 1
                entry.idle_since = time.monotonic()
                is_cached = self._entries.get(key) is entry
                is_unused = not entry.users
                if is_cached and is_unused:
                    self._idle[key] = None
                surplus = list(self._idle)[:-_MAX_IDLE_JOBS]
            if is_unused and not is_cached:
                entry.job.close()
            for each in surplus:
                self._drop(each)

    def abandon(self, claim: Claim) -> None:
        """Close the job as soon as nothing uses it, since it has its outcome."""
        key = _key(claim)
        if entry := self._entries.get(key):
            entry.job.abandon()
            self._drop(key)

    def close_idle(self) -> None:
        """Close the idle jobs that have ended elsewhere, or that no part has used for a long time."""
        with self._lock:
            idle = {key: self._entries[key] for key in self._idle}
        for key, entry in idle.items():
            is_stale = time.monotonic() > entry.idle_since + _MAX_IDLE_SECONDS
            if is_stale or Records(self._redis).state(key.job_id) in (*ENDED, None):
                self._drop(key)

    def _borrow(self, key: _JobKey) -> _CachedJob | None:
        with self._lock:
            if entry := self._entries.get(key):
                entry.users += 1
                self._idle.pop(key, None)
            return entry

    def _drop(self, key: _JobKey) -> None:
        with self._lock:
            self._idle.pop(key, None)
            entry = self._entries.pop(key, None)
            is_unused = entry and not entry.users
        if entry and is_unused:
            entry.job.close()

    def _new_job(self, claim: Claim, unit: str) -> OpenJob:
        plan = plan_job(self._redis, self._settings, claim.record)
        named = claim.record.unit
        if not find_unit(named, [unit]):
            raise FleetError(
                "unknown_unit", f"There is no unit {named!r}{suggest(named, self._settings.units)}"
            )
        if plan.skipped_result:
            return OpenJob(plan, self._settings, self._redis)
        self._units[unit].check(unit, plan.request, self._units)
        if isinstance(plan.request, SpeakRequest):
            return OpenText(plan, self._settings, self._redis)
        if isinstance(plan.request, RedactRequest):
            with naming_missing_extra():
                from speechfleet.worker.jobs.open_transcript import OpenTranscript
            return OpenTranscript(plan, self._settings, self._redis)
        if isinstance(plan.request, AudioRequest):
            with naming_missing_extra():
                from speechfleet.worker.jobs.open_recording import OpenRecording
            return OpenRecording(plan, self._settings, self._redis)
        return OpenJob(plan, self._settings, self._redis)


def _key(claim: Claim) -> _JobKey:
    record = claim.record
    sent_at = record.fields.get("retried") or record.fields["created"]
    return _JobKey(record.job_id, sent_at, record.step, record.has_advanced, record.is_transcribed)
