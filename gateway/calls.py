"""A call that waits for its job. If its caller hangs up and doesn't call again, the job is cancelled."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing, suppress
from typing import Any, TypeVar
from urllib.parse import quote

from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from speechfleet.client import AsyncJob
from speechfleet.client.event_loop import off_loop
from speechfleet.client.service import AsyncServiceFleet, ServiceFleet
from speechfleet.contract.errors import FleetError
from speechfleet.contract.results import Result
from speechfleet.contract.settings import GatewaySettings
from speechfleet.gateway.errors import error_body
from speechfleet.gateway.retries import Retries
from speechfleet.store.fleet.config import FleetConfig

T = TypeVar("T")
Outcome = TypeVar("Outcome", bound=Result)


def client_of(call: HTTPConnection) -> AsyncServiceFleet:
    client: AsyncServiceFleet = call.app.state.client
    return client


def fleet_of(call: HTTPConnection) -> ServiceFleet:
    """The blocking client. Call it through `off_loop`."""
    return client_of(call).blocking


def settings_of(call: HTTPConnection) -> GatewaySettings:
    return fleet_of(call).settings.gateway


async def config_of(call: HTTPConnection) -> FleetConfig:
    return await off_loop(fleet_of(call).fleet_config)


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


async def abandon(job: AsyncJob[Any]) -> None:
    with suppress(FleetError):
        await job.cancel()


async def send_job(request: Request, send: Callable[[], Awaitable[AsyncJob[Outcome]]]) -> AsyncJob[Outcome]:
    """Send the request's job, unless the request is a retry whose job is still there."""
    return await Retries.of(request).earlier_job() or await until_disconnect(request.receive, send())


async def awaiting(request: Request, job: AsyncJob[Any], work: Awaitable[T]) -> T:
    try:
        return await until_disconnect(request.receive, work)
    except BaseException as error:
        with suppress(FleetError):
            if not (isinstance(error, ClientDisconnect) and await Retries.of(request).keep(job)):
                await job.cancel()
        raise


def headers_of(job: AsyncJob[Any], result: Result | None = None) -> dict[str, str]:
    codes = ",".join(dict.fromkeys(each.code for each in result.warnings)) if result else ""
    # A bare producer's id may be any text.
    return {"X-Request-Id": quote(job.id)} | ({"X-Speechfleet-Warnings": codes} if codes else {})


class StreamedResponse(Response):
    """A failure on the way breaks the connection, so that no caller takes the part for the whole."""

    def __init__(
        self,
        job: AsyncJob[Any],
        first: bytes,
        rest: AsyncGenerator[bytes, None],
        media_type: str,
        headers: Mapping[str, str],
    ) -> None:
        self.status_code, self.media_type, self.background = 200, media_type, None
        self.init_headers({**headers, "X-Accel-Buffering": "no"})
        self._job, self._first, self._rest = job, first, rest

    @classmethod
    async def begin(
        cls, request: Request, job: AsyncJob[Any], chunks: AsyncGenerator[bytes, None], media_type: str
    ) -> "StreamedResponse":
        """Wait for the first chunk before answering, so that a job that fails early gets its own HTTP status."""
        return cls(job, await awaiting(request, job, anext(chunks, b"")), chunks, media_type, headers_of(job))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_body() -> None:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await send({"type": "http.response.body", "body": self._first, "more_body": True})
            async for chunk in self._rest:
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await send({"type": "http.response.body"})

        try:
            async with aclosing(self._rest):
                with suppress(ClientDisconnect, FleetError):
                    await until_disconnect(receive, send_body())
        finally:
            await abandon(self._job)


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
