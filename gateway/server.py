"""Running the application under uvicorn, with webhook delivery beside it."""

import asyncio
import logging
import socket
import ssl
from contextlib import suppress

import uvicorn
import uvloop

from speechfleet.client.service import AsyncServiceFleet
from speechfleet.contract.settings import GatewaySettings
from speechfleet.gateway.app import WEBHOOK_FORMATS, make_app
from speechfleet.gateway.calls import MAX_CALLS, MAX_READS
from speechfleet.gateway.disconnects import PING_INTERVAL_SECONDS, WatchedWebSocket
from speechfleet.gateway.listening import address_of, listen
from speechfleet.gateway.processes import serve_in_processes
from speechfleet.gateway.status_counts import StatusCounts
from speechfleet.gateway.webhooks import deliver_webhooks
from speechfleet.host.open_files import allow_open_files
from speechfleet.host.tls import server_context

logger = logging.getLogger(__name__)

#: At shutdown, requests in progress get this long to finish before they are cancelled.
_SHUTDOWN_GRACE_SECONDS = 4
#: A request that shutdown has cancelled gets this long to cancel its job.
_CANCEL_TIMEOUT_SECONDS = 2
_MAX_WEBSOCKET_MESSAGE_BYTES = 16 * 2**20


class _Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Wait for the requests that uvicorn cancelled at shutdown to cancel their jobs, which uvicorn doesn't do."""
        await super().shutdown(sockets)
        if self.server_state.tasks:
            await asyncio.wait(self.server_state.tasks, timeout=_CANCEL_TIMEOUT_SECONDS)


def serve(settings: GatewaySettings) -> None:
    settings.check_exposure()
    tls = server_context(settings)
    allow_open_files(16 * MAX_CALLS + 4 * MAX_READS)
    status_counts = StatusCounts(settings.processes)

    def run_process(listener: socket.socket, number: int) -> None:
        uvloop.run(_run(settings, listener, tls, status_counts.for_process(number)))

    with suppress(KeyboardInterrupt):
        if settings.processes > 1:
            serve_in_processes("The gateway", settings.host, settings.port, settings.processes, run_process)
        else:
            with listen("The gateway", settings.host, settings.port) as listener:
                run_process(listener, 0)


async def _run(
    settings: GatewaySettings,
    listener: socket.socket,
    tls: ssl.SSLContext | None,
    status_counts: StatusCounts,
) -> None:
    async with AsyncServiceFleet() as client:
        webhooks = None
        if settings.sends_webhooks:
            webhooks = asyncio.create_task(deliver_webhooks(client.blocking, WEBHOOK_FORMATS))
        config = uvicorn.Config(
            make_app(client, settings, status_counts),
            ssl_context_factory=(lambda *_: tls) if tls else None,
            log_config=None,
            # uvicorn's own access log would show each URL, which may hold a key or a prompt.
            access_log=False,
            server_header=False,
            lifespan="off",
            timeout_keep_alive=75,
            timeout_graceful_shutdown=_SHUTDOWN_GRACE_SECONDS,
            # Pings have no timeout: under backpressure a WebSocket isn't read, so a healthy client's pongs go unseen.
            ws_ping_timeout=None,
            ws_ping_interval=PING_INTERVAL_SECONDS,
            ws=WatchedWebSocket,
            # Audio hardly compresses, and deflating 50 messages a second about doubles a client's CPU time.
            ws_per_message_deflate=False,
            ws_max_size=_MAX_WEBSOCKET_MESSAGE_BYTES,
        )
        logger.info("The gateway is at %s://%s", "https" if tls else "http", address_of(listener))
        try:
            await _Server(config).serve([listener])
        finally:
            if webhooks:
                webhooks.cancel()
