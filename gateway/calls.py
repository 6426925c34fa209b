"""Sharing a gateway between keys, by bounding the requests that each has in progress."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from starlette.types import Scope

from speechfleet.contract.errors import FleetError
from speechfleet.contract.keys import Caller

#: The limit on WebSockets and POST requests, which may each hold an upload, a VAD or a job.
MAX_CALLS = 400
#: GET requests have a limit of their own, since they are cheap, and a full gateway must still show its jobs.
MAX_READS = 4_000
#: These POST requests only end work, so a full gateway still takes them.
_RELIEVING_PATHS = re.compile(r"/v1/jobs/(.+/)?cancel|/model/unload")


def is_call(scope: Scope) -> bool:
    if scope["type"] == "websocket":
        return True
    return scope["method"] == "POST" and not _RELIEVING_PATHS.fullmatch(scope["path"])


class CallCounter:
    """Refuses requests once `limit` are in progress, but only of keys that have at least an equal share of them."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._calls_by_key = Counter[str | None]()

    @contextmanager
    def counting(self, caller: Caller) -> Iterator[None]:
        calls = self._calls_by_key
        share = self._limit / len(calls.keys() | {caller.name})
        is_named_admin = caller.is_admin and caller.name
        if calls.total() >= self._limit and calls[caller.name] >= share and not is_named_admin:
            message = f"This gateway is full, and your key has {calls[caller.name]} calls in progress."
            raise FleetError("busy", f"{message} Try again later.")
        calls[caller.name] += 1
        try:
            yield
        finally:
            calls[caller.name] -= 1
            if not calls[caller.name]:
                del calls[caller.name]
