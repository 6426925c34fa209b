"""A runner's open jobs. One stays open between its parts, since opening it again may mean a download or a long read."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from speechfleet.contract.errors import FleetError
from speechfleet.contract.kinds import describe_units
from speechfleet.contract.names import find_unit, suggest
from speechfleet.contract.requests import AudioRequest, SpeakRequest
from speechfleet.contract.settings import Settings
from speechfleet.contract.status import ENDED
from speechfleet.store.jobs.leases import Claim
from speechfleet.store.jobs.records import Records
from speechfleet.store.redis.client import Redis
from speechfleet.worker.jobs.errors import needing_extra
from speechfleet.worker.jobs.open_job import OpenJob
from speechfleet.worker.jobs.open_text import OpenText
from speechfleet.worker.jobs.plan import plan_of

_MAX_IDLE = 3
_IDLE_SECONDS = 300

_Key = tuple[str, str, int, bool]


@dataclass
class _Entry:
    job: OpenJob
    users: int = 0
    idle_since: float = 0


class OpenJobs:
    def __init__(self, settings: Settings, redis: Redis) -> None:
        self._settings, self._redis, self._units = settings, redis, describe_units(settings.units)
        self._lock = threading.Lock()
        self._entries: dict[_Key, _Entry] = {}
        #: The keys of the entries that no part uses, the oldest first.
        self._idle: dict[_Key, None] = {}

    @contextmanager
    def using(self, claim: Claim, unit: str) -> Iterator[OpenJob]:
        """`unit` is the one that would run it."""
        key = _key(claim)
        while not (entry := self._take(key)):
            job = self._new_job(claim, unit)
            with self._lock:
                self._entries.setdefault(key, _Entry(job))
        try:
            yield entry.job
        finally:
            with self._lock:
                entry.users, entry.idle_since = entry.users - 1, time.monotonic()
                is_kept = self._entries.get(key) is entry
                is_unused = not entry.users
                if is_kept and is_unused:
                    self._idle[key] = None
                spare = list(self._idle)[:-_MAX_IDLE]
            if is_unused and not is_kept:
                entry.job.close()
            for each in spare:
                self._drop(each)

    def abandon(self, claim: Claim) -> None:
        """Close the job as soon as nothing uses it, since it has its outcome."""
        if entry := self._entries.get(key := _key(claim)):
            entry.job.abandon()
            self._drop(key)

    def tidy(self) -> None:
        """Close the idle jobs that have ended elsewhere, or that no part has come for."""
        with self._lock:
            idle = {key: self._entries[key] for key in self._idle}
        for key, entry in idle.items():
            is_stale = time.monotonic() > entry.idle_since + _IDLE_SECONDS
            if is_stale or Records(self._redis).state(key[0]) in (*ENDED, None):
                self._drop(key)

    def _take(self, key: _Key) -> _Entry | None:
        with self._lock:
            if entry := self._entries.get(key):
                entry.users += 1
                self._idle.pop(key, None)
            return entry

    def _drop(self, key: _Key) -> None:
        with self._lock:
            self._idle.pop(key, None)
            entry = self._entries.pop(key, None)
            is_unused = entry and not entry.users
        if entry and is_unused:
            entry.job.close()

    def _new_job(self, claim: Claim, unit: str) -> OpenJob:
        plan = plan_of(self._redis, self._settings, claim.record)
        if not find_unit(named := claim.record.unit, [unit]):
            raise FleetError(
                "unknown_unit", f"There is no unit {named!r}{suggest(named, self._settings.units)}"
            )
        self._units[unit].check(unit, plan.request, self._units)
        if isinstance(plan.request, SpeakRequest):
            return OpenText(plan, self._settings, self._redis)
        if isinstance(plan.step, AudioRequest):
            with needing_extra():
                from speechfleet.worker.jobs.open_recording import OpenRecording
            return OpenRecording(plan, self._settings, self._redis)
        return OpenJob(plan, self._settings, self._redis)


def _key(claim: Claim) -> _Key:
    """Identifies one unit's work on one run of a job.

    An idempotency key may reuse an id, and a retry may follow a repair of the file.
    """
    record = claim.record
    run = record.fields.get("retried") or record.fields["created"]
    return record.job_id, run, record.step, record.has_advanced
