"""Celery's result backend, on the fleet's own connections."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from celery import states
from celery.exceptions import TaskRevokedError
from kombu.exceptions import OperationalError
from redis import RedisError

from speechfleet.contract.urls import without_secrets
from speechfleet.store.redis import overrides
from speechfleet.store.redis.client import RETRY_FOR_EVER, Redis, connect, result_url

logger = logging.getLogger(__name__)


@contextmanager
def skipping_bad_callbacks(job_id: str) -> Iterator[None]:
    """Log and skip a malformed callback, which would fail on every try and hold back the job's own outcome."""
    try:
        yield
    except (OperationalError, RedisError):
        raise
    except Exception as error:
        logger.error("A callback of job %s can't be sent: %s", job_id, type(error).__name__)


class ResultBackend(overrides.Backend):
    def as_uri(self, include_password: bool = False) -> str:
        return self._fleet_url if include_password else without_secrets(self._fleet_url)

    def mark_as_revoked(
        self, task_id: str, reason: str = "", request: Any = None, store_result: bool = True
    ) -> None:
        """Also revoke the rest of a chain. Celery leaves it pending, so a wait for its end would never return."""
        with skipping_bad_callbacks(task_id):
            self.mark_as_failure(
                task_id, TaskRevokedError(reason), None, request, store_result, False, states.REVOKED
            )

    def store_result(self, task_id: str, *args: Any, request: Any = None, **options: Any) -> Any:
        """Store a result, unless it is the job's own, which the publisher has already stored with a fencing check.

        What remains are the results that Celery gives the later tasks of a failed or revoked chain.
        """
        if getattr(request, "stored_id", None) != task_id:
            super().store_result(task_id, *args, request=request, **options)

    def make_client(self) -> Redis:
        # The client retries for ever, since Celery fails a whole chord if one command fails while it joins results.
        return connect(self._fleet_url, RETRY_FOR_EVER, decode=False)

    @property
    def _fleet_url(self) -> str:
        return result_url(self.app.settings)
