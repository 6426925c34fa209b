"""Asking Sentinels where the master is.

redis-py's Sentinel client is not used, because it retries a failed command at the old master's address, where the write
may be lost.
"""

import time
from contextlib import suppress
from typing import Any

import redis

from speechfleet.contract.redis_address import RedisAddress
from speechfleet.store.redis.errors import UnknownMaster, refusal_advice

_TIMEOUT_SECONDS = 1
#: How long an answer about the master is trusted.
_CACHE_SECONDS = 1
#: How long to stop asking after no Sentinel answers. Each try delays commands to a master that may be healthy.
_BACKOFF_SECONDS = 30


class Sentinels:
    """A URL's Sentinels. No connection to them is kept, so threads and forked children can share this object."""

    def __init__(self, address: RedisAddress, tls: dict[str, Any]) -> None:
        self._address = address
        self._tls = tls
        self._hosts = list(address.hosts)
        self.last_master: tuple[str, int] | None = None
        self._ask_at = 0.0

    def has_failed_over_from(self, server: tuple[str, int]) -> bool:
        """Whether the master is another server by now. The answer may be a second old."""
        if time.monotonic() >= self._ask_at:
            self._ask_at = time.monotonic() + _BACKOFF_SECONDS
            with suppress(redis.ConnectionError):
                self.master()
        return server != self.last_master

    def master(self) -> tuple[str, int]:
        errors: list[redis.RedisError] = []
        for host in self._hosts:
            try:
                found = self._ask(*host)
            except redis.RedisError as error:
                errors.append(error)
                continue
            # The Sentinel that answered is asked first next time, so a dead one costs its timeout only once.
            self._hosts = sorted(self._hosts, key=lambda each: each != host)
            self.last_master, self._ask_at = found, time.monotonic() + _CACHE_SECONDS
            return found
        # Callers give up on a refusal, such as a wrong password, so it is the cause only if every Sentinel refused.
        cause = next((error for error in errors if not refusal_advice(error)), errors[0])
        reasons = "; ".join(dict.fromkeys(str(error).rstrip(".") for error in errors))
        raise redis.ConnectionError(f"No Sentinel names the master: {reasons}") from cause

    def _ask(self, host: str, port: int) -> tuple[str, int]:
        address = self._address
        kind: Any = redis.SSLConnection if address.tls else redis.Connection
        connection = kind(
            host=host,
            port=port,
            username=address.sentinel_username,
            password=address.sentinel_password,
            protocol=2,
            decode_responses=True,
            socket_timeout=_TIMEOUT_SECONDS,
            socket_connect_timeout=_TIMEOUT_SECONDS,
            **self._tls,
        )
        try:
            connection.send_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", address.master_name)
            found = connection.read_response()
        except redis.AuthenticationError:
            raise redis.AuthenticationError("sentinel_password is missing or wrong") from None
        finally:
            connection.disconnect()
        if not found:
            raise UnknownMaster(f"{address.master_name!r} is unknown to {host}:{port}")
        return found[0], int(found[1])
