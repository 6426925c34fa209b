"""The private methods of Celery, kombu and redis-py that we override to reach Redis, each passed on to one of our own.

A new version of a library may change these without notice. So pyproject.toml caps the versions, and
tests/store/redis/test_overrides.py checks each method against the installed library.
"""

from collections.abc import Callable
from typing import Any

import celery
import redis
from celery.backends.redis import RedisBackend
from kombu.transport import redis as kombu_redis


class App(celery.Celery):  # type: ignore[misc]
    open_broker: Callable[..., Any]
    make_backend: Callable[..., Any]

    def _connection(self, *_: Any, transport_options: Any = None, **__: Any) -> Any:
        return self.open_broker(transport_options or {})

    def _get_backend(self) -> Any:
        return self.make_backend()


class Backend(RedisBackend):  # type: ignore[misc]
    make_client: Callable[..., Any]

    def _create_client(self, **_: Any) -> Any:
        return self.make_client()


class Channel(kombu_redis.Channel):  # type: ignore[misc]
    client_class: type[redis.Redis]
    make_pool: Callable[..., Any]
    may_subscribe: Callable[..., bool]
    postpone_subscription: Callable[..., None]

    def _get_client(self) -> type[redis.Redis]:
        return self.client_class

    def _get_pool(self, asynchronous: bool = False) -> Any:
        return self.make_pool(is_polled=asynchronous)

    def _subscribe(self) -> None:
        if self.may_subscribe():
            super()._subscribe()

    def _receive_one(self, client: Any) -> Any:
        try:
            return super()._receive_one(client)
        except redis.OutOfMemoryError:
            self._in_listen = None
            return self.postpone_subscription()

    def note_disconnect(self, connection: Any) -> None:
        if self._registered:
            self._on_connection_disconnect(connection)


class Connection(redis.connection.AbstractConnection):
    find_server: Callable[..., None]

    def _connect(self) -> Any:
        self.find_server()
        return super()._connect()  # type: ignore[safe-super, no-untyped-call]
