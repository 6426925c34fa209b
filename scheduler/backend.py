"""Celery's result backend, on the fleet's own connections."""

from typing import Any

from celery import states
from celery.exceptions import TaskRevokedError

from speechfleet.store.redis import overrides
from speechfleet.store.redis.client import FOR_EVER, Redis, connect, result_url, without_secrets


class ResultBackend(overrides.Backend):
    def as_uri(self, include_password: bool = False) -> str:
        return self._fleet_url if include_password else without_secrets(self._fleet_url)

    def mark_as_revoked(
        self, task_id: str, reason: str = "", request: Any = None, store_result: bool = True
    ) -> None:
        """Also revoke the rest of a chain. Celery leaves it pending, so a wait for its end would never return."""
        error = TaskRevokedError(reason)
        self.mark_as_failure(
            task_id,
            error,
            request=request,
            store_result=store_result,
            call_errbacks=False,
            state=states.REVOKED,
        )

    def make_client(self) -> Redis:
        # Celery fails a whole chord if one of its own commands fails while it joins the results.
        return connect(self._fleet_url, FOR_EVER, decode=False)

    @property
    def _fleet_url(self) -> str:
        return result_url(self.app.settings)
