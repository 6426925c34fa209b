"""kombu's Redis transport, on the fleet's own connections."""

import logging
import math
import time
from collections.abc import Callable
from datetime import datetime
from typing import Any, ClassVar, Self
from urllib.parse import quote

import kombu
from kombu.transport import redis as stock
from kombu.transport import virtual
from redis.backoff import NoBackoff
from redis.retry import Retry

from speechfleet.contract.redis_address import read_address
from speechfleet.contract.urls import without_secrets
from speechfleet.store import keys
from speechfleet.store.jobs.messages import read_message, set_aside
from speechfleet.store.redis import overrides
from speechfleet.store.redis.full_memory import NO_KEY, FullMemoryRedis
from speechfleet.store.redis.pools import make_pool, tls_options

logger = logging.getLogger(__name__)

#: The longest wait between tries to connect. Celery's own backoff grows to 30 s.
_RETRY_SECONDS = 1


class BrokerConnection(kombu.Connection):  # type: ignore[misc]
    """A kombu connection to the fleet's Redis.

    The whole URL is kept in `password`, the one field that kombu copies to clones and that Celery never shows.
    """

    @classmethod
    def to(cls, url: str, options: dict[str, Any]) -> Self:
        # `inspect stats` shows the transport options, so the Sentinels' password is left out.
        shown = {name: value for name, value in options.items() if name != "sentinel_kwargs"}
        return cls(
            without_secrets(url).rpartition("://")[2],
            password=url,
            transport=f"{__name__}:Transport",
            transport_options=shown | {"interval_max": _RETRY_SECONDS},
        )

    def ensure_connection(self, *args: Any, **options: Any) -> Any:
        return super().ensure_connection(*args, **options | {"interval_max": _RETRY_SECONDS})

    def as_uri(self, include_password: bool = False, *_: Any, **__: Any) -> str:
        return stock_url(self.password, login=True) if include_password else without_secrets(self.password)


class QoS(stock.QoS):  # type: ignore[misc]
    """Frees a message's prefetch slot even if its ack fails in Redis. kombu doesn't, which idles a worker for good."""

    #: Whether to restore the fleet's lost messages this time. The worker sets it on the class, as kombu makes the QoS.
    is_on_duty: ClassVar[Callable[[], bool] | None] = None

    def restore_visible(self, *args: Any, **options: Any) -> None:
        if QoS.is_on_duty is None or QoS.is_on_duty():
            super().restore_visible(*args, **options)

    def append(self, message: Any, delivery_tag: str) -> None:
        """Start a delayed message's visibility timeout at its `eta`.

        Otherwise kombu would keep restoring the message while it waits, and the copies would fill the prefetch slots.
        """
        super().append(message, delivery_tag)
        eta = message.headers.get("eta")
        due = datetime.fromisoformat(eta).timestamp() if eta else 0
        if due > time.time():
            with self.channel.conn_or_acquire() as client:
                client.zadd(self.unacked_index_key, {delivery_tag: due}, xx=True)

    def ack(self, delivery_tag: str) -> None:
        try:
            super().ack(delivery_tag)
        finally:
            virtual.QoS.ack(self, delivery_tag)

    def reject(self, delivery_tag: str, requeue: bool = False) -> None:
        try:
            super().reject(delivery_tag, requeue)
        finally:
            virtual.QoS.ack(self, delivery_tag)


class _MessageGuard(FullMemoryRedis):
    """A Redis client that rewrites each message from a unit's queue, so that a malformed one can't crash Celery."""

    def parse_response(self, connection: Any, command_name: Any, **options: Any) -> Any:
        reply = super().parse_response(connection, command_name, **options)  # type: ignore[no-untyped-call]
        if command_name != "BRPOP" or not reply or not reply[0].startswith(keys.QUEUE.encode()):
            return reply
        name, entry = reply
        queue = name.decode().partition(Channel.sep)[0]
        message = read_message(entry)
        if message.job_id is not None:
            return name, message.rewritten(queue)
        reason = set_aside(self, queue, entry, message)
        logger.warning("An entry of %s is set aside. %s", queue, reason)
        return None


class Channel(overrides.Channel):
    QoS = QoS
    client_class = _MessageGuard
    _subscribe_at = -math.inf

    def __init__(self, transport: Any, **options: Any) -> None:
        # The channel keeps the URL, because a job may be acknowledged after an outage has closed the channel.
        self._url = transport.client.password
        super().__init__(transport, **options)

    def make_pool(self, *, is_polled: bool) -> Any:
        if is_polled:
            pool = make_pool(self._url, health_check_interval=self.health_check_interval)
            pool.connection_class = self._polled(pool.connection_class)
        else:
            # After a failover, a pooled connection still points at the old master. One retry reconnects it.
            pool = make_pool(self._url, retry=Retry(NoBackoff(), 1))
        self.keyprefix_fanout: str = self.keyprefix_fanout.format(db=pool.connection_kwargs["db"])
        return pool

    def _polled(self, base: Any) -> Any:
        """A connection class that tells Celery's event loop when its socket is gone."""
        channel = self

        class Polled(base):  # type: ignore[misc]
            def disconnect(self, *args: Any, **options: Any) -> None:
                super().disconnect(*args, **options)
                channel.note_disconnect(self)

        return Polled

    def may_subscribe(self) -> bool:
        return time.monotonic() >= self._subscribe_at

    def postpone_subscription(self) -> None:
        """Subscribe again later, since Redis 8 refuses while its memory is full. Only remote control is delayed."""
        self._subscribe_at = time.monotonic() + _RETRY_SECONDS


class Transport(stock.Transport):  # type: ignore[misc]
    Channel = Channel

    def establish_connection(self) -> Any:
        """Fail unless Redis takes writes. Otherwise the consumer would start and fail many times a second."""
        connection = super().establish_connection()
        try:
            self.channels[-1].client.delete(NO_KEY)
        except BaseException:
            self.close_connection(connection)
            raise
        return connection


def stock_url(url: str, *, login: bool = False) -> str:
    """The closest URL that unmodified Celery and Flower can read. It names only the first host."""
    address = read_address(url)
    user, password = (quote(each or "", safe="") for each in (address.username, address.password))
    userinfo = f"{user}:{password}@" if login and (user or password) else ""
    if address.socket:
        return f"redis+socket://{userinfo}{address.socket}"
    scheme = "rediss" if address.tls else "redis"
    if address.master_name:
        scheme = "sentinel"
    host, port = address.hosts[0]
    if ":" in host:
        host = f"[{host}]"
    # Without `ssl_cert_reqs`, kombu would warn that it checks no certificates.
    query = f"?ssl_cert_reqs={tls_options(address)['ssl_cert_reqs']}" if scheme == "rediss" else ""
    return f"{scheme}://{userinfo}{host}:{port}/{address.db}{query}"


def flower_options(url: str) -> tuple[dict[str, Any] | bool, dict[str, Any]]:
    """The `broker_use_ssl` and transport options from which Flower's Broker page makes its own client."""
    address = read_address(url)
    tls = tls_options(address)
    login = {"username": address.sentinel_username, "password": address.sentinel_password}
    sentinel = {"master_name": address.master_name, "sentinel_kwargs": login | tls | {"ssl": address.tls}}
    return tls or False, sentinel if address.master_name else {}
