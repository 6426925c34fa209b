"""The parent's periodic duties, each on a thread of its own."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from celery.worker.state import reserved_requests

from speechfleet.scheduler.app import FleetApp
from speechfleet.store.files.storage import Uploads, import_filesystem, make_folder
from speechfleet.store.fleet.declaration import Declaration, describe_disagreement
from speechfleet.store.fleet.demand import DemandReader
from speechfleet.store.fleet.presence import Identity, Presence
from speechfleet.store.jobs import recovery
from speechfleet.store.jobs.results import forget_stale_results
from speechfleet.store.redis.client import Redis
from speechfleet.worker.parent.lease_keeper import RENEW_SECONDS, LeaseKeeper
from speechfleet.worker.parent.unpublished import Unpublished

logger = logging.getLogger(__name__)

_SETTINGS_SECONDS = _PUBLISH_SECONDS = 1
_UPLOADS_SECONDS = 5
_RETRY_SECONDS = 0.5
#: How long a fork waits for a duty. One that takes longer is waiting for a server, and a fork does it no harm.
_FORK_SECONDS = 1.5


class Heartbeat:
    """The duties have threads of their own, because Celery's timer stops while Celery reconnects or shuts down."""

    def __init__(self, app: FleetApp, worker: Identity, redis: Redis, keeper: LeaseKeeper) -> None:
        self._settings, self._worker, self._redis, self._keeper = app.settings, worker, redis, keeper
        self._presence, self._demand = Presence(redis), DemandReader(redis, worker.id)
        self._declaration, self._unpublished = (
            Declaration(redis, app.settings, worker),
            Unpublished(app, worker, redis),
        )
        self._stopping, self._was_due = threading.Event(), False
        #: The shared settings that another worker has published with other values.
        self._outvoted: set[str] = set()
        import_filesystem(app.settings.storage)
        with suppress(OSError):  # `_delete_due` tries again, and logs the failure.
            make_folder(app.settings.storage)
        # Separate threads, so that slow storage never delays a renewal.
        duties = (
            (self._renew, RENEW_SECONDS),
            (self._recover, RENEW_SECONDS),
            (self._declare, _SETTINGS_SECONDS),
            (lambda: 0.001 if self._unpublished.publish_some() else None, _PUBLISH_SECONDS),
            (self._delete_due, _UPLOADS_SECONDS),
        )
        self._threads = [
            threading.Thread(target=self._repeat, args=(duty, seconds, between_forks()), daemon=True)
            for duty, seconds in duties
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def begin_closing(self) -> None:
        with logging_failure():
            self._presence.begin_closing(self._worker.id)

    def stop(self) -> None:
        self._stopping.set()
        self._threads[0].join(RENEW_SECONDS)
        with logging_failure():
            self._presence.withdraw(self._worker.id)

    def _repeat(
        self, duty: Callable[[], float | None], seconds: float, no_fork: AbstractContextManager[bool]
    ) -> None:
        """Run a duty every `seconds`, or sooner if it returns a shorter wait. Only the first of repeated failures is
        logged.
        """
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

    def _renew(self) -> None:
        self._keeper.renew()
        self._presence.publish(self._worker)
        # Only the parent knows of a job whose `eta` has come, and a child with riders would never ask for it.
        is_due = len(reserved_requests) > 1
        if is_due or self._was_due:
            self._presence.note_message_due(self._worker.id, is_due=is_due)
        self._was_due = is_due

    def _recover(self) -> float:
        recovery.find_lost_messages(self._redis)
        due_in = self._keeper.resend_expired()
        # A poll also notes when a bare producer's queue filled, which nobody else sees during a long job.
        self._demand.poll()
        return max(0.05, due_in)

    def _declare(self) -> None:
        rivals = self._declaration.publish()
        for setting in rivals.keys() - self._outvoted:
            others = [each.identity for each in self._presence.workers([rivals[setting]])]
            if message := describe_disagreement(setting, [*others, self._worker]):
                logger.warning("%s Clients go by the first, until no worker has it.", message)
        self._outvoted = set(rivals)

    def _delete_due(self) -> None:
        if url := self._settings.result_url:
            forget_stale_results(self._redis, url)
        make_folder(self._settings.storage)
        Uploads(self._redis).delete_due()


@contextmanager
def logging_failure() -> Iterator[None]:
    """For code that Celery's parent calls, where an exception would end the worker."""
    try:
        yield
    except Exception as error:
        logger.warning("Redis can't be told: %s", error)


def between_forks() -> AbstractContextManager[bool]:
    """A lock that a fork waits for, though not long. A child forked during a thread's import would hang on it.

    A fork takes the newest of these first, so the oldest thread is delayed least.
    """
    lock, taken = threading.Lock(), list[bool]()

    def release() -> None:
        if taken.pop():
            lock.release()

    def release_in_child() -> None:
        taken.clear()
        with suppress(RuntimeError):
            lock.release()

    os.register_at_fork(
        before=lambda: taken.append(lock.acquire(timeout=_FORK_SECONDS)),
        after_in_parent=release,
        after_in_child=release_in_child,
    )
    return lock
