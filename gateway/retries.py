"""Letting a client that times out and retries take over the job of its earlier attempt.

OpenAI's clients give up after 600 s and resend the request. Their jobs therefore get a grace period before they are
cancelled, in which a request with the same key, route and content takes the job over, at any gateway.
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
from speechfleet.contract.errors import FleetError
from speechfleet.gateway.context import client_of

#: OpenAI's clients send this header with every attempt, which is how the gateway knows that they retry.
_RETRY_COUNT_HEADER = "x-stainless-retry-count"
#: The backoff of OpenAI's clients starts at 0.5 s and doubles up to this limit.
_MAX_BACKOFF_SECONDS = 8
_GRACE_MARGIN_SECONDS = 3
_TRACKER_IN_SCOPE = "speechfleet.retry_tracker"
#: asyncio keeps only weak references to tasks, so the timers of grace periods are kept here.
_grace_timers = set[asyncio.Task[None]]()


class RetryTracker:
    """Hashes one request as its body is read, so that a retry of the request can be matched to its job."""

    def __init__(self, request: Request) -> None:
        self._client = client_of(request)
        count = request.headers.get(_RETRY_COUNT_HEADER, "")
        self.caller_retries = count.isdecimal() and len(count) < 3
        self._retry_count = int(count) if self.caller_retries else 0
        credentials = [request.headers.get(name) for name in ("authorization", "x-api-key")]
        self._digest = hashlib.sha256(repr((credentials, request.url.path, request.url.query)).encode())
        self._started = time.monotonic()
        self._upload_seconds = 0.0

    @classmethod
    def of(cls, request: Request) -> "RetryTracker":
        if _TRACKER_IN_SCOPE not in request.scope:
            request.scope[_TRACKER_IN_SCOPE] = cls(request)
        tracker: RetryTracker = request.scope[_TRACKER_IN_SCOPE]
        return tracker

    def add_content(self, content: bytes) -> None:
        if self.caller_retries:
            self._digest.update(content)
            self._upload_seconds = time.monotonic() - self._started

    async def take_earlier_job(self) -> AsyncJob[Any] | None:
        if not self.caller_retries:
            return None
        with suppress(FleetError):
            job_id = await off_loop(partial(self._client.blocking.take_abandoned, self._digest.hexdigest()))
            if job_id:
                job = await self._client.job(job_id)
                if (await job.info()).state != "cancelled":
                    return job
        return None

    async def keep_for_retry(self, job: AsyncJob[Any]) -> None:
        """Leave the job running for a grace period, and then cancel it unless a retry has taken it over."""
        backoff = min(2**self._retry_count / 2, _MAX_BACKOFF_SECONDS)
        # A retry is recognised only once it has uploaded its file again, so the grace period allows for that upload.
        grace = backoff + _GRACE_MARGIN_SECONDS + 2 * self._upload_seconds
        await off_loop(partial(self._client.blocking.abandon, self._digest.hexdigest(), job.id, grace))
        timer = asyncio.create_task(self._cancel_unless_taken(job, grace))
        _grace_timers.add(timer)
        timer.add_done_callback(_grace_timers.discard)

    async def _cancel_unless_taken(self, job: AsyncJob[Any], seconds: float) -> None:
        await asyncio.sleep(seconds)
        with suppress(FleetError):
            take = partial(self._client.blocking.take_abandoned, self._digest.hexdigest(), job.id)
            if await off_loop(take):
                await job.cancel()
