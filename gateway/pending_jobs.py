"""Sending a job from a route that waits for its result, and cancelling the job if the caller goes away."""

from collections.abc import AsyncGenerator, Awaitable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from starlette.requests import ClientDisconnect, Request

from speechfleet.client import AsyncJob
from speechfleet.contract.errors import FleetError
from speechfleet.contract.results import Result, all_warnings
from speechfleet.gateway.access_log import add_log_fields
from speechfleet.gateway.context import client_of
from speechfleet.gateway.disconnects import until_disconnect
from speechfleet.gateway.job_fields import JobDraft
from speechfleet.gateway.responses import StreamedResponse, job_headers
from speechfleet.gateway.retries import RetryTracker

T = TypeVar("T")


@dataclass(frozen=True)
class PendingJob:
    """A job that an HTTP request is waiting for."""

    request: Request
    draft: JobDraft
    job: AsyncJob[Any]

    @classmethod
    async def send(cls, request: Request, draft: JobDraft, audio: Any = None) -> Self:
        """Send the job, unless the request is a retry and can take over the job of its earlier attempt."""
        job = await RetryTracker.of(request).take_earlier_job()
        if job is None:
            sending = client_of(request).submit(draft.schema, draft.fields, draft.options, audio)
            job = await until_disconnect(request.receive, sending)
        add_log_fields(request, job_id=job.id, unit=draft.fields.get("unit") or draft.schema.default_unit)
        return cls(request, draft, job)

    async def result(self) -> Any:
        """The job's result, with a warning added for each field of the request that had no effect."""
        result = await self.wait_for(self.job.result())
        result.warnings += self.draft.ignored.warnings
        return result

    def headers(self, result: Result) -> dict[str, str]:
        return self.draft.ignored.headers | job_headers(self.job.id, all_warnings(result))

    async def stream(self, chunks: AsyncGenerator[bytes, None], media_type: str) -> StreamedResponse:
        """Wait for the first chunk before responding, so that a job that fails early gets its own HTTP status."""
        first = await self.wait_for(anext(chunks, b""))
        headers = job_headers(self.job.id) | self.draft.ignored.headers
        return StreamedResponse(first, chunks, media_type, headers, on_end=self._cancel)

    @property
    def _outlives_request(self) -> bool:
        """A caller that gave an idempotency key can come back for its job, so that job is never cancelled."""
        return self.draft.options.is_idempotent

    async def wait_for(self, work: Awaitable[T]) -> T:
        """Await work that follows the job. The job is cancelled if the work fails or the caller disconnects."""
        try:
            return await until_disconnect(self.request.receive, work)
        except BaseException as error:
            retries = RetryTracker.of(self.request)
            if isinstance(error, ClientDisconnect) and retries.caller_retries and not self._outlives_request:
                with suppress(FleetError):
                    await retries.keep_for_retry(self.job)
            else:
                await self._cancel()
            raise

    async def _cancel(self) -> None:
        if not self._outlives_request:
            with suppress(FleetError):
                await self.job.cancel()
