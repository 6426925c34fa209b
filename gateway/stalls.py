"""Ending the calls whose peers have stalled or gone, so that they don't keep a place among the calls in progress."""

import asyncio
from typing import Any, NoReturn

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocket, WebSocketDisconnect
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from speechfleet.contract.errors import FleetError

#: The longest wait for a body's next bytes. A body may take any time in all.
BODY_SECONDS = 20
#: The longest wait for a caller to take more of an answer. A player that is paused takes none.
ANSWER_SECONDS = 600
#: A socket that is not being read shows that its peer has gone only when something is written to it.
PING_SECONDS = 3


class StallMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_more = True

        async def receive_in_time() -> Message:
            nonlocal has_more
            try:
                async with asyncio.timeout(BODY_SECONDS if has_more else None):
                    message = await receive()
            except TimeoutError:
                raise FleetError(
                    "request_timeout", f"The request's body stalled for {BODY_SECONDS} s."
                ) from None
            has_more = message.get("more_body", False)
            return message

        async def send_in_time(message: Message) -> None:
            try:
                async with asyncio.timeout(ANSWER_SECONDS):
                    await send(message)
            except TimeoutError:
                raise ClientDisconnect from None

        await self._app(
            scope, *((receive_in_time, send_in_time) if scope["type"] == "http" else (receive, send))
        )


class WatchedWebSocket(WebSocketsSansIOProtocol):
    """ASGI tells of a lost connection only behind the messages that are still unread. This tells at once."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._lost = asyncio.Event()
        self.app_state = self.app_state | {"lost": self._lost}

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._lost.set()


async def raise_when_lost(socket: WebSocket) -> NoReturn:
    await socket.state.lost.wait()
    raise WebSocketDisconnect
