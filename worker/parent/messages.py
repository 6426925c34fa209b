"""Overrides of how Celery's parent handles a message, before it goes to the child and after the task ends."""

import logging
from typing import Any, ClassVar

from celery.exceptions import Ignore, Terminated, WorkerLostError
from celery.worker.consumer import Consumer
from celery.worker.request import Request

from speechfleet.scheduler.routing import QUEUE_WAIT_KEY, read_queue_name
from speechfleet.store import keys
from speechfleet.worker.jobs.publisher import HIDDEN, shown_kwargs
from speechfleet.worker.parent.heartbeat import logging_failure
from speechfleet.worker.parent.lease_keeper import LeaseKeeper
from speechfleet.worker.parent.queue_selector import QueueSelector

#: A task raises `Ignore` with this argument to ask the parent to replace Celery's child.
REPLACE_CHILD = "replace me"


class FleetConsumer(Consumer):  # type: ignore[misc]
    def on_unknown_task(self, body: Any, message: Any, exc: Exception) -> None:
        """Requeue a job whose task is from a newer release, for a newer worker to take. Celery would fail the job."""
        headers = message.headers or {}
        if keys.PART_HEADER in headers:
            with logging_failure():
                RedactedRequest.keeper.requeue_unknown_task(headers["id"], headers[keys.PART_HEADER])
            message.ack_log_error(logging.getLogger(__name__), self.connection_errors)
        else:
            super().on_unknown_task(body, message, exc)


class RedactedRequest(Request):  # type: ignore[misc]
    """A message as the parent sees it. Whoever sent it, its arguments stay out of logs, events and `inspect`."""

    selector: ClassVar[QueueSelector]
    keeper: ClassVar[LeaseKeeper]

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        queue = self.delivery_info.get("routing_key") or ""
        unit, _ = read_queue_name(queue) or ("", "")
        self._argsrepr, self._kwargsrepr = HIDDEN, shown_kwargs(unit)
        self.request_dict.update(argsrepr=HIDDEN, kwargsrepr=self._kwargsrepr)
        self.request_dict[QUEUE_WAIT_KEY] = self.selector.waited(queue)
        # Ignore a producer's time limits: Celery would publish a failure that contradicts the job's record.
        self.time_limits = (None, None)

    def revoked(self) -> bool:
        """Let Celery drop a revoked job only if a bare producer sent it. A client's job must still reach a runner,
        which sends the callbacks that are in the job's record.
        """
        return keys.PART_HEADER not in self.request_dict and bool(super().revoked())

    def on_failure(self, exc_info: Any, *args: Any, **options: Any) -> None:
        """Replace the child if it asked for that, or requeue its parts if it died. This runs before the next fetch."""
        error = getattr(exc_info.exception, "exc", exc_info.exception)
        if isinstance(error, Ignore) and REPLACE_CHILD in error.args:
            self.selector.replace_child()
        elif isinstance(error, WorkerLostError | Terminated):
            with logging_failure():
                self.keeper.requeue_parts_of(self.worker_pid)
        super().on_failure(exc_info, *args, **options)

    def cancel(self, pool: Any, signal: Any = None, emit_retry: bool = True) -> None:
        """At a cold shutdown, SIGKILL the child, which ignores SIGTERM while busy, and requeue its parts.

        Celery's RETRY state is suppressed, since only the job's record decides the job's state.
        """
        super().cancel(pool, "SIGKILL", emit_retry=False)
        with logging_failure():
            self.keeper.requeue_parts_of(self.worker_pid)

    def info(self, safe: bool = False) -> dict[str, Any]:
        info: dict[str, Any] = super().info(safe=True)
        return info
