"""What every answer gets: the gateway's own headers, a count of its status, and a line in the log."""

import logging
import time
from collections import Counter
from importlib.metadata import version

from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from speechfleet.scheduler.logs import with_fields

logger = logging.getLogger(__name__)

#: By this a client tells the gateway's answers from a proxy's.
VERSION_HEADER = {"X-Speechfleet-Version": version("speechfleet")}
_HEADERS = [
    (name.lower().encode(), value.encode())
    for name, value in (
        VERSION_HEADER | {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}
    ).items()
]
_NOTES = "speechfleet.notes"
_PROBES = ("/healthz", "/readyz")


def note(call: HTTPConnection, **fields: str | None) -> None:
    """Add to the call's line in the log."""
    call.scope[_NOTES].update(fields)


class AccessLogMiddleware:
    def __init__(self, app: ASGIApp, statuses: Counter[int]) -> None:
        self._app, self._statuses = app, statuses

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, status = time.monotonic(), 500
        notes = scope[_NOTES] = {}

        async def answer(message: Message) -> None:
            nonlocal status
            if message["type"].endswith("http.response.start"):
                self._statuses[status := message["status"]] += 1
                message["headers"] = [*message["headers"], *_HEADERS]
            elif message["type"].startswith("websocket.") and status == 500:
                status = 101 if message["type"] == "websocket.accept" else 403
            await send(message)

        try:
            await self._app(scope, receive, answer)
        finally:
            # The route and not the path, which may hold a voice's name, or its query, which may hold a key or a prompt.
            method, route = (
                scope.get("method", "WS"),
                getattr(scope.get("route"), "path", None) or _route_of(scope),
            )
            line = {
                "method": method,
                "route": route,
                "status": status,
                "seconds": round(time.monotonic() - began, 4),
            }
            line |= {"client": (scope.get("client") or [None])[0], **notes}
            about = "".join(
                f", {name} {notes[name]}" for name in ("key", "unit", "job_id") if notes.get(name)
            )
            level = logging.DEBUG if route in _PROBES and status == 200 else logging.INFO
            logger.log(
                level,
                "%s %s %d in %.3f s%s",
                method,
                route,
                status,
                line["seconds"],
                about,
                extra=with_fields(**line),
            )


def _route_of(scope: Scope) -> str:
    """For a call that was refused before it was routed."""
    paths = scope["app"].state.routes
    return next((path for path, pattern in paths if pattern.match(scope["path"])), "(no route)")
