"""Noticing callers that have disconnected or stalled, so that their requests end and stop counting as in progress."""

import asyncio
from collections.abc import Awaitable
from typing import Any, NoReturn, TypeVar

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocket, WebSocketDisconnect
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from speechfleet.contract.errors import FleetError

T = TypeVar("T")

#: The longest wait for the next bytes of a request's body. The whole body has no time limit.
READ_TIMEOUT_SECONDS = 20
#: The longest wait for a caller to accept more of a response. It is long because a paused audio player accepts nothing.
WRITE_TIMEOUT_SECONDS = 600
#: WebSockets are pinged often, because a socket that isn't being read reveals a lost peer only when it is written to.
PING_INTERVAL_SECONDS = 3


async def until_disconnect(receive: Receive, work: Awaitable[T]) -> T:
    """Await `work`, and cancel it if the caller disconnects. The request's body must have been read."""

    async def wait_for_disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            continue

    task = asyncio.ensure_future(work)
    watcher = asyncio.create_task(wait_for_disconnect())
    try:
        await asyncio.wait([task, watcher], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        watcher.cancel()
        if task.cancel():
            await asyncio.wait([task])


class StallMiddleware:
    """Applies the read and write timeouts to HTTP requests."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_more_body = True

        async def receive_with_timeout() -> Message:
            nonlocal has_more_body
            try:
                async with asyncio.timeout(READ_TIMEOUT_SECONDS if has_more_body else None):
                    message = await receive()
            except TimeoutError:
                problem = f"The request's body stalled for {READ_TIMEOUT_SECONDS} s."
                raise FleetError("request_timeout", problem) from None
            has_more_body = message.get("more_body", False)
            return message

        async def send_with_timeout(message: Message) -> None:
            try:
                async with asyncio.timeout(WRITE_TIMEOUT_SECONDS):
                    await send(message)
            except TimeoutError:
                raise ClientDisconnect from None

        if scope["type"] == "http":
            await self._app(scope, receive_with_timeout, send_with_timeout)
        else:
            await self._app(scope, receive, send)


class WatchedWebSocket(WebSocketsSansIOProtocol):
    """uvicorn's WebSocket protocol, with an event that is set as soon as the connection is lost.

    ASGI's own disconnect message queues behind all the unread messages, which may be minutes of audio.
    """

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._lost = asyncio.Event()
        self.app_state = self.app_state | {"lost": self._lost}

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._lost.set()


async def raise_on_disconnect(socket: WebSocket) -> NoReturn:
    await socket.state.lost.wait()
    raise WebSocketDisconnect
