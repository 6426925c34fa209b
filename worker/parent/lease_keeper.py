"""Renewing the child's leases, enforcing their time limits, and sending again the parts that any worker has lost."""

import math
import os
import signal
import time
from contextlib import suppress

import psutil

from speechfleet.contract.status import JobError
from speechfleet.store.jobs import recovery
from speechfleet.store.jobs.leases import LEASE_SECONDS, NEXT_PART, Lease, Leases
from speechfleet.store.redis.client import Redis

RENEW_SECONDS = 2
#: How long a new worker spares expired leases, since it can't tell whether Redis or all workers were down.
_NEW_WORKER_GRACE_SECONDS = 3


class LeaseKeeper:
    def __init__(self, redis: Redis, worker_id: str) -> None:
        self._redis, self._leases, self._worker_id = redis, Leases(redis), worker_id
        #: When it last renewed the leases, and when it last did so after an outage.
        self._renewed_at, self._back_at = time.monotonic(), -math.inf
        self._is_new = True

    def renew(self) -> None:
        leases, now = self._leases.of_worker(self._worker_id), time.monotonic()
        if now > self._renewed_at + recovery.OUTAGE_SECONDS:
            self._back_at = now
        self._renewed_at = now
        timed = {lease.job_id for lease in leases if lease.deadline}
        for lease in leases:
            if not _is_running(lease.pid):
                self._leases.give_up(lease)
            # Time that the worker spent frozen or waiting for Redis does not count against the job.
            elif lease.deadline and now > max(lease.deadline, self._back_at + (lease.time_limit or 0)):
                self._end_overdue(lease, alone=len(timed) == 1)
            else:
                self._leases.renew(lease)

    def resend_expired(self) -> float:
        """Returns the seconds until the next lease in the fleet would expire."""
        now = time.monotonic()
        was_away = now > self._renewed_at + recovery.OUTAGE_SECONDS or now < self._back_at + RENEW_SECONDS
        grace = LEASE_SECONDS if was_away else _NEW_WORKER_GRACE_SECONDS if self._is_new else 0
        due_in, self._is_new = recovery.reap(self._redis, grace), False
        return due_in

    def recover_child(self, pid: int | None) -> None:
        """Send a dead child's jobs again now, without waiting for their leases to expire."""
        for lease in self._leases.of_worker(self._worker_id):
            if lease.pid == pid:
                self._leases.give_up(lease)
        self.resend_expired()

    def offer_again(self, job_id: str, part: int) -> None:
        """Requeue a job whose task this release doesn't know. The claim script does that instead of leasing it."""
        if part != NEXT_PART:
            self._leases.claim(
                Lease(job_id=job_id, part=part, token="unknown task", worker_id=self._worker_id, pid=0)
            )

    def kill_child(self, lease: Lease) -> None:
        if lease.pid != os.getpid():
            with suppress(ProcessLookupError):
                os.kill(lease.pid, signal.SIGKILL)
        self._leases.give_up(lease)

    def _end_overdue(self, lease: Lease, *, alone: bool) -> None:
        """Fail a job that is past its time limit, and kill the child. The next child publishes the failure.

        If several jobs share the batch, any may be the one that hangs, so each is tried again alone.
        """
        if alone:
            message = f"The job made no end within its time limit of {lease.time_limit:g} s."
            self._leases.commit(lease, JobError(code="timeout", message=message))
        self.kill_child(lease)


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
