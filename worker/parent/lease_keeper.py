"""Renewing this worker's leases, enforcing their time limits, and requeuing the parts that any worker has lost."""

import math
import os
import time
from contextlib import suppress

import psutil

from speechfleet.contract.status import JobError
from speechfleet.store.jobs import recovery
from speechfleet.store.jobs.leases import LEASE_SECONDS, NEXT_PART, Lease, Leases, Outcome
from speechfleet.store.redis.client import Redis
from speechfleet.worker.jobs.time_limits import timeout_message

RENEW_SECONDS = 2
#: How long a new worker waits before it requeues expired leases. Redis may have just been down, in which case their
#: holders are alive and about to renew.
_NEW_WORKER_GRACE_SECONDS = 3


class LeaseKeeper:
    def __init__(self, redis: Redis, worker_id: str) -> None:
        self._redis, self._leases, self._worker_id = redis, Leases(redis), worker_id
        self._renewed_at = time.monotonic()
        #: When renewals last resumed after a gap, in which Redis was down or this worker was frozen.
        self._resumed_at = -math.inf
        self._is_new = True

    def renew(self) -> None:
        leases = self._leases.of_worker(self._worker_id)
        now = time.monotonic()
        if now > self._renewed_at + recovery.OUTAGE_SECONDS:
            self._resumed_at = now
        self._renewed_at = now
        timed_jobs = {lease.job_id for lease in leases if lease.deadline}
        live_pids = set(filter(_is_running, {lease.pid for lease in leases}))
        self._leases.give_up(*(lease for lease in leases if lease.pid not in live_pids))
        renewed = []
        for lease in leases:
            if lease.pid not in live_pids:
                continue
            # Time that the worker spent frozen or waiting for Redis does not count against the job.
            if lease.deadline and now > max(lease.deadline, self._resumed_at + (lease.time_limit or 0)):
                self._end_overdue(lease, alone=len(timed_jobs) == 1)
            else:
                renewed.append(lease)
        self._leases.renew(*renewed)

    def resend_expired(self) -> float:
        """Requeue any worker's parts whose leases have expired. Returns the seconds until the next would expire."""
        now = time.monotonic()
        in_outage = now > self._renewed_at + recovery.OUTAGE_SECONDS
        grace: float = 0
        if in_outage or now < self._resumed_at + RENEW_SECONDS:
            grace = LEASE_SECONDS  # Other workers may have been cut off too, and need time to renew.
        elif self._is_new:
            grace = _NEW_WORKER_GRACE_SECONDS
        due_in = recovery.reap(self._redis, grace)
        self._is_new = False
        return due_in

    def requeue_parts_of(self, pid: int | None) -> None:
        """Requeue a dead device process's parts now, without waiting for their leases to expire."""
        held = self._leases.of_worker(self._worker_id)
        self._leases.give_up(*(lease for lease in held if lease.pid == pid))
        self.resend_expired()

    def requeue_unknown_task(self, job_id: str, part: int) -> None:
        """Requeue a job whose task is from a newer release. The claim script requeues such a job and takes no lease."""
        if part != NEXT_PART:
            self._leases.claim(
                Lease(job_id=job_id, part=part, token="unknown task", worker_id=self._worker_id, pid=0)
            )

    def kill_device_process(self, lease: Lease) -> None:
        """Kill the lease's device process, and its job processes too, since a hung job process would not exit."""
        if lease.pid != os.getpid():
            with suppress(psutil.NoSuchProcess):
                device_process = psutil.Process(lease.pid)
                for process in (device_process, *device_process.children()):
                    process.kill()
        self._leases.give_up(lease)

    def _end_overdue(self, lease: Lease, *, alone: bool) -> None:
        """Fail a job that is past its time limit, and kill the device process. Recovery publishes the failure.

        If several jobs share the device, any of them may be the one that hangs, so each is instead tried again alone.
        """
        if alone:
            message = timeout_message(lease.time_limit or 0)
            self._leases.commit(Outcome(lease, JobError(code="timeout", message=message)))
        self.kill_device_process(lease)


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
