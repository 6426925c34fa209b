"""The parent's periodic duties, each on a thread of its own."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from celery.worker.state import reserved_requests

from speechfleet.contract.settings import Settings
from speechfleet.store.files.storage import Uploads
from speechfleet.store.fleet.config import publish_config
from speechfleet.store.fleet.demand import DemandReader
from speechfleet.store.fleet.presence import Identity, Presence
from speechfleet.store.jobs import recovery
from speechfleet.store.redis.client import Redis
from speechfleet.worker.parent.lease_keeper import RENEW_SECONDS, LeaseKeeper

logger = logging.getLogger(__name__)

_CONFIG_SECONDS = 30
_UPLOADS_SECONDS = 5
_RETRY_SECONDS = 0.5


class Heartbeat:
    """The duties have threads of their own, because Celery's timer stops while Celery reconnects or shuts down."""

    def __init__(self, settings: Settings, worker: Identity, redis: Redis, keeper: LeaseKeeper) -> None:
        self._settings, self._worker, self._redis, self._keeper = settings, worker, redis, keeper
        self._presence, self._demand = Presence(redis), DemandReader(redis, worker.id)
        self._stopping, self._was_due = threading.Event(), False
        # Separate threads, so that slow storage never delays a renewal.
        duties = (
            (self._renew, RENEW_SECONDS),
            (self._recover, RENEW_SECONDS),
            (lambda: publish_config(redis, settings), _CONFIG_SECONDS),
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

    def _delete_due(self) -> None:
        Uploads(self._redis).delete_due()
        if url := self._settings.result_url:
            recovery.delete_results(self._redis, url)


@contextmanager
def logging_failure() -> Iterator[None]:
    """For code that Celery's parent calls, where an exception would end the worker."""
    try:
        yield
    except Exception as error:
        logger.warning("Redis can't be told: %s", error)


def between_forks() -> AbstractContextManager[bool]:
    """A lock that a fork waits for. A child forked while a thread imports, say, would wait for it for ever.

    A fork takes the newest of these first, so the oldest thread is delayed least.
    """
    lock = threading.Lock()
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock
