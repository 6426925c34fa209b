"""What a worker's parent does while its child works: stay present, renew leases, and recover lost jobs."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager, suppress

import psutil

from speechfleet.contract.status import JobError
from speechfleet.scheduler.app import FleetApp
from speechfleet.store.board import Board
from speechfleet.store.connection import connect, redis_url
from speechfleet.store.directory import publish_directory
from speechfleet.store.leases import Lease, Leases
from speechfleet.store.presence import Identity, Presence
from speechfleet.store.records import Records
from speechfleet.store.storage import Uploads

logger = logging.getLogger(__name__)

_BEAT_SECONDS = 2
_DIRECTORY_SECONDS = 30
_UPLOADS_SECONDS = 5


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
        # Apart, so that slow storage never holds up a renewal.
        duties = (
            (self._beat, _BEAT_SECONDS),
            (self._recover, _BEAT_SECONDS),
            (self._publish_directory, _DIRECTORY_SECONDS),
            (Uploads(self._redis).delete_due, _UPLOADS_SECONDS),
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
        """Cancel those that the child is running. Only the child's end stops a call with a time limit."""

        def terminate() -> None:
            for lease in self._leases.held_by(self._worker.id):
                if lease.job_id in job_ids and Records(self._redis).cancel(lease.job_id) and lease.deadline:
                    self._kill(lease)

        self._try(terminate)

    def recover_child(self, pid: int | None) -> None:
        """Send a dead child's jobs again now, without waiting for the next beat."""

        def recover() -> None:
            for lease in self._leases.held_by(self._worker.id):
                if lease.pid == pid:
                    self._leases.give_up(lease)
            self._leases.reap()

        self._try(recover)

    def _repeat(
        self, duty: Callable[[], None], seconds: float, no_fork: AbstractContextManager[bool]
    ) -> None:
        while not self._stopping.is_set():
            with no_fork:
                done = self._try(duty)
            self._stopping.wait(seconds if done else _BEAT_SECONDS)

    def _try(self, duty: Callable[[], None]) -> bool:
        try:
            duty()
        except Exception as error:
            logger.warning("The heartbeat failed, and will try again: %r", error)
            return False
        return True

    def _beat(self) -> None:
        for lease in self._leases.held_by(self._worker.id):
            if not _is_running(lease.pid):
                self._leases.give_up(lease)
            elif lease.deadline and time.monotonic() > lease.deadline:
                self._end_overdue(lease)
            else:
                self._leases.renew(lease)
        self._presence.publish(self._worker)

    def _end_overdue(self, lease: Lease) -> None:
        """Celery's own time limit would publish a second outcome. The next child publishes this one."""
        message = f"The job ran past its unit's time_limit_seconds of {lease.time_limit:g}."
        self._leases.commit(lease, JobError(code="timeout", message=message))
        self._kill(lease)

    def _kill(self, lease: Lease) -> None:
        if lease.pid != os.getpid():
            with suppress(ProcessLookupError):
                os.kill(lease.pid, signal.SIGKILL)
        self._leases.give_up(lease)

    def _recover(self) -> None:
        self._leases.reap()
        # A look also notes when a bare producer's queue filled, which nobody else sees during a long job.
        self.board.look()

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
