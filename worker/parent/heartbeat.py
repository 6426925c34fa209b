"""The parent's periodic duties, each on a thread of its own."""

import logging
import os
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from celery.worker.state import reserved_requests

from speechfleet.scheduler.app import FleetApp
from speechfleet.scheduler.policy.pacing import duty_share
from speechfleet.store.files.storage import Uploads, import_filesystem, make_folder
from speechfleet.store.fleet.declaration import Declaration, describe_disagreement
from speechfleet.store.fleet.demand import DemandReader
from speechfleet.store.fleet.presence import Identity, Presence
from speechfleet.store.jobs import recovery
from speechfleet.store.jobs.results import forget_stale_results
from speechfleet.store.redis.client import Redis
from speechfleet.worker.parent.lease_keeper import RENEW_SECONDS, LeaseKeeper
from speechfleet.worker.parent.unpublished import OrphanPublisher

logger = logging.getLogger(__name__)

_MIN_DECLARE_SECONDS, _MAX_DECLARE_SECONDS = 1, 16
_PUBLISH_SECONDS = 1
_CLEAN_UP_SECONDS = 5
_RETRY_SECONDS = 0.5
#: How long a fork waits for a heartbeat duty, which may be importing a module. A duty that takes longer is blocked on
#: a server and not importing, so the fork can safely go ahead.
_MAX_FORK_WAIT_SECONDS = 1.5


class Heartbeat:
    """Runs the periodic duties. Celery's timer won't do, since it stops while Celery reconnects or shuts down."""

    def __init__(self, app: FleetApp, worker: Identity, redis: Redis, keeper: LeaseKeeper) -> None:
        self._settings, self._worker, self._redis, self._keeper = app.settings, worker, redis, keeper
        self._presence = Presence(redis)
        self._demand = DemandReader(redis, worker.id)
        self._declaration = Declaration(redis, app.settings, worker)
        self._orphans = OrphanPublisher(app, worker, redis)
        self._stopping = threading.Event()
        self._was_due = False
        self._worker_count = 1
        self._declare_seconds = _MIN_DECLARE_SECONDS
        #: The shared settings for which another worker has published a different value, and which have been logged.
        self._conflicts: set[str] = set()
        import_filesystem(app.settings.storage)
        with suppress(OSError):  # `_clean_up` tries again, and logs the failure.
            make_folder(app.settings.storage)
        # Each duty gets its own thread, so that slow storage never delays a lease's renewal.
        duties = (
            (self._renew, RENEW_SECONDS),
            (self._shared(self._recover), RENEW_SECONDS),
            (self._declare_settings, _MAX_DECLARE_SECONDS),
            (self._shared(self._publish_outcomes), _PUBLISH_SECONDS),
            (self._shared(self._clean_up), _CLEAN_UP_SECONDS),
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

    def is_on_duty(self) -> bool:
        """Whether to do a fleet-wide duty this time. Up to ten workers always do, and in a larger fleet some do."""
        return random.random() < duty_share(self._worker_count)

    def _shared(self, duty: Callable[[], float | None]) -> Callable[[], float | None]:
        return lambda: duty() if self.is_on_duty() else None

    def _repeat(
        self, duty: Callable[[], float | None], seconds: float, no_fork: AbstractContextManager[bool]
    ) -> None:
        """Run a duty every `seconds`, or sooner if it returns a shorter wait. Repeated failures are logged once."""
        failing = False
        while not self._stopping.is_set():
            try:
                with no_fork:
                    wait = min(seconds, duty() or seconds)
                failing = False
            except Exception as error:
                if not failing:
                    logger.warning("The heartbeat failed, and will try again: %s", error)
                failing = True
                wait = _RETRY_SECONDS
            self._stopping.wait(wait)

    def _renew(self) -> None:
        self._keeper.renew()
        self._worker_count = self._presence.publish(self._worker)
        # A second reserved message is a job whose `eta` has come, which only the parent knows. Tell the device process,
        # or its run would go on taking riders and never let Celery deliver that job.
        is_due = len(reserved_requests) > 1
        if is_due or self._was_due:
            self._presence.note_message_due(self._worker.id, is_due=is_due)
        self._was_due = is_due

    def _recover(self) -> float:
        recovery.find_lost_messages(self._redis)
        due_in = self._keeper.resend_expired()
        # Polling stamps the time at which a queue became non-empty, so that the arbiter knows how long it has waited.
        # A bare producer sets no such stamp, and nothing else polls during a long job.
        self._demand.poll()
        return max(0.05, due_in)

    def _declare_settings(self) -> float:
        """Declare the settings. In a large fleet, back off for as long as other workers keep declaring the same."""
        conflicts = self._declaration.publish()
        for setting in conflicts.keys() - self._conflicts:
            others = [each.identity for each in self._presence.workers([conflicts[setting]])]
            if message := describe_disagreement(setting, [*others, self._worker]):
                logger.warning("%s Clients use the first value, for as long as any worker has it.", message)
        self._conflicts = set(conflicts)
        if conflicts or not self._declaration.was_fresh:
            self._declare_seconds = _MIN_DECLARE_SECONDS
        elif not self.is_on_duty():
            self._declare_seconds = min(_MAX_DECLARE_SECONDS, 2 * self._declare_seconds)
        return self._declare_seconds

    def _publish_outcomes(self) -> float | None:
        """Publish the outcomes that no runner will. After finding any, return a tiny wait, since more may be left."""
        return 0.001 if self._orphans.publish_some() else None

    def _clean_up(self) -> None:
        if url := self._settings.result_url:
            forget_stale_results(self._redis, url)
        make_folder(self._settings.storage)
        Uploads(self._redis).delete_due()


@contextmanager
def logging_failure() -> Iterator[None]:
    """Log an exception and go on, for code that Celery's parent calls. An exception there would end the worker."""
    try:
        yield
    except Exception as error:
        logger.warning("A write to Redis failed: %s", error)


def between_forks() -> AbstractContextManager[bool]:
    """A lock that `fork` briefly waits for. A thread holds it during work that may import a module, since a child
    that is forked in the middle of an import would hang on that module's import lock.

    A fork acquires these locks newest first, so create the most urgent thread's lock first: it is held up least.
    """
    lock = threading.Lock()
    taken: list[bool] = []

    def release() -> None:
        if taken.pop():
            lock.release()

    def release_in_child() -> None:
        taken.clear()
        with suppress(RuntimeError):
            lock.release()

    os.register_at_fork(
        before=lambda: taken.append(lock.acquire(timeout=_MAX_FORK_WAIT_SECONDS)),
        after_in_parent=release,
        after_in_child=release_in_child,
    )
    return lock
