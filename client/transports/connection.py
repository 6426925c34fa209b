"""Requests to a gateway: sent again while it is away, with its errors turned back into the fleet's."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import httpx2

from speechfleet.contract.errors import FleetBusy, FleetError, FleetUnreachable, UnknownJob, WaitTimeout
from speechfleet.contract.names import is_loopback
from speechfleet.store.redis.waits import RETRY_SECONDS, Operation, Wait

#: How long a request is sent again: by default, and to an address that has never answered and so may be wrong.
PATIENCE_SECONDS, _FIRST_SECONDS = 15, 2
#: For each step of a request, beside the time that the gateway is asked to wait.
_TIMEOUT_SECONDS = 20
_CLASSES: dict[str, type[FleetError]] = {
    "unknown_job": UnknownJob,
    "wait_timeout": WaitTimeout,
    **dict.fromkeys(("busy", "quota_exceeded"), FleetBusy),
    **dict.fromkeys(("unreachable", "redis_full", "storage_failed"), FleetUnreachable),
}


class Connection:
    """Every request that it is given must be safe to send twice."""

    def __init__(self, url: str, key: str | None, check_open: Callable[[], None]) -> None:
        self._url, self._check_open, self._has_answered = url, check_open, False
        self._options: dict[str, Any] = {
            "base_url": url,
            "headers": {"User-Agent": "speechfleet"}
            | ({"Authorization": f"Bearer {key}".encode()} if key else {}),
            "limits": httpx2.Limits(max_connections=None, keepalive_expiry=30),
            "timeout": _TIMEOUT_SECONDS,
            "trust_env": not is_loopback(urlsplit(url).hostname or ""),
        }
        self._client = httpx2.Client(**self._options)
        self._async_clients: dict[asyncio.AbstractEventLoop, httpx2.AsyncClient] = {}

    def close(self) -> None:
        self._client.close()

    def block(self, wait: Wait) -> None:
        if wait.read is None:
            time.sleep(wait.seconds)
            return
        self._check_open()
        try:
            wait.reply = wait.read(self._client)
        except httpx2.HTTPError as error:
            wait.reply = error

    async def wait(self, wait: Wait) -> None:
        if wait.read is None:
            await asyncio.sleep(wait.seconds)
            return
        self._check_open()
        if (loop := asyncio.get_running_loop()) not in self._async_clients:
            self._async_clients[loop] = httpx2.AsyncClient(**self._options)
        try:
            wait.reply = await wait.read(self._async_clients[loop])
        except httpx2.HTTPError as error:
            wait.reply = error

    async def close_waits(self) -> None:
        while self._async_clients:
            with suppress(RuntimeError):  # Its event loop may be gone.
                await self._async_clients.popitem()[1].aclose()

    def request(
        self,
        method: str,
        path: str,
        *,
        seconds: float = 0,
        patience: float = PATIENCE_SECONDS,
        on_repeat: Callable[[], object] = lambda: None,
        **options: Any,
    ) -> Operation[httpx2.Response]:
        """`seconds` is how long the gateway may wait before it answers."""
        lost_at, timeout = None, httpx2.Timeout(_TIMEOUT_SECONDS, read=_TIMEOUT_SECONDS + seconds)
        while True:
            self._check_open()
            yield (
                wait := Wait(seconds, lambda client: client.request(method, path, timeout=timeout, **options))
            )
            if (error := self._error_of(wait.reply)) is None:
                response: httpx2.Response = wait.reply
                return response
            lost_at = lost_at or time.monotonic()
            # Once a request may have arrived, giving up would leave its outcome unknown.
            is_new = not self._has_answered and isinstance(
                wait.reply, httpx2.ConnectError | httpx2.ConnectTimeout
            )
            self._has_answered |= not is_new
            if error.code not in ("unreachable", "request_timeout") or time.monotonic() >= lost_at + (
                min(patience, _FIRST_SECONDS) if is_new else patience
            ):
                raise error
            on_repeat()
            yield Wait(RETRY_SECONDS)

    def download(self, path: str, start: int, size: int, patience: float) -> Iterator[bytes]:
        """A file of `size` bytes, from `start` on. After a break it goes on where it was."""
        moved_at = time.monotonic()
        while start < size:
            self._check_open()
            try:
                with self._client.stream("GET", path, headers={"Range": f"bytes={start}-"}) as response:
                    if not response.is_success:
                        response.read()
                        raise self._error_of(response) or self._lost("it sent no file")
                    # A proxy may drop the range.
                    skip = 0 if response.status_code == httpx2.codes.PARTIAL_CONTENT else start
                    for whole in response.iter_bytes():
                        chunk, skip = whole[skip:], max(0, skip - len(whole))
                        start, moved_at = start + len(chunk), time.monotonic()
                        yield from filter(None, [chunk])
                error: FleetError = self._lost("the file was cut short")
            except httpx2.HTTPError as fault:
                error = self._lost(_reason(fault))
            except FleetError as fault:
                error = fault
            if start < size:
                if error.code != "unreachable" or time.monotonic() > moved_at + patience:
                    raise error
                time.sleep(RETRY_SECONDS)

    def _error_of(self, reply: httpx2.Response | httpx2.HTTPError) -> FleetError | None:
        if isinstance(reply, httpx2.HTTPError):
            return self._lost(_reason(reply))
        is_ours = "x-speechfleet-version" in reply.headers
        self._has_answered |= is_ours
        if reply.is_success and is_ours:
            return None
        status = f"{reply.status_code} {reply.reason_phrase}"
        if not is_ours:
            # A proxy answers for a gateway that is away.
            if reply.status_code in (502, 503, 504):
                return self._lost(status)
            code = "too_large" if reply.status_code == 413 else "gateway_failed"
            return FleetError(
                code, f"{self._url} answered {status}, and not as a gateway of this release would."
            )
        told = reply.json()["error"]
        error = _CLASSES.get(told["code"], FleetError)(told["code"], told["message"])
        if isinstance(error, FleetBusy):
            error.quota, error.retry_after = told["param"], float(reply.headers.get("retry-after", 0))
        return error

    def _lost(self, reason: str) -> FleetUnreachable:
        return FleetUnreachable("unreachable", f"The gateway at {self._url} can't be reached: {reason}.")


def _reason(error: httpx2.HTTPError) -> str:
    return str(error).rstrip(".") or type(error).__name__
