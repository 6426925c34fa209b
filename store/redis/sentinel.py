"""Asking Sentinels where the master is.

This is our own code because redis-py's Sentinel client retries a failed command at the old master's address, where the
write may be lost.
"""

import time
from contextlib import suppress
from typing import Any

import redis

from speechfleet.contract.redis_address import RedisAddress
from speechfleet.store.redis.errors import UnknownMaster, refusal

_TIMEOUT_SECONDS = 1
_FRESH_SECONDS = 1
#: While no Sentinel answers, asking would hold up the commands of a master that may be well.
_SILENT_SECONDS = 30


class Sentinels:
    """It keeps no connection, so threads and forked children can share it."""

    def __init__(self, address: RedisAddress, tls: dict[str, Any]) -> None:
        self._address = address
        self._tls = tls
        self._hosts = list(address.hosts)
        self.last_master: tuple[str, int] | None = None
        self._ask_at = 0.0

    def has_left(self, server: tuple[str, int]) -> bool:
        """Whether the master is another server by now. The answer may be a second old."""
        if time.monotonic() >= self._ask_at:
            self._ask_at = time.monotonic() + _SILENT_SECONDS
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
            # A dead Sentinel then costs its timeout once, and not for each connection.
            self._hosts = sorted(self._hosts, key=lambda each: each != host)
            self.last_master, self._ask_at = found, time.monotonic() + _FRESH_SECONDS
            return found
        # One Sentinel's refusal is final only if no other may yet come back.
        telling = next((error for error in errors if not refusal(error)), errors[0])
        reasons = "; ".join(dict.fromkeys(str(error).rstrip(".") for error in errors))
        raise redis.ConnectionError(f"No Sentinel names the master: {reasons}") from telling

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
