"""Celery's result backend, on the fleet's own connections."""

from typing import Any

from celery.backends.redis import RedisBackend

from speechfleet.store.connection import FOR_EVER, Redis, connect, result_url, without_secrets


class ResultBackend(RedisBackend):  # type: ignore[misc]
    def as_uri(self, include_password: bool = False) -> str:
        return self._fleet_url if include_password else without_secrets(self._fleet_url)

    def _create_client(self, **_: Any) -> Redis:
        # Celery fails a whole chord if one of its own commands fails while it joins the results.
        return connect(self._fleet_url, FOR_EVER, decode=False)

    @property
    def _fleet_url(self) -> str:
        return result_url(self.app.settings)
