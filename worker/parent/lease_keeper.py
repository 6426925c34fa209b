"""Renewing the child's leases, enforcing their time limits, and sending again the parts that any worker has lost."""

import math
import os
import time
from contextlib import suppress

import psutil

from speechfleet.contract.status import JobError
from speechfleet.store.jobs import recovery
from speechfleet.store.jobs.leases import LEASE_SECONDS, NEXT_PART, Lease, Leases, Outcome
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
        alive = set(filter(_is_running, {lease.pid for lease in leases}))
        self._leases.give_up(*(lease for lease in leases if lease.pid not in alive))
        renewed = []
        for lease in (lease for lease in leases if lease.pid in alive):
            # Time that the worker spent frozen or waiting for Redis does not count against the job.
            if lease.deadline and now > max(lease.deadline, self._back_at + (lease.time_limit or 0)):
                self._end_overdue(lease, alone=len(timed) == 1)
            else:
                renewed.append(lease)
        self._leases.renew(*renewed)

    def resend_expired(self) -> float:
        """Returns the seconds until the next lease in the fleet would expire."""
        now = time.monotonic()
        was_away = now > self._renewed_at + recovery.OUTAGE_SECONDS or now < self._back_at + RENEW_SECONDS
        grace = LEASE_SECONDS if was_away else _NEW_WORKER_GRACE_SECONDS if self._is_new else 0
        due_in, self._is_new = recovery.reap(self._redis, grace), False
        return due_in

    def recover_child(self, pid: int | None) -> None:
        """Send a dead child's jobs again now, without waiting for their leases to expire."""
        self._leases.give_up(
            *(lease for lease in self._leases.of_worker(self._worker_id) if lease.pid == pid)
        )
        self.resend_expired()

    def offer_again(self, job_id: str, part: int) -> None:
        """Requeue a job whose task this release doesn't know. The claim script does that instead of leasing it."""
        if part != NEXT_PART:
            self._leases.claim(
                Lease(job_id=job_id, part=part, token="unknown task", worker_id=self._worker_id, pid=0)
            )

    def kill_child(self, lease: Lease) -> None:
        """With its job processes, since one that hangs would not notice that the child has gone."""
        if lease.pid != os.getpid():
            with suppress(psutil.NoSuchProcess):
                child = psutil.Process(lease.pid)
                for process in (child, *child.children()):
                    process.kill()
        self._leases.give_up(lease)

    def _end_overdue(self, lease: Lease, *, alone: bool) -> None:
        """Fail a job that is past its time limit, and kill the child. The next child publishes the failure.

        If several jobs share the batch, any may be the one that hangs, so each is tried again alone.
        """
        if alone:
            message = f"The job made no end within its time limit of {lease.time_limit:g} s."
            self._leases.commit(Outcome(lease, JobError(code="timeout", message=message)))
        self.kill_child(lease)


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
