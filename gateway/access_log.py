"""The outermost middleware: it logs each request, counts its status, and adds the headers that every response has."""

import logging
import re
import time
from collections.abc import Mapping
from importlib.metadata import version

from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from speechfleet.gateway.status_counts import StatusCounts
from speechfleet.scheduler.logs import with_fields

logger = logging.getLogger(__name__)

#: The header by which the fleet's client tells the gateway's responses from a proxy's error pages.
VERSION_HEADER = {"X-Speechfleet-Version": version("speechfleet")}
_HEADERS = VERSION_HEADER | {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}
_RAW_HEADERS = [(name.lower().encode(), value.encode()) for name, value in _HEADERS.items()]
_LOG_FIELDS_IN_SCOPE = "speechfleet.log_fields"
_HEALTH_CHECKS = ("/healthz", "/readyz")


def add_log_fields(connection: HTTPConnection, **fields: str | None) -> None:
    """Add fields, such as `job_id` or `unit`, to the request's line in the access log."""
    connection.scope[_LOG_FIELDS_IN_SCOPE].update(fields)


class AccessLogMiddleware:
    def __init__(
        self, app: ASGIApp, route_patterns: Mapping[str, re.Pattern[str]], status_counts: StatusCounts
    ) -> None:
        self._app = app
        self._route_patterns = route_patterns
        self._status_counts = status_counts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.monotonic()
        status = 500
        scope[_LOG_FIELDS_IN_SCOPE] = {}

        async def send_and_record(message: Message) -> None:
            nonlocal status
            if message["type"].endswith("http.response.start"):
                status = message["status"]
                self._status_counts.add(status)
                message["headers"] = [*message["headers"], *_RAW_HEADERS]
            elif message["type"].startswith("websocket.") and status == 500:
                status = 101 if message["type"] == "websocket.accept" else 403
            await send(message)

        try:
            await self._app(scope, receive, send_and_record)
        finally:
            self._log(scope, status, round(time.monotonic() - started, 4))

    def _log(self, scope: Scope, status: int, seconds: float) -> None:
        method = scope.get("method", "WS")
        route = self._route_of(scope)
        address = scope["client"][0] if scope.get("client") else None
        added = scope[_LOG_FIELDS_IN_SCOPE]
        details = "".join(f", {name} {added[name]}" for name in ("key", "unit", "job_id") if added.get(name))
        level = logging.DEBUG if route in _HEALTH_CHECKS and status == 200 else logging.INFO
        fields = with_fields(
            method=method, route=route, status=status, seconds=seconds, client=address, **added
        )
        logger.log(level, "%s %s %d in %.3f s%s", method, route, status, seconds, details, extra=fields)

    def _route_of(self, scope: Scope) -> str:
        """The route's template. The URL itself is never logged, since it may hold a voice's name, a key or a prompt."""
        if template := getattr(scope.get("route"), "path", None):
            return str(template)
        # A request that access control refused never reached the router, so its path is matched to a route here.
        for template, pattern in self._route_patterns.items():
            if pattern.match(scope["path"]):
                return template
        return "(no route)"
