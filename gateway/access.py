"""Access control: who calls, and whether they may now. It goes by the headers, before any of the body is read."""

import asyncio
import hmac
import re
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from speechfleet.client.event_loop import off_loop
from speechfleet.client.service import AsyncServiceFleet
from speechfleet.contract.errors import FleetError
from speechfleet.contract.keys import UNNAMED, Caller, key_digest
from speechfleet.contract.names import is_loopback
from speechfleet.contract.settings import GatewaySettings
from speechfleet.gateway.access_log import note
from speechfleet.gateway.calls import caller_of
from speechfleet.gateway.errors import error_response
from speechfleet.gateway.retries import CLIENT

#: The paths that need no key, since they show none of the fleet's data.
_OPEN = re.compile(r"/(page\.js|page\.css|page/[\w.]+|healthz|readyz)?")
#: How OpenAI's clients in a browser give their key.
_KEY_PROTOCOL = "openai-insecure-api-key."
#: Each call in progress may hold a connection to Redis.
MAX_CALLS = 400
#: Following or ending what a key has begun doesn't count against its requests a minute.
_UNCOUNTED = re.compile(
    r"(GET|DELETE) /v1/jobs/.+|POST /v1/jobs/(.+/)?cancel|GET /v1/progress|(PUT|DELETE) /v1/holds/.+"
)


async def require_admin(call: HTTPConnection) -> None:
    if not (caller := caller_of(call)).is_admin:
        raise FleetError("forbidden", f"This needs an admin's key, and {caller.name} is none.")


class AccessMiddleware:
    """It gives each call a client that has only its key's rights."""

    def __init__(self, app: ASGIApp, client: AsyncServiceFleet, settings: GatewaySettings) -> None:
        self._app, self._client, self._callers = app, client, settings.callers
        self._calls = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_answered = False

        async def noting(message: Message) -> None:
            nonlocal has_answered
            has_answered = True
            await send(message)

        # Only these can wait for a worker. An operator must still see a gateway that is full.
        is_call = scope.get("method") in ("POST", None)
        self._calls += is_call
        try:
            try:
                scope[CLIENT] = await self._admit(HTTPConnection(scope), is_call=is_call)
            except FleetError as error:
                return await error_response(error)(scope, receive, send)
            return await self._app(scope, receive, noting)
        except asyncio.CancelledError:
            # Only a server that is stopping does this. The call has cancelled its job on the way here.
            if not has_answered:
                await error_response(FleetError("unreachable", "The gateway is stopping."))(
                    scope, receive, send
                )
        finally:
            self._calls -= is_call

    async def _admit(self, call: HTTPConnection, *, is_call: bool) -> AsyncServiceFleet:
        if _OPEN.fullmatch(call.scope["path"]):
            return self._client
        caller = self._identify(call)
        note(call, key=caller.name)
        if is_call and self._calls > MAX_CALLS:
            raise FleetError("busy", f"This gateway has {MAX_CALLS} calls in progress. Try again later.")
        client = self._client.acting_for(caller)
        route = f"{call.scope.get('method')} {call.scope['path']}"
        if caller.quotas.requests_per_minute and not _UNCOUNTED.fullmatch(route):
            await off_loop(client.blocking.count_request)
        return client

    def _identify(self, call: HTTPConnection) -> Caller:
        if not self._callers:
            if _is_from_this_machine(call):
                return UNNAMED
            raise FleetError("forbidden", "With no keys set, only this machine's programs and page may call.")
        scheme, _, token = call.headers.get("authorization", "").partition(" ")
        given = (token.strip() if scheme.lower() == "bearer" else call.headers.get("x-api-key", "")).encode(
            "latin-1"
        )
        if not given and call.scope["type"] == "websocket":
            # A browser can't give a WebSocket headers.
            offered = (each for each in call.scope["subprotocols"] if each.startswith(_KEY_PROTOCOL))
            given = call.query_params.get("api_key", next(offered, "").removeprefix(_KEY_PROTOCOL)).encode()
        # Digests have one length, and every key is compared.
        digest = key_digest(given)
        found = [caller for known, caller in self._callers.items() if hmac.compare_digest(digest, known)]
        if not (given and found):
            message = "Give one of the gateway's keys, as `Authorization: Bearer KEY` or the setting api_key."
            raise FleetError("invalid_api_key", message)
        return found[0]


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
