"""Sharing a gateway's calls between keys. A call is a request that may last, and may hold a connection to Redis."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from starlette.types import Scope

from speechfleet.contract.errors import FleetError
from speechfleet.contract.keys import Caller

MAX_CALLS = 400
#: These POST requests only end work, so a full gateway still takes them.
_RELIEVING_PATHS = re.compile(r"/v1/jobs/(.+/)?cancel|/model/unload")


def is_call(scope: Scope) -> bool:
    """Only WebSockets and POST requests are calls, so that a full gateway can still be inspected."""
    if scope["type"] == "websocket":
        return True
    return scope["method"] == "POST" and not _RELIEVING_PATHS.fullmatch(scope["path"])


class CallCounter:
    """Refuses calls once the gateway is full, but only of keys that have at least an equal share of `MAX_CALLS`."""

    def __init__(self) -> None:
        self._calls_by_key = Counter[str | None]()

    @contextmanager
    def counting(self, caller: Caller) -> Iterator[None]:
        calls = self._calls_by_key
        share = MAX_CALLS / len(calls.keys() | {caller.name})
        is_named_admin = caller.is_admin and caller.name
        if calls.total() >= MAX_CALLS and calls[caller.name] >= share and not is_named_admin:
            message = f"This gateway is full, and your key has {calls[caller.name]} calls in progress."
            raise FleetError("busy", f"{message} Try again later.")
        calls[caller.name] += 1
        try:
            yield
        finally:
            calls[caller.name] -= 1
            if not calls[caller.name]:
                del calls[caller.name]
