"""Serving Wyoming over TCP."""

import asyncio
import logging
import signal
import socket
from contextlib import suppress
from typing import cast

import uvloop
from wyoming.event import Event, async_read_event

from speechfleet.client.event_loop import off_loop
from speechfleet.client.options import AUDIO_PLACEHOLDER
from speechfleet.client.service import AsyncServiceFleet
from speechfleet.contract.names import is_loopback
from speechfleet.contract.requests import TranscribeRequest
from speechfleet.gateway.listening import address_of, listen
from speechfleet.gateway.wyoming.handler import WyomingDefaults, WyomingHandler
from speechfleet.host.open_files import allow_open_files

logger = logging.getLogger(__name__)

_MAX_CONNECTIONS = 400
_MAX_EVENT_BYTES = 16 * 2**20
#: A connection is read ahead of its handler, to notice a client that disconnects while it waits for an answer.
_READ_AHEAD_EVENTS = 8
#: After an error, the server discards a client's input for up to this long before it closes the connection.
_LINGER_SECONDS = 60


class _BoundedReader:
    """A reader that limits an event's size. The wyoming library would read as many bytes as a header claims."""

    def __init__(self, reader: asyncio.StreamReader) -> None:
        self._reader = reader
        self.readline = reader.readline

    async def readexactly(self, count: int) -> bytes:
        if count > _MAX_EVENT_BYTES:
            raise ValueError("an event is too large")
        return await self._reader.readexactly(count)


def serve(host: str, port: int, unit: str | None, voice: str | None) -> None:
    allow_open_files(16 * _MAX_CONNECTIONS)
    with listen("Wyoming", host, port) as listener, suppress(KeyboardInterrupt):
        if not is_loopback(host):
            logger.warning("Wyoming has no keys, so whoever can reach %s can use the fleet.", host)
        uvloop.run(_run(listener, unit, voice))


async def _run(listener: socket.socket, unit: str | None, voice: str | None) -> None:
    connections: set[asyncio.Task[None]] = set()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(connections) >= _MAX_CONNECTIONS:
            writer.close()
            return
        task = asyncio.create_task(_serve_connection(client, defaults, reader, writer))
        connections.add(task)
        task.add_done_callback(connections.discard)

    async with AsyncServiceFleet() as client:
        fleet_config = await off_loop(client.blocking.transport.fleet_config)
        request = TranscribeRequest.parse({"audio": AUDIO_PLACEHOLDER, "unit": unit})
        defaults = WyomingDefaults(fleet_config.unit_for(request), voice)
        stopping = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
        server = await asyncio.start_server(accept, sock=listener)
        logger.info("Wyoming is at tcp://%s", address_of(listener))
        try:
            await stopping.wait()
        finally:
            server.close()
            for task in connections:
                task.cancel()
            await asyncio.gather(*connections, return_exceptions=True)


async def _serve_connection(
    client: AsyncServiceFleet,
    defaults: WyomingDefaults,
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
) -> None:
    """Serve one client. If it disconnects or sends anything but an event, its job is cancelled."""
    events = asyncio.Queue[Event](_READ_AHEAD_EVENTS)
    bounded_reader = cast(asyncio.StreamReader, _BoundedReader(reader))

    async def read() -> None:
        with suppress(EOFError, ConnectionError, LookupError, TypeError, AttributeError, RecursionError):
            while event := await async_read_event(bounded_reader):
                await events.put(event)

    reading = asyncio.create_task(read())
    answering = asyncio.create_task(WyomingHandler(client, defaults, events.get, writer).run())
    try:
        await asyncio.wait([reading, answering], return_when=asyncio.FIRST_COMPLETED)
        if answering.done():
            reading.cancel()
            await asyncio.wait([reading])
            with suppress(ConnectionError, TimeoutError):
                answering.result()
                # The client's remaining input is read and discarded. Closing with bytes unread would reset the
                # connection, and the client might never see its error.
                writer.write_eof()
                async with asyncio.timeout(_LINGER_SECONDS):
                    while await reader.read(2**16):
                        continue
    finally:
        reading.cancel()
        answering.cancel()
        await asyncio.wait([reading, answering])
        writer.close()
