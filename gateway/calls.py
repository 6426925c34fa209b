"""A call that waits for its job. If its caller hangs up and doesn't call again, the job is cancelled."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote

from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from speechfleet.client import AsyncJob
from speechfleet.client.event_loop import off_loop
from speechfleet.client.options import Options
from speechfleet.client.service import AsyncServiceFleet, ServiceFleet
from speechfleet.contract.errors import FleetError
from speechfleet.contract.keys import Caller
from speechfleet.contract.requests import Request as JobRequest
from speechfleet.contract.results import JobWarning
from speechfleet.contract.settings import GatewaySettings
from speechfleet.gateway.access_log import note
from speechfleet.gateway.errors import error_body
from speechfleet.gateway.retries import CLIENT, Retries
from speechfleet.store.fleet.config import FleetConfig

T = TypeVar("T")


def client_of(call: HTTPConnection) -> AsyncServiceFleet:
    """It has only the rights of the call's key."""
    client: AsyncServiceFleet = call.scope[CLIENT]
    return client


def fleet_of(call: HTTPConnection) -> ServiceFleet:
    """The blocking client. Call it through `off_loop`."""
    return client_of(call).blocking


def caller_of(call: HTTPConnection) -> Caller:
    return fleet_of(call).caller


async def find_job(call: HTTPConnection, text: str) -> str:
    """The id of the caller's job that `text` names. Every route on a job passes here, or through `Fleet.job`."""
    note(call, job_id=(job_id := await off_loop(partial(fleet_of(call).transport.find, text))))
    return job_id


def settings_of(call: HTTPConnection) -> GatewaySettings:
    return fleet_of(call).settings.gateway


async def config_of(call: HTTPConnection) -> FleetConfig:
    return await off_loop(fleet_of(call).transport.fleet_config)


async def until_disconnect(receive: Receive, work: Awaitable[T]) -> T:
    """Await `work`, and cancel it if the caller disconnects. The request's body must have been read."""

    async def hang_up() -> None:
        while (await receive())["type"] != "http.disconnect":
            continue

    task, watch = asyncio.ensure_future(work), asyncio.create_task(hang_up())
    try:
        await asyncio.wait([task, watch], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        watch.cancel()
        if task.cancel():
            await asyncio.wait([task])


@dataclass(frozen=True)
class Call:
    """A request and the job that it waits for."""

    request: Request
    job: AsyncJob[Any]
    #: With an idempotency key, the caller can come back for the job, so it is never cancelled.
    is_kept: bool

    @classmethod
    async def send(
        cls,
        request: Request,
        kind: type[JobRequest],
        fields: Mapping[str, Any],
        options: Options,
        audio: Any = None,
    ) -> "Call":
        """Send the request's job, unless the request is a retry whose job is still there."""
        job = await Retries.of(request).earlier_job() or await until_disconnect(
            request.receive, client_of(request).submit(kind, fields, options, audio)
        )
        note(request, job_id=job.id, unit=fields.get("unit") or kind.default_unit)
        return cls(request, job, options.can_be_found_again)

    async def awaiting(self, work: Awaitable[T]) -> T:
        try:
            return await until_disconnect(self.request.receive, work)
        except BaseException as error:
            with suppress(FleetError):
                may_return = isinstance(error, ClientDisconnect) and not self.is_kept
                if not (may_return and await Retries.of(self.request).keep(self.job)):
                    await self._abandon()
            raise

    async def stream(
        self, chunks: AsyncGenerator[bytes, None], media_type: str, headers: Mapping[str, str]
    ) -> "StreamedResponse":
        """Wait for the first chunk before answering, so that a job that fails early gets its own HTTP status."""
        first = await self.awaiting(anext(chunks, b""))
        return StreamedResponse(
            first, chunks, media_type, {**headers_of(self.job.id), **headers}, on_end=self._abandon
        )

    async def _abandon(self) -> None:
        with suppress(FleetError):
            if not self.is_kept:
                await self.job.cancel()


def headers_of(job_id: str, warnings: Sequence[JobWarning] = ()) -> dict[str, str]:
    codes = ",".join(dict.fromkeys(each.code for each in warnings))
    # A bare producer's id may be any text.
    return {"X-Request-Id": quote(job_id)} | ({"X-Speechfleet-Warnings": codes} if codes else {})


class StreamedResponse(Response):
    """A failure on the way breaks the connection, so that no caller takes the part for the whole."""

    def __init__(
        self,
        first: bytes,
        rest: AsyncGenerator[bytes, None],
        media_type: str,
        headers: Mapping[str, str],
        status: int = 200,
        on_end: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self.status_code, self.media_type, self.background = status, media_type, None
        self.init_headers({**headers, "X-Accel-Buffering": "no"})
        self._on_end, self._first, self._rest = on_end, first, rest

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_body() -> None:
            await send(
                {"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers}
            )
            await send({"type": "http.response.body", "body": self._first, "more_body": True})
            async for chunk in self._rest:
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await send({"type": "http.response.body"})

        try:
            async with aclosing(self._rest):
                with suppress(ClientDisconnect, FleetError):
                    await until_disconnect(receive, send_body())
        finally:
            if self._on_end:
                await self._on_end()


async def as_events(events: AsyncIterator[Mapping[str, Any]]) -> AsyncGenerator[bytes, None]:
    """Server-sent events. Once they have begun, a failure is one of them."""
    has_begun = False
    try:
        async for event in events:
            has_begun = True
            yield _event(event)
    except FleetError as error:
        if not has_begun:
            raise
        yield _event({"type": "error", **error_body(error)})


def _event(event: Mapping[str, Any]) -> bytes:
    return f"data: {json.dumps(event)}\n\n".encode()
