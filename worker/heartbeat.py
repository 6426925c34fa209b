"""What a worker's parent does while its child works: stay present, renew leases, and recover lost jobs."""

import logging
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress

import psutil
from celery.worker.state import reserved_requests

from speechfleet.contract.requests import CallRequest
from speechfleet.contract.status import JobError
from speechfleet.scheduler.app import FleetApp
from speechfleet.scheduler.screening import Inquiry, answer
from speechfleet.store import recovery
from speechfleet.store.board import Board
from speechfleet.store.connection import connect, redis_url
from speechfleet.store.directory import publish_directory
from speechfleet.store.leases import LEASE_SECONDS, NEXT_PART, Lease, Leases
from speechfleet.store.presence import Identity, Presence
from speechfleet.store.records import Records
from speechfleet.store.storage import Uploads

logger = logging.getLogger(__name__)

_BEAT_SECONDS = 2
_DIRECTORY_SECONDS = 30
_UPLOADS_SECONDS = 5
_RETRY_SECONDS = 0.5
#: What a new worker leaves others after an outage, since it can't tell one from a time when no worker ran.
_NEWCOMERS_GRACE_SECONDS = 3


class Heartbeat:
    """It has threads of its own, because Celery's timer stops while Celery reconnects or shuts down."""

    def __init__(self, app: FleetApp, worker: Identity) -> None:
        self._app = app
        self._worker = worker
        self._redis = connect(redis_url(app.settings), retries=1)
        self._leases = Leases(self._redis)
        self._presence = Presence(self._redis)
        self.board = Board(self._redis, worker.id)
        self._stopping = threading.Event()
        #: When it last renewed its leases, and when it last did so after a gap.
        self._renewed_at, self._back_at = time.monotonic(), -math.inf
        self._is_new, self._was_due = True, False
        self._screener = ThreadPoolExecutor(2, "screening")
        # Apart, so that slow storage never holds up a renewal.
        duties = (
            (self._beat, _BEAT_SECONDS),
            (self._recover, _BEAT_SECONDS),
            (self._publish_directory, _DIRECTORY_SECONDS),
            (self._delete_due, _UPLOADS_SECONDS),
        )
        self._threads = [
            threading.Thread(target=self._repeat, args=(duty, seconds, between_forks()), daemon=True)
            for duty, seconds in duties
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._threads[0].join(_BEAT_SECONDS)
        self._try(lambda: self._presence.withdraw(self._worker.id))

    def begin_closing(self) -> None:
        self._try(lambda: self._presence.begin_closing(self._worker.id))

    def note_revoked(self, job_ids: Iterable[str], seconds: int) -> None:
        self._try(lambda: Records(self._redis).note_revoked(job_ids, seconds))

    def terminate(self, job_ids: Collection[str]) -> None:
        """Cancel those that the child is running. Only the child's end stops a function's call."""
        records = Records(self._redis)

        def terminate() -> None:
            for lease in self._leases.held_by(self._worker.id):
                if lease.job_id in job_ids and records.cancel(lease.job_id):
                    record = records.get(lease.job_id)
                    if record and record.order.task == CallRequest.task:
                        self._kill(lease)

        self._try(terminate)

    def screen(self, token: str, url: str, name: str) -> None:
        """Check a reference for a producer that can't, and answer it through Redis."""
        inquiry = Inquiry(url=url, name=name, storage_url=self._app.settings.storage)
        self._screener.submit(self._try, lambda: answer(self._redis, token, inquiry))

    def pass_on(self, job_id: str, part: int) -> None:
        """Offer a job again, whose task this release doesn't know. A claim of it does only that."""
        lease = Lease(job_id=job_id, part=part, token="unknown task", worker_id=self._worker.id, pid=0)
        if part != NEXT_PART:
            self._try(lambda: self._leases.claim(lease))

    def recover_child(self, pid: int | None) -> None:
        """Send a dead child's jobs again now, without waiting for the next beat."""

        def recover() -> None:
            for lease in self._leases.held_by(self._worker.id):
                if lease.pid == pid:
                    self._leases.give_up(lease)
            self._reap()

        self._try(recover)

    def _repeat(
        self, duty: Callable[[], float | None], seconds: float, no_fork: AbstractContextManager[bool]
    ) -> None:
        """A duty may ask to come again sooner. Of a run of failures, only the first is logged."""
        failing = False
        while not self._stopping.is_set():
            try:
                with no_fork:
                    wait, failing = min(seconds, duty() or seconds), False
            except Exception as error:
                if not failing:
                    logger.warning("The heartbeat failed, and will try again: %s", error)
                wait, failing = _RETRY_SECONDS, True
            self._stopping.wait(wait)

    def _try(self, duty: Callable[[], object]) -> None:
        try:
            duty()
        except Exception as error:
            logger.warning("Redis can't be told: %s", error)

    def _beat(self) -> None:
        held, now = self._leases.held_by(self._worker.id), time.monotonic()
        if now > self._renewed_at + recovery.OUTAGE_SECONDS:
            self._back_at = now
        self._renewed_at = now
        timed = {lease.job_id for lease in held if lease.deadline}
        for lease in held:
            if not _is_running(lease.pid):
                self._leases.give_up(lease)
            # Time spent waiting for Redis, or frozen, is not the job's.
            elif lease.deadline and now > max(lease.deadline, self._back_at + (lease.time_limit or 0)):
                self._end_overdue(lease, alone=len(timed) == 1)
            else:
                self._leases.renew(lease)
        self._presence.publish(self._worker)
        # Only the parent knows of a job whose `eta` has come, and a child with riders would never ask for it.
        is_due = len(reserved_requests) > 1
        if is_due or self._was_due:
            self._presence.note_message_due(self._worker.id, is_due=is_due)
        self._was_due = is_due

    def _end_overdue(self, lease: Lease, *, alone: bool) -> None:
        """Celery's own time limit would publish a second outcome. The next child publishes this one.

        Any job of a batch may be what hangs, so those are all tried again, each alone.
        """
        if alone:
            message = f"The job made no end within its time limit of {lease.time_limit:g} s."
            self._leases.commit(lease, JobError(code="timeout", message=message))
        self._kill(lease)

    def _kill(self, lease: Lease) -> None:
        if lease.pid != os.getpid():
            with suppress(ProcessLookupError):
                os.kill(lease.pid, signal.SIGKILL)
        self._leases.give_up(lease)

    def _recover(self) -> float:
        recovery.find_losses(self._redis)
        due_in = self._reap()
        # A look also notes when a bare producer's queue filled, which nobody else sees during a long job.
        self.board.look()
        return max(0.05, due_in)

    def _reap(self) -> float:
        now = time.monotonic()
        was_away = now > self._renewed_at + recovery.OUTAGE_SECONDS or now < self._back_at + _BEAT_SECONDS
        grace = LEASE_SECONDS if was_away else _NEWCOMERS_GRACE_SECONDS if self._is_new else 0
        due_in, self._is_new = recovery.reap(self._redis, grace), False
        return due_in

    def _delete_due(self) -> None:
        Uploads(self._redis).delete_due()
        if url := self._app.settings.result_url:
            recovery.delete_forgotten(self._redis, url)

    def _publish_directory(self) -> None:
        publish_directory(self._redis, self._app.settings)


def between_forks() -> AbstractContextManager[bool]:
    """A lock that a fork waits for. A child forked while a thread imports, say, would wait for it for ever.

    A fork takes the newest of these first, so the oldest thread is held up least.
    """
    lock = threading.Lock()
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
