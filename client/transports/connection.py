"""HTTP requests to a gateway, which are retried while it is down, and whose errors are raised as `FleetError`."""

import asyncio
import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import httpx2

from speechfleet.contract.errors import (
    FleetBusy,
    FleetError,
    FleetUnreachable,
    SettingsError,
    UnknownJob,
    WaitTimeout,
)
from speechfleet.contract.names import is_loopback
from speechfleet.store.redis.waits import RETRY_SECONDS, Operation, Wait

#: How long a request is retried by default.
_DEFAULT_RETRY_SECONDS = 15
#: How long a request is retried at an address that has never answered, and so may be wrong.
_FIRST_CONTACT_RETRY_SECONDS = 2
#: The timeout of each connect, write and read. A long poll's wait is added to the read's.
_TIMEOUT_SECONDS = 20
_ERROR_TYPES: dict[str, type[FleetError]] = {
    "unknown_job": UnknownJob,
    "wait_timeout": WaitTimeout,
    **dict.fromkeys(("busy", "quota_exceeded"), FleetBusy),
    **dict.fromkeys(("unreachable", "redis_full", "storage_failed"), FleetUnreachable),
}


class GatewayConnection:
    """Every request must be idempotent, since one whose response is lost is sent again."""

    def __init__(self, url: str, key: str | None, check_open: Callable[[], None]) -> None:
        self._url = url
        self._check_open = check_open
        self._has_answered = False
        headers: dict[str, str | bytes] = {"User-Agent": "speechfleet"}
        if key:
            headers["Authorization"] = f"Bearer {key}".encode()
        self._options: dict[str, Any] = {
            "base_url": url,
            "headers": headers,
            "limits": httpx2.Limits(max_connections=None, keepalive_expiry=30),
            "timeout": _TIMEOUT_SECONDS,
            "verify": _tls_context() if url.startswith("https:") else True,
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
        loop = asyncio.get_running_loop()
        if loop not in self._async_clients:
            self._async_clients[loop] = httpx2.AsyncClient(**self._options)
        try:
            wait.reply = await wait.read(self._async_clients[loop])
        except httpx2.HTTPError as error:
            wait.reply = error

    async def close_waits(self) -> None:
        while self._async_clients:
            # A client whose event loop has already closed raises RuntimeError, and is simply dropped.
            with suppress(RuntimeError):
                await self._async_clients.popitem()[1].aclose()

    def request(
        self,
        method: str,
        path: str,
        *,
        seconds: float = 0,
        retry_seconds: float = _DEFAULT_RETRY_SECONDS,
        on_resend: Callable[[], object] = lambda: None,
        **options: Any,
    ) -> Operation[httpx2.Response]:
        """`seconds` is how long the gateway may take to answer. An outage is retried for `retry_seconds`."""
        timeout = httpx2.Timeout(_TIMEOUT_SECONDS, read=_TIMEOUT_SECONDS + seconds)
        outage_began = None
        while True:
            self._check_open()
            wait = Wait(seconds, lambda client: client.request(method, path, timeout=timeout, **options))
            yield wait
            error = self._error_of(wait.reply)
            if error is None:
                response: httpx2.Response = wait.reply
                return response
            outage_began = outage_began or time.monotonic()
            # A request that got past connecting may have arrived. It is retried for the full time, since giving up
            # early would leave its outcome unknown.
            if not isinstance(wait.reply, httpx2.ConnectError | httpx2.ConnectTimeout):
                self._has_answered = True
            limit = retry_seconds if self._has_answered else min(retry_seconds, _FIRST_CONTACT_RETRY_SECONDS)
            is_transient = error.code in ("unreachable", "request_timeout")
            if not is_transient or time.monotonic() >= outage_began + limit:
                raise error
            on_resend()
            yield Wait(RETRY_SECONDS)

    def download(self, path: str, start: int, size: int, retry_seconds: float) -> Iterator[bytes]:
        """Stream a file of `size` bytes from the offset `start`. A broken download resumes with a Range request."""
        progressed_at = time.monotonic()
        while start < size:
            self._check_open()
            try:
                with self._client.stream("GET", path, headers={"Range": f"bytes={start}-"}) as response:
                    if not response.is_success:
                        response.read()
                        raise self._error_of(response) or self._unreachable("it sent no file")
                    # A proxy may ignore the Range header and send the whole file.
                    skip = 0 if response.status_code == httpx2.codes.PARTIAL_CONTENT else start
                    for received in response.iter_bytes():
                        chunk = received[skip:]
                        skip = max(0, skip - len(received))
                        start += len(chunk)
                        progressed_at = time.monotonic()
                        if chunk:
                            yield chunk
                error: FleetError = self._unreachable("the file was cut short")
            except httpx2.HTTPError as fault:
                error = self._unreachable(_reason(fault))
            except FleetError as fault:
                error = fault
            if start < size:
                if error.code != "unreachable" or time.monotonic() > progressed_at + retry_seconds:
                    raise error
                time.sleep(RETRY_SECONDS)

    def _error_of(self, reply: httpx2.Response | httpx2.HTTPError) -> FleetError | None:
        if isinstance(reply, httpx2.HTTPError):
            return self._unreachable(_reason(reply))
        is_from_gateway = "x-speechfleet-version" in reply.headers
        self._has_answered |= is_from_gateway
        if reply.is_success and is_from_gateway:
            return None
        status = f"{reply.status_code} {reply.reason_phrase}"
        if not is_from_gateway:
            # A reverse proxy gives these statuses while the gateway behind it is down.
            if reply.status_code in (502, 503, 504):
                return self._unreachable(status)
            code = "too_large" if reply.status_code == 413 else "gateway_failed"
            return FleetError(
                code, f"{self._url} answered {status}, and not as a gateway of this release would."
            )
        body = reply.json()["error"]
        error = _ERROR_TYPES.get(body["code"], FleetError)(body["code"], body["message"])
        if isinstance(error, FleetBusy):
            error.quota = body["param"]
            error.retry_after = float(reply.headers.get("retry-after", 0))
        return error

    def _unreachable(self, reason: str) -> FleetUnreachable:
        return FleetUnreachable("unreachable", f"The gateway at {self._url} can't be reached: {reason}.")


def _tls_context() -> ssl.SSLContext:
    """`SSL_CERT_FILE` applies even to a gateway on this machine, for which the variables about proxies are ignored."""
    try:
        return httpx2.create_ssl_context()
    except OSError as error:
        raise SettingsError(
            "invalid_settings", f"Can't load the certificates in SSL_CERT_FILE: {error}."
        ) from None


def _reason(error: httpx2.HTTPError) -> str:
    reason = str(error).rstrip(".") or type(error).__name__
    if "CERTIFICATE_VERIFY_FAILED" in reason:
        return f"{reason}. To trust a certificate of your own, name its file in SSL_CERT_FILE"
    return reason
