"""Letting a caller that hangs up and calls again find the job that it began.

OpenAI's clients give up after 600 s and send the same request again. So their jobs get a short while before they are
cancelled, and a request with the same key, route and content takes such a job over, at any gateway.
"""

import asyncio
import hashlib
import time
from contextlib import suppress
from functools import partial
from typing import Any

from starlette.requests import Request

from speechfleet.client import AsyncJob
from speechfleet.client.event_loop import off_loop
from speechfleet.client.service import AsyncServiceFleet
from speechfleet.contract.errors import FleetError

#: Where a call's scope has its client.
CLIENT = "speechfleet.client"

#: The header by which OpenAI's clients are known. They wait 0.5 s before a retry, and twice as long before each next.
_RETRY_COUNT = "x-stainless-retry-count"
_MAX_BACKOFF_SECONDS, _SPARE_SECONDS = 8, 3
_waiting = set[asyncio.Task[None]]()


class Retries:
    """One request. It does nothing for a caller that isn't known to retry."""

    def __init__(self, request: Request) -> None:
        self._client: AsyncServiceFleet = request.scope[CLIENT]
        count = request.headers.get(_RETRY_COUNT, "")
        self._count = int(count) if count.isdecimal() and len(count) < 3 else None
        caller = [request.headers.get(name) for name in ("authorization", "x-api-key")]
        self._digest = hashlib.sha256(repr((caller, request.url.path)).encode())
        self._began = self._read_at = time.monotonic()

    @classmethod
    def of(cls, request: Request) -> "Retries":
        retries: Retries = request.scope.get("retries") or request.scope.setdefault("retries", cls(request))
        return retries

    def note(self, content: bytes) -> None:
        """Take in what has just been read of the request."""
        if self._count is not None:
            self._digest.update(content)
            self._read_at = time.monotonic()

    async def earlier_job(self) -> AsyncJob[Any] | None:
        take = partial(self._client.blocking.take_abandoned, self._digest.hexdigest())
        with suppress(FleetError):
            if self._count is not None and (job_id := await off_loop(take)):
                job = await self._client.job(job_id)
                return None if (await job.info()).state == "cancelled" else job
        return None

    async def keep(self, job: AsyncJob[Any]) -> bool:
        """Leave the job running for a retry. False if none is expected."""
        if self._count is None:
            return False
        backoff = min(2**self._count / 2, _MAX_BACKOFF_SECONDS)
        # The retry has to send its file again.
        seconds = backoff + _SPARE_SECONDS + 2 * (self._read_at - self._began)
        await off_loop(partial(self._client.blocking.abandon, self._digest.hexdigest(), job.id, seconds))
        _waiting.add(task := asyncio.create_task(self._cancel_unless_taken(job, seconds)))
        task.add_done_callback(_waiting.discard)
        return True

    async def _cancel_unless_taken(self, job: AsyncJob[Any], seconds: float) -> None:
        await asyncio.sleep(seconds)
        with suppress(FleetError):
            take = partial(self._client.blocking.take_abandoned, self._digest.hexdigest(), job.id)
            if await off_loop(take):
                await job.cancel()
