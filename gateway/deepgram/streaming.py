"""Deepgram's route for live audio, over a WebSocket."""

import hashlib
import json
import uuid
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from starlette.types import Message

from speechfleet.contract.errors import FleetError
from speechfleet.gateway.access import KEY_SCHEMES, offered_subprotocol
from speechfleet.gateway.access_log import add_log_fields
from speechfleet.gateway.context import blocking_client_of, client_of
from speechfleet.gateway.deepgram.alternatives import current_time, warnings_json
from speechfleet.gateway.deepgram.errors import error_message
from speechfleet.gateway.deepgram.stream_audio import UNREADABLE_STREAM, StreamDecoder
from speechfleet.gateway.deepgram.stream_channel import StreamChannel, StreamQuery
from speechfleet.gateway.disconnects import raise_on_disconnect
from speechfleet.gateway.errors import closing_on_error, invalid_request
from speechfleet.gateway.job_fields import IgnoredFields
from speechfleet.gateway.live.endpointing import TurnRules
from speechfleet.gateway.live.session import LiveSession
from speechfleet.gateway.live.session_quota import counted_session
from speechfleet.gateway.live.settings import LiveSettings
from speechfleet.gateway.raw_audio import MIN_SAMPLE_RATE
from speechfleet.gateway.redaction_guard import refuse_stray_redaction

router = APIRouter()

#: The fleet's own fields and options that the query may have too.
_JOB_FIELDS = ("prompt", "translate", "priority")
#: Deepgram's default is 10 ms, but its model hears across pauses. Here each utterance is transcribed alone, and
#: such a pause would cut sentences into pieces with many more errors.
_DEFAULT_PAUSE_MS, _MIN_PAUSE_MS = 600, 300


@router.websocket("/v1/listen")
async def listen(socket: WebSocket) -> None:
    """An error up to the handshake is an HTTP response, which Deepgram's clients know not to retry."""
    stream = _Stream(socket, StreamQuery.of(socket))
    async with AsyncExitStack() as counted:
        for _ in stream.channels:
            await counted.enter_async_context(counted_session(blocking_client_of(socket)))
        await stream.open()
        async with closing_on_error(socket, lambda error: socket.send_json(error_message(error))):
            await stream.run()
            # The sessions stop counting first, so that a client may open its next as soon as this one is closed.
            await counted.aclose()
            await stream.close()


class _Stream:
    def __init__(self, socket: WebSocket, query: StreamQuery) -> None:
        self._socket = socket
        self._query = query
        self._id = str(uuid.uuid4())
        self._created = current_time()
        self._digest = hashlib.sha256()
        self._ignored = IgnoredFields()
        self._decoder = StreamDecoder(query.raw_format, query.channels if query.multichannel else None)
        count = query.channels if query.multichannel else 1
        self.channels = [
            StreamChannel(
                client_of(socket), socket.send_json, query, self._ignored, self._id, (number, count)
            )
            for number in range(count)
        ]
        self._sessions = [channel.session for channel in self.channels]

    async def open(self) -> None:
        query = self._query
        if query.encoding and not query.raw_format:
            raise invalid_request(UNREADABLE_STREAM)
        draft = await query.draft(self._socket, {}, _JOB_FIELDS, self._ignored, "high")
        rules = TurnRules(self._pause_ms() / 1000)
        # Without a `sample_rate`, the stream's WAV header gives it.
        sample_rate = query.sample_rate or MIN_SAMPLE_RATE
        settings = LiveSettings(draft.fields, draft.options, sample_rate, rules, query.interim_results)
        if query.interim_results and not settings.emits_partials:
            self._ignored.add("interim_results", "one could show the start of what redact is to remove.")
        await self._configure(settings)
        add_log_fields(self._socket, unit=self._sessions[0].unit)
        headers = {"dg-request-id": self._id} | self._ignored.headers
        await self._socket.accept(
            offered_subprotocol(self._socket, *KEY_SCHEMES),
            [(name.encode(), value.encode()) for name, value in headers.items()],
        )

    async def run(self) -> None:
        """Transcribe until the client has sent `CloseStream`, and has been sent its last results."""
        await self._run_sessions(self._sessions, self._socket.receive)

    async def close(self) -> None:
        await self._socket.send_json(
            {
                "type": "Metadata",
                "transaction_key": "deprecated",
                "request_id": self._id,
                "sha256": self._digest.hexdigest(),
                "created": self._created,
                "duration": round(self._decoder.seconds, 3),
                "channels": len(self.channels),
                **self._query.echoed_metadata,
                **warnings_json(self._ignored),
            }
        )
        await self._socket.close()

    def _pause_ms(self) -> int:
        pause_ms = self._query.endpointing
        if isinstance(pause_ms, bool):
            return _DEFAULT_PAUSE_MS
        if pause_ms < _MIN_PAUSE_MS:
            self._ignored.add("endpointing", f"the shortest pause that ends a turn is {_MIN_PAUSE_MS} ms.")
        return max(pause_ms, _MIN_PAUSE_MS)

    @property
    def _settings(self) -> LiveSettings:
        return self._sessions[0].settings

    async def _configure(self, settings: LiveSettings) -> None:
        for session in self._sessions:
            await session.configure(settings)

    async def _run_sessions(
        self, sessions: Sequence[LiveSession], receive: Callable[[], Awaitable[Message]]
    ) -> None:
        """Each session runs the next inside it and watches the socket's reads, so that all end together."""
        if not sessions:
            await self._read_messages(receive)
            return
        first, *rest = sessions
        inner = self._run_sessions(rest, partial(first.receive, receive))
        await first.run(inner, raise_on_disconnect(self._socket))

    async def _read_messages(self, receive: Callable[[], Awaitable[Message]]) -> None:
        await self._sessions[0].hold_unit()
        while True:
            message = await receive()
            if message["type"] == "websocket.disconnect":
                raise WebSocketDisconnect
            if audio := message.get("bytes"):
                await self._add_audio(audio)
                continue
            # An empty binary message is the older way to close a stream.
            control = {"type": "CloseStream"} if audio == b"" else _parse_control(message["text"])
            if control.get("type") == "CloseStream":
                break
            await self._on_control(control)
        for session in self._sessions:
            await session.flush()
        for session in self._sessions:
            await session.drain()

    async def _add_audio(self, message: bytes) -> None:
        self._digest.update(message)
        decoded = self._decoder.decode(message)
        format = self._decoder.format
        if format and format.sample_rate != self._settings.sample_rate:
            await self._configure(replace(self._settings, sample_rate=format.sample_rate))
        for channel, audio in zip(self.channels, decoded, strict=False):
            await channel.add_audio(audio, self._decoder.seconds)

    async def _on_control(self, control: dict[str, Any]) -> None:
        refuse_stray_redaction(control)
        match control.get("type"):
            case "KeepAlive":
                pass
            case "Finalize":
                for number, channel in enumerate(self.channels):
                    if control.get("channel") in (None, number):
                        await channel.finalize()
            case "Configure":
                await self._socket.send_json({"request_id": self._id, **await self._reconfigure(control)})
            case _:
                error = invalid_request(
                    "A text message is JSON with the type KeepAlive, Finalize, Configure or CloseStream."
                )
                await self._socket.send_json(error_message(error, "SchemaError"))

    async def _reconfigure(self, control: dict[str, Any]) -> dict[str, Any]:
        """Apply a `Configure` message, and return the reply."""
        keyterms = control.get("keyterms")
        try:
            if control.get("features"):
                raise invalid_request("Only keyterms can be changed during a stream.")
            if keyterms is not None:
                await self._configure(
                    replace(self._settings, fields={**self._settings.fields, "keywords": keyterms})
                )
        except FleetError as error:
            return {"type": "ConfigureFailure", "code": error.code, "description": error.message}
        return {
            "type": "ConfigureSuccess",
            "keyterms": None if keyterms is None else self._settings.request.keywords,
        }


def _parse_control(text: str) -> dict[str, Any]:
    """A text message's fields. One that is no JSON object has none."""
    with suppress(ValueError, RecursionError):
        if isinstance(control := json.loads(text), dict):
            return control
    return {}
