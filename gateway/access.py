"""Access control. It goes by the headers, before any of the body is read."""

import asyncio
import hashlib
import hmac
from collections import Counter
from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from speechfleet.contract.errors import FleetError
from speechfleet.contract.names import is_loopback
from speechfleet.gateway.errors import error_response

#: The paths that need no key, since they show none of the fleet's data.
_OPEN = ("/", "/page.js", "/page.css", "/healthz", "/readyz")
#: Each call in progress may hold a connection to Redis.
MOST_CALLS = 400
_HEADERS = [(b"x-content-type-options", b"nosniff"), (b"cache-control", b"no-store")]


class AccessMiddleware:
    def __init__(self, app: ASGIApp, keys: Sequence[str], statuses: Counter[int]) -> None:
        self._app, self._statuses = app, statuses
        self._keys = [_digest(key.encode()) for key in keys]
        self._calls = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)

        has_answered = False

        async def counted(message: Message) -> None:
            nonlocal has_answered
            has_answered = True
            if message["type"].endswith("http.response.start"):
                self._statuses[message["status"]] += 1
                message["headers"] = [*message["headers"], *_HEADERS]
            await send(message)

        # Only these can wait for a worker. An operator must still see a gateway that is full.
        is_call = scope.get("method") in ("POST", None)
        error = None if scope["path"] in _OPEN else self._objection(HTTPConnection(scope))
        if not error and is_call and self._calls >= MOST_CALLS:
            error = FleetError("busy", f"This gateway has {MOST_CALLS} calls in progress. Try again later.")
        self._calls += (is_call := is_call and not error)
        try:
            return await (error_response(error) if error else self._app)(scope, receive, counted)
        except asyncio.CancelledError:
            # Only a server that is stopping does this. The call has cancelled its job on the way here.
            if not has_answered:
                await error_response(FleetError("unreachable", "The gateway is stopping."))(
                    scope, receive, counted
                )
        finally:
            self._calls -= is_call

    def _objection(self, call: HTTPConnection) -> FleetError | None:
        if not self._keys:
            if _is_from_this_machine(call):
                return None
            return FleetError(
                "forbidden", "With no api_keys set, only this machine's programs and page may call."
            )
        scheme, _, token = call.headers.get("authorization", "").partition(" ")
        given = (token.strip() if scheme.lower() == "bearer" else call.headers.get("x-api-key", "")).encode(
            "latin-1"
        )
        if not given and call.scope["type"] == "websocket":
            given = call.query_params.get("api_key", "").encode()  # A browser can't give a WebSocket headers.
        # Digests have one length, and every key is compared.
        if sum(hmac.compare_digest(_digest(given), key) for key in self._keys):
            return None
        return FleetError(
            "invalid_api_key", "Give one of the gateway's keys, as `Authorization: Bearer KEY`."
        )


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _is_from_this_machine(call: HTTPConnection) -> bool:
    """Refuse other sites' pages, which show by their origin or, after DNS rebinding, by the Host header."""
    host, origin = call.headers.get("host", "localhost"), call.headers.get("origin")
    try:
        is_own = is_loopback(urlsplit(f"//{host}").hostname or "") and (
            not origin or urlsplit(origin).netloc == host
        )
    except ValueError:
        return False
    return is_own and call.headers.get("sec-fetch-site", "none") in ("none", "same-origin")
