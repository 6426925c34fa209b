"""A message's way through Celery's parent, which sees it before the child does and after."""

import logging
from typing import Any, ClassVar

from celery.exceptions import Ignore, Terminated, WorkerLostError
from celery.worker.consumer import Consumer
from celery.worker.request import Request

from speechfleet.scheduler.routing import WAITED, read_queue_name
from speechfleet.store import keys
from speechfleet.worker.jobs.publisher import HIDDEN, shown_for
from speechfleet.worker.parent.heartbeat import logging_failure
from speechfleet.worker.parent.lease_keeper import LeaseKeeper
from speechfleet.worker.parent.queue_selector import QueueSelector

#: What a child's task ends with when its process should be replaced.
REPLACE_CHILD = "replace me"


class FleetConsumer(Consumer):  # type: ignore[misc]
    def on_unknown_task(self, body: Any, message: Any, exc: Exception) -> None:
        """Requeue a newer client's job for a newer worker. Celery would publish a failure."""
        if keys.PART_HEADER in (headers := message.headers or {}):
            with logging_failure():
                RedactedRequest.keeper.offer_again(headers["id"], headers[keys.PART_HEADER])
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
        self._argsrepr, self._kwargsrepr = HIDDEN, shown_for(unit)
        self.request_dict.update(argsrepr=HIDDEN, kwargsrepr=self._kwargsrepr)
        self.request_dict[WAITED] = self.selector.waited(queue)
        # At a producer's time limit, Celery would publish an outcome beside the record's.
        self.time_limits = (None, None)

    def revoked(self) -> bool:
        """A client's job is never dropped here. Its callbacks are in its record, so the child must end it."""
        return keys.PART_HEADER not in self.request_dict and bool(super().revoked())

    def on_failure(self, exc_info: Any, *args: Any, **options: Any) -> None:
        """Celery calls this before it acknowledges the message, and so before it fetches the next."""
        error = getattr(exc_info.exception, "exc", exc_info.exception)
        if isinstance(error, Ignore) and REPLACE_CHILD in error.args:
            self.selector.replace_child()
        elif isinstance(error, WorkerLostError | Terminated):
            with logging_failure():
                self.keeper.recover_child(self.worker_pid)
        super().on_failure(exc_info, *args, **options)

    def cancel(self, pool: Any, signal: Any = None, emit_retry: bool = True) -> None:
        """For a cold shutdown. A busy child ignores SIGTERM, and Celery must write no state beside the record."""
        super().cancel(pool, "SIGKILL", emit_retry=False)
        with logging_failure():
            self.keeper.recover_child(self.worker_pid)

    def info(self, safe: bool = False) -> dict[str, Any]:
        info: dict[str, Any] = super().info(safe=True)
        return info
