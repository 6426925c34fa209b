"""The application, and serving it."""

import asyncio
import logging
import socket
from collections import Counter
from contextlib import suppress
from importlib.metadata import version

import uvicorn
from fastapi import FastAPI
from starlette.routing import Route, WebSocketRoute, compile_path

from speechfleet.client.service import AsyncServiceFleet
from speechfleet.contract.settings import GatewaySettings
from speechfleet.gateway.access import MAX_CALLS, AccessMiddleware
from speechfleet.gateway.access_log import AccessLogMiddleware
from speechfleet.gateway.errors import Failure, handle_errors
from speechfleet.gateway.listening import address_of, listen
from speechfleet.gateway.native import account, dictation, jobs, monitoring, outputs, voices
from speechfleet.gateway.openai import chat, realtime, speech, transcription
from speechfleet.gateway.page import routes as page_files
from speechfleet.gateway.stalls import PING_SECONDS, StallMiddleware, WatchedWebSocket
from speechfleet.gateway.webhooks import deliver_for_ever
from speechfleet.host.open_files import allow_open_files

logger = logging.getLogger(__name__)

_CLOSING_SECONDS, _CANCELLING_SECONDS = 4, 2
_MAX_MESSAGE_BYTES = 16 * 2**20


class _Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn cancels the calls that outlast its patience, and gives them no time to cancel their jobs."""
        await super().shutdown(sockets)
        if self.server_state.tasks:
            await asyncio.wait(self.server_state.tasks, timeout=_CANCELLING_SECONDS)


def make_app(client: AsyncServiceFleet, settings: GatewaySettings) -> FastAPI:
    # FastAPI's own pages would load scripts from other sites.
    app = FastAPI(
        title="speechfleet",
        version=version("speechfleet"),
        docs_url=None,
        redoc_url=None,
        responses={"4XX": {"model": Failure}},
    )
    routers = [
        each.router
        for each in (
            transcription,
            speech,
            chat,
            voices,
            jobs,
            outputs,
            dictation,
            realtime,
            account,
            monitoring,
            page_files,
        )
    ]
    for router in routers:
        app.include_router(router)
    paths = [
        each.path for router in routers for each in router.routes if isinstance(each, Route | WebSocketRoute)
    ]
    app.state.routes, app.state.statuses = [(path, compile_path(path)[0]) for path in paths], Counter()
    handle_errors(app)
    app.add_middleware(StallMiddleware)
    app.add_middleware(AccessMiddleware, client=client, settings=settings)
    app.add_middleware(AccessLogMiddleware, statuses=app.state.statuses)
    return app


def serve(settings: GatewaySettings) -> None:
    settings.check_exposure()
    allow_open_files(16 * MAX_CALLS)
    with listen("The gateway", settings.host, settings.port) as listener, suppress(KeyboardInterrupt):
        asyncio.run(_run(settings, listener))


async def _run(settings: GatewaySettings, listener: socket.socket) -> None:
    async with AsyncServiceFleet() as client:
        webhooks = (
            asyncio.create_task(deliver_for_ever(client.blocking)) if settings.webhook_prefixes else None
        )
        # uvicorn's own access log would show each URL, which may hold a key or a prompt.
        config = uvicorn.Config(
            make_app(client, settings),
            log_config=None,
            access_log=False,
            server_header=False,
            lifespan="off",
            timeout_keep_alive=75,
            timeout_graceful_shutdown=_CLOSING_SECONDS,
            # A dictation that is far ahead of its text isn't read, and nor would its answers to pings be.
            ws_ping_timeout=None,
            ws_ping_interval=PING_SECONDS,
            ws=WatchedWebSocket,
            ws_max_size=_MAX_MESSAGE_BYTES,
        )
        logger.info("The gateway is at http://%s", address_of(listener))
        try:
            await _Server(config).serve([listener])
        finally:
            if webhooks:
                webhooks.cancel()
