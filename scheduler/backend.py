"""Celery's result backend, on the fleet's own connections."""

from typing import Any

from celery import states
from celery.backends.redis import RedisBackend
from celery.exceptions import TaskRevokedError

from speechfleet.store.connection import FOR_EVER, Redis, connect, result_url, without_secrets


class ResultBackend(RedisBackend):  # type: ignore[misc]
    def as_uri(self, include_password: bool = False) -> str:
        return self._fleet_url if include_password else without_secrets(self._fleet_url)

    def mark_as_revoked(
        self, task_id: str, reason: str = "", request: Any = None, store_result: bool = True
    ) -> None:
        """Celery's own leaves the rest of a chain pending, and whoever waits for its end would do so for ever."""
        error = TaskRevokedError(reason)
        self.mark_as_failure(
            task_id,
            error,
            request=request,
            store_result=store_result,
            call_errbacks=False,
            state=states.REVOKED,
        )

    def _create_client(self, **_: Any) -> Redis:
        # Celery fails a whole chord if one of its own commands fails while it joins the results.
        return connect(self._fleet_url, FOR_EVER, decode=False)

    @property
    def _fleet_url(self) -> str:
        return result_url(self.app.settings)
