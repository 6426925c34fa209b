"""Authentication and rate limits. Both go by a request's headers, before any of its body is read."""

import asyncio
import base64
import hmac
import itertools
import re
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

from fastapi import Depends
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from speechfleet.client.event_loop import off_loop
from speechfleet.client.service import AsyncServiceFleet
from speechfleet.contract.errors import FleetError
from speechfleet.contract.keys import UNNAMED, Caller, key_digest
from speechfleet.contract.names import is_loopback
from speechfleet.contract.settings import GatewaySettings
from speechfleet.gateway.access_log import add_log_fields
from speechfleet.gateway.calls import MAX_CALLS, MAX_READS, CallCounter, is_call
from speechfleet.gateway.context import CLIENT_IN_SCOPE, caller_of
from speechfleet.gateway.errors import error_response

#: The paths that need no key. Their routes get an unrestricted client, so they must reveal none of the fleet's data.
_PUBLIC_PATHS = re.compile(r"/(page\.js|page\.css|page/[\w.]+|healthz|readyz)?")
#: The routes that `requests_per_minute` doesn't count, since they only follow or end work that the key has begun.
_UNCOUNTED_ROUTES = re.compile(
    r"(GET|DELETE) /v1/jobs/.+|POST /v1/jobs/(.+/)?cancel|GET /v1/progress|(PUT|DELETE) /v1/holds/.+"
)
#: In a browser, OpenAI's clients send their key as a WebSocket subprotocol with this prefix.
_KEY_SUBPROTOCOL_PREFIX = "openai-insecure-api-key."
#: Deepgram's clients offer one of these as a subprotocol, and their key as the next.
KEY_SCHEMES = ("token", "bearer")
#: The headers that a proxy adds. A request that has one came from elsewhere, though its connection is local.
_FORWARDING_HEADERS = re.compile(r"forwarded|via|x-forwarded-.*|x-real-ip|.*-(connecting|client)-ip")


async def _require_admin(connection: HTTPConnection) -> None:
    caller = caller_of(connection)
    if not caller.is_admin:
        raise FleetError(
            "forbidden", f"This route needs an admin's key, and the key {caller.name} is not one."
        )


#: The `dependencies` of a route that only an admin's key may call.
ADMIN_ONLY = [Depends(_require_admin)]


class AccessMiddleware:
    """Refuses a request with no valid key, and gives any other a client that has only its key's rights."""

    def __init__(self, app: ASGIApp, client: AsyncServiceFleet, settings: GatewaySettings) -> None:
        self._app = app
        self._client = client
        self._callers_by_digest = settings.callers
        self._calls, self._reads = CallCounter(MAX_CALLS), CallCounter(MAX_READS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_responded = False

        async def send_and_record(message: Message) -> None:
            nonlocal has_responded
            has_responded = True
            await send(message)

        counted = ExitStack()
        try:
            try:
                scope[CLIENT_IN_SCOPE] = await self._authorize(HTTPConnection(scope), counted)
            except FleetError as error:
                await error_response(error, scope=scope)(scope, receive, send)
            else:
                await self._app(scope, receive, send_and_record)
        except asyncio.CancelledError:
            # Only shutdown cancels a request, and the route has cancelled its job by now. Tell the caller why.
            if not has_responded:
                response = error_response(FleetError("unreachable", "The gateway is stopping."), scope=scope)
                await response(scope, receive, send)
        finally:
            counted.close()

    async def _authorize(self, connection: HTTPConnection, counted: ExitStack) -> AsyncServiceFleet:
        """The request counts as in progress until `counted` closes."""
        if _PUBLIC_PATHS.fullmatch(connection.scope["path"]):
            return self._client
        caller = self._authenticate(connection)
        add_log_fields(connection, key=caller.name)
        if is_call(connection.scope):
            counted.enter_context(self._calls.counting(caller))
        elif connection.scope["method"] == "GET":
            counted.enter_context(self._reads.counting(caller))
        client = self._client.acting_for(caller)
        route = f"{connection.scope.get('method')} {connection.scope['path']}"
        if caller.quotas.requests_per_minute and not _UNCOUNTED_ROUTES.fullmatch(route):
            await off_loop(client.blocking.count_request)
        return client

    def _authenticate(self, connection: HTTPConnection) -> Caller:
        if not self._callers_by_digest:
            if any(map(_FORWARDING_HEADERS.fullmatch, connection.headers)):
                raise FleetError(
                    "forbidden", "With no keys set, the gateway answers no proxy. Set gateway.keys."
                )
            if _is_from_this_machine(connection):
                return UNNAMED
            raise FleetError("forbidden", "With no keys set, only this machine's programs and page may call.")
        key = _key_of(connection)
        # Comparing digests, and always all of them, keeps the timing from revealing anything about a key.
        digest = key_digest(key)
        matches = [
            caller for known, caller in self._callers_by_digest.items() if hmac.compare_digest(digest, known)
        ]
        if not (key and matches):
            message = "Give one of the gateway's keys, as `Authorization: Bearer KEY` or the setting api_key."
            raise FleetError("invalid_api_key", message)
        return matches[0]


def offered_subprotocol(connection: HTTPConnection, *known: str) -> str | None:
    """The first of `known` that a WebSocket's client offers. A browser that offers any needs one to be accepted."""
    return next((name for name in known if name in connection.scope["subprotocols"]), None)


def _key_of(connection: HTTPConnection) -> bytes:
    scheme, _, credentials = connection.headers.get("authorization", "").partition(" ")
    scheme = scheme.lower()
    in_header = credentials.strip() if scheme in KEY_SCHEMES else connection.headers.get("x-api-key", "")
    if in_header:
        return in_header.encode("latin-1")
    if connection.scope["type"] == "websocket" and (key := _browser_key(connection)):
        return key.encode()
    # A program with no setting for a key, such as Bazarr, gives it as the password in the gateway's URL. This comes
    # last, since a proxy in front may ask for a password of its own.
    if scheme == "basic":
        with suppress(ValueError):
            return base64.b64decode(credentials).partition(b":")[2]
    return b""


def _browser_key(connection: HTTPConnection) -> str | None:
    """A browser can't set a WebSocket's headers, so its key comes in the query or as a subprotocol."""
    if "api_key" in connection.query_params:
        return connection.query_params["api_key"]
    subprotocols: list[str] = connection.scope["subprotocols"]
    for previous, subprotocol in itertools.pairwise(["", *subprotocols]):
        if previous in KEY_SCHEMES:
            return subprotocol
        if subprotocol.startswith(_KEY_SUBPROTOCOL_PREFIX):
            return subprotocol.removeprefix(_KEY_SUBPROTOCOL_PREFIX)
    return None


def _is_from_this_machine(connection: HTTPConnection) -> bool:
    """Whether a request is addressed to localhost, and was not sent by another site's page in a local browser.

    Such a page shows in Origin or Sec-Fetch-Site or, after DNS rebinding, in the Host header.
    """
    host = connection.headers.get("host", "localhost")
    origin = connection.headers.get("origin")
    try:
        if not is_loopback(urlsplit(f"//{host}").hostname or ""):
            return False
        if origin and urlsplit(origin).netloc != host:
            return False
    except ValueError:
        return False
    return connection.headers.get("sec-fetch-site", "none") in ("none", "same-origin")
