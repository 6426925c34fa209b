"""Dictation over a WebSocket: raw samples in, and partial and final transcripts out."""

import asyncio
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from pydantic import BaseModel, ConfigDict, Field

from speechfleet.client.options import AUDIO_PLACEHOLDER
from speechfleet.contract.errors import FleetError
from speechfleet.contract.requests import TranscribeRequest
from speechfleet.contract.results import Transcript
from speechfleet.gateway.access_log import add_log_fields
from speechfleet.gateway.aliases import unit_for
from speechfleet.gateway.bodies import validate
from speechfleet.gateway.context import blocking_client_of, client_of
from speechfleet.gateway.disconnects import raise_on_disconnect
from speechfleet.gateway.errors import closing_on_error, error_body, invalid_request
from speechfleet.gateway.job_fields import draft_job, read_query
from speechfleet.gateway.live.endpointing import MAX_PAUSE_MS, LiveUtterance, TurnRules
from speechfleet.gateway.live.session import LiveEvent, LiveSession, UtteranceTranscribed
from speechfleet.gateway.live.session_quota import counted_session
from speechfleet.gateway.live.settings import LIVE_JOB_FIELDS, LiveSettings
from speechfleet.gateway.raw_audio import MAX_SAMPLE_RATE, MIN_SAMPLE_RATE
from speechfleet.gateway.responses import timed_words

router = APIRouter()

_WAITING_INTERVAL_SECONDS = 1


class DictationQuery(BaseModel):
    model_config = ConfigDict(extra="allow")

    #: Access control has already used `api_key`. It is declared so that it isn't reported as an ignored field.
    api_key: str | None = None
    model: str | None = None
    language: str | None = None
    prompt: str | None = None
    sample_rate: int = Field(default=16_000, ge=MIN_SAMPLE_RATE, le=MAX_SAMPLE_RATE)
    silence_duration_ms: int = Field(default=600, ge=0, le=MAX_PAUSE_MS)
    #: Whether to send `waiting` messages while a transcript is late.
    waiting: bool = False


@router.websocket("/v1/audio/stream")
async def dictate(socket: WebSocket) -> None:
    async def send_error(error: FleetError) -> None:
        await socket.send_json({"type": "error", **error_body(error)})

    await socket.accept()
    async with closing_on_error(socket, send_error):
        async with counted_session(blocking_client_of(socket)):
            await _DictationConnection(socket, read_query(socket)).run()
        await socket.send_json({"type": "done"})
        await socket.close()


class _DictationConnection:
    def __init__(self, socket: WebSocket, raw_query: Mapping[str, Any]) -> None:
        query = validate(DictationQuery, raw_query)
        fields = {
            "audio": AUDIO_PLACEHOLDER,
            "unit": unit_for(query.model),
            "language": query.language,
            "prompt": query.prompt,
        }
        draft = draft_job(
            socket, TranscribeRequest, fields, query, allowed_extras=LIVE_JOB_FIELDS, default_priority="high"
        )
        rules = TurnRules(query.silence_duration_ms / 1000)
        self._socket = socket
        self._settings = LiveSettings(draft.fields, draft.options, query.sample_rate, rules)
        self._ignored_fields = list(draft.ignored.reasons)
        self._reports_waiting = query.waiting
        self._is_partial_showing = False
        self._session = LiveSession(client_of(socket), self._on_event)

    async def run(self) -> None:
        await self._session.configure(self._settings)
        add_log_fields(self._socket, unit=self._session.unit)
        reporting = [self._report_waiting()] if self._reports_waiting else []
        await self._session.run(self._read_messages(), raise_on_disconnect(self._socket), *reporting)

    async def _report_waiting(self) -> None:
        last_reason = None
        while True:
            await asyncio.sleep(_WAITING_INTERVAL_SECONDS)
            reason = await self._session.waiting_reason()
            if reason != last_reason:
                await self._socket.send_json({"type": "waiting", "reason": reason})
            last_reason = reason

    async def _read_messages(self) -> None:
        session = self._session
        await session.hold_unit()
        while True:
            message = await session.receive(self._socket.receive)
            if message["type"] == "websocket.disconnect":
                raise WebSocketDisconnect
            if message.get("bytes") is not None:
                await session.add_audio(message["bytes"])
                continue
            control = _control_type(message.get("text"))
            await session.flush()
            if control == "end":
                await session.drain()
                return

    async def _on_event(self, event: LiveEvent) -> None:
        if not isinstance(event, UtteranceTranscribed):
            return
        if isinstance(event.result, FleetError):
            raise event.result
        # An empty transcript is sent only to clear the partial one that the client is showing.
        should_send = bool(event.result.text) or self._is_partial_showing
        self._is_partial_showing = bool(event.result.text) and not event.utterance.is_final
        if should_send:
            await self._socket.send_json(self._message(event.utterance, event.result))

    def _message(self, utterance: LiveUtterance, transcript: Transcript) -> dict[str, Any]:
        message: dict[str, Any] = {
            "type": "final" if utterance.is_final else "partial",
            "text": transcript.text,
            "start": transcript.segments[0].start if transcript.segments else utterance.start,
            "end": utterance.end,
            "language": transcript.language,
            "warnings": [warning.code for warning in transcript.warnings],
        }
        if self._settings.request.words:
            message["words"] = timed_words(transcript)
        if self._ignored_fields:
            message["warnings"].append("option_ignored")
            message["ignored"] = self._ignored_fields
        return message


def _control_type(text: str | None) -> str:
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        control = json.loads(text or "")["type"]
        if control in ("end", "flush"):
            return str(control)
    raise invalid_request(
        'Send audio as binary messages. A text message is {"type": "end"} or {"type": "flush"}.'
    )
