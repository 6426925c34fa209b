"""The one maker of connections to Redis, for our own client, kombu, the result backend and RedBeat."""

from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import redis
from redis.connection import parse_url

from speechfleet.contract.errors import SettingsError
from speechfleet.contract.redis_address import RedisAddress, read_address
from speechfleet.store.faults import recast
from speechfleet.store.sentinels import Sentinels

_DEFAULTS = {"protocol": 2, "socket_timeout": 10, "socket_connect_timeout": 2, "max_connections": 2**16}
_TLS_FILES = ("ssl_ca_certs", "ssl_ca_path", "ssl_certfile", "ssl_keyfile")


class _Connection(redis.connection.AbstractConnection):
    def __init__(self, sentinels: Sentinels | None = None, **options: Any) -> None:
        self._sentinels = sentinels
        super().__init__(**options)

    def _connect(self) -> Any:
        # redis-py's own Sentinel connection tries a failed command again at the old master's address.
        if self._sentinels:
            self.host, self.port = self._sentinels.master()
        return super()._connect()  # type: ignore[safe-super, no-untyped-call]

    def send_packed_command(self, *args: Any, **options: Any) -> None:
        # An old master may be silent, or take writes that are lost once it is made a replica.
        if self._sentinels and self._sock and self._sentinels.has_left((self.host, self.port)):
            self.disconnect()
            raise redis.ConnectionError("The Sentinels have named another master.")
        super().send_packed_command(*args, **options)  # type: ignore[no-untyped-call]

    def read_response(self, *args: Any, **options: Any) -> Any:
        try:
            return super().read_response(*args, **options)
        except redis.ResponseError as error:
            raise recast(error, self) from None


class _Tcp(_Connection, redis.Connection):
    pass


class _Tls(_Connection, redis.SSLConnection):
    pass


class _Unix(_Connection, redis.UnixDomainSocketConnection):
    pass


def make_pool(url: str, **own: Any) -> Any:
    """It connects on first use. The URL's options outrank `own`."""
    try:
        address = read_address(url)
        options: dict[str, Any] = _DEFAULTS | own | _query_options(address) | tls_options(address)
        options |= {"db": address.db, "username": address.username, "password": address.password}
        kind: Any = _Unix if address.socket else _Tls if address.tls else _Tcp
        if address.socket:
            options["path"] = address.socket
        elif address.master_name:
            options["sentinels"] = _sentinels(url)
        else:
            options["host"], options["port"] = address.hosts[0]
        for name in _TLS_FILES:
            if name in options and not Path(options[name]).exists():
                raise ValueError(f"{name} names {options[name]}, which doesn't exist")
        pool = redis.ConnectionPool(kind, **options)
        kind(**pool.connection_kwargs)
    except (ValueError, TypeError, OSError, redis.RedisError) as error:
        reason = str(error).rpartition("__init__() got ")[2]
        raise SettingsError("invalid_settings", f"A Redis URL has a bad option: {reason}") from None
    return pool


def tls_options(address: RedisAddress) -> dict[str, Any]:
    """Certificates and host names are verified, unless the URL says otherwise."""
    if not address.tls:
        return {}
    given = {name: value for name, value in _query_options(address).items() if name.startswith("ssl_")}
    # Celery's URLs spell it CERT_REQUIRED.
    demand = given.get("ssl_cert_reqs", "required").lower().removeprefix("cert_")
    return {"ssl_check_hostname": demand != "none"} | given | {"ssl_cert_reqs": demand}


@cache
def _sentinels(url: str) -> Sentinels:
    """One for the process, so that all its connections move to a new master together."""
    address = read_address(url)
    return Sentinels(address, tls_options(address))


def _query_options(address: RedisAddress) -> dict[str, Any]:
    options: dict[str, Any] = parse_url(f"redis://?{urlencode(address.options)}")  # type: ignore[no-untyped-call]
    return options
