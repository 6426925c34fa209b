"""Connection pools, for our own client, kombu, the result backend and RedBeat."""

from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import redis
from redis.connection import parse_url

from speechfleet.contract.errors import SettingsError
from speechfleet.contract.redis_address import RedisAddress, read_address
from speechfleet.store.redis import overrides
from speechfleet.store.redis.errors import recast
from speechfleet.store.redis.sentinel import Sentinels

_DEFAULTS = {"protocol": 2, "socket_timeout": 10, "socket_connect_timeout": 2, "max_connections": 2**16}
_TLS_FILES = ("ssl_ca_certs", "ssl_ca_path", "ssl_certfile", "ssl_keyfile")


class _FleetConnection(overrides.Connection):
    """A connection that follows the Sentinels to a new master, and gives Redis's errors the fleet's classes."""

    def __init__(self, sentinels: Sentinels | None = None, **options: Any) -> None:
        self._sentinels = sentinels
        super().__init__(**options)

    def find_server(self) -> None:
        if self._sentinels:
            self.host, self.port = self._sentinels.master()

    def send_packed_command(self, *args: Any, **options: Any) -> None:
        # Check for a failover first, since an old master may hang, or accept writes that are lost when it is demoted.
        if self._sentinels and self._sock and self._sentinels.has_failed_over_from((self.host, self.port)):
            self.disconnect()
            raise redis.ConnectionError("The Sentinels have named another master.")
        super().send_packed_command(*args, **options)  # type: ignore[no-untyped-call]

    def read_response(self, *args: Any, **options: Any) -> Any:
        try:
            return super().read_response(*args, **options)
        except redis.ResponseError as error:
            raise recast(error, self) from None


class _Tcp(_FleetConnection, redis.Connection):
    pass


class _Tls(_FleetConnection, redis.SSLConnection):
    pass


class _Unix(_FleetConnection, redis.UnixDomainSocketConnection):
    pass


def make_pool(url: str, **defaults: Any) -> Any:
    """A pool that connects on first use. Options in the URL override `defaults`."""
    try:
        address = read_address(url)
        options = _options(address, defaults)
        connection_class = _class_for(address, unix=_Unix, tls=_Tls, tcp=_Tcp)
        if address.master_name:
            options["sentinels"] = _sentinels(url)
        else:
            options.update(current_server(url))
        for name in _TLS_FILES:
            if name in options and not Path(options[name]).exists():
                raise ValueError(f"{name} names {options[name]}, which doesn't exist")
        pool = redis.ConnectionPool(connection_class, **options)
        # Making a connection checks the options, and opens no socket.
        connection_class(**pool.connection_kwargs)
    except (ValueError, TypeError, OSError, redis.RedisError) as error:
        reason = str(error).rpartition("__init__() got ")[2]
        raise SettingsError("invalid_settings", f"A Redis URL has a bad option: {reason}") from None
    return pool


def make_async_client(url: str, connections: int) -> Any:
    """An asyncio client for blocking reads on `current_server`. When all its connections are busy, callers wait."""
    from redis import asyncio as aio

    address = read_address(url)
    kind = _class_for(address, unix=aio.UnixDomainSocketConnection, tls=aio.SSLConnection, tcp=aio.Connection)
    options = _options(address, {"decode_responses": True}) | dict(current_server(url))
    options |= {"max_connections": connections, "timeout": None}
    return aio.Redis.from_pool(aio.BlockingConnectionPool(connection_class=kind, **options))


def current_server(url: str) -> tuple[tuple[str, Any], ...]:
    """The connection options that name the server. Behind Sentinel, that is the master as it was last found."""
    address = _address(url)
    if address.socket:
        return (("path", address.socket),)
    master = _sentinels(url).last_master if address.master_name else None
    host, port = master or address.hosts[0]
    return ("host", host), ("port", port)


def tls_options(address: RedisAddress) -> dict[str, Any]:
    """redis-py's TLS options. Certificates and host names are verified, unless the URL says otherwise."""
    if not address.tls:
        return {}
    given = {name: value for name, value in _query_options(address).items() if name.startswith("ssl_")}
    # Celery's URLs write `required` as CERT_REQUIRED.
    requirement = given.get("ssl_cert_reqs", "required").lower().removeprefix("cert_")
    return {"ssl_check_hostname": requirement != "none"} | given | {"ssl_cert_reqs": requirement}


@cache
def _sentinels(url: str) -> Sentinels:
    """A URL's Sentinels are shared by the whole process, so that all its connections move to a new master together."""
    address = read_address(url)
    return Sentinels(address, tls_options(address))


_address = cache(read_address)


def _class_for(address: RedisAddress, *, unix: type, tls: type, tcp: type) -> Any:
    if address.socket:
        return unix
    return tls if address.tls else tcp


def _options(address: RedisAddress, defaults: dict[str, Any]) -> dict[str, Any]:
    login = {"db": address.db, "username": address.username, "password": address.password}
    return _DEFAULTS | defaults | _query_options(address) | tls_options(address) | login


def _query_options(address: RedisAddress) -> dict[str, Any]:
    options: dict[str, Any] = parse_url(f"redis://?{urlencode(address.options)}")  # type: ignore[no-untyped-call]
    return options
