"""Dictation over a WebSocket: raw samples in, and partial and final text out."""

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
from speechfleet.gateway.access_log import note
from speechfleet.gateway.aliases import unit_for
from speechfleet.gateway.bodies import parse
from speechfleet.gateway.calls import client_of
from speechfleet.gateway.errors import close_code, error_body, refusal
from speechfleet.gateway.fields import read_job, read_query
from speechfleet.gateway.live.session import (
    JOB_FIELDS,
    MAX_RATE,
    MIN_RATE,
    Event,
    Heard,
    LiveSession,
    LiveSettings,
)
from speechfleet.gateway.live.utterances import MAX_PAUSE_MS, TurnRules, Utterance
from speechfleet.gateway.openai.transcripts import timed_words
from speechfleet.gateway.stalls import raise_when_lost

router = APIRouter()


class DictationQuery(BaseModel):
    model_config = ConfigDict(extra="allow")

    api_key: str | None = None
    model: str | None = None
    language: str | None = None
    prompt: str | None = None
    sample_rate: int = Field(default=16_000, ge=MIN_RATE, le=MAX_RATE)
    silence_duration_ms: int = Field(default=600, ge=0, le=MAX_PAUSE_MS)


@router.websocket("/v1/audio/stream")
async def dictate(socket: WebSocket) -> None:
    await socket.accept()
    with suppress(WebSocketDisconnect):
        try:
            await _Dictation(socket, read_query(socket)).run()
        except FleetError as error:
            await socket.send_json({"type": "error", **error_body(error)})
            await socket.close(close_code(error))
        else:
            await socket.send_json({"type": "done"})
            await socket.close()


class _Dictation:
    def __init__(self, socket: WebSocket, query: Mapping[str, Any]) -> None:
        self._socket, asked = socket, parse(DictationQuery, query)
        fields = {"audio": AUDIO_PLACEHOLDER, "unit": unit_for(asked.model)}
        fields |= asked.model_dump(include={"language", "prompt"})
        job = read_job(socket, TranscribeRequest, fields, asked, only=JOB_FIELDS, priority="high")
        rules = TurnRules(asked.silence_duration_ms / 1000)
        self._settings = LiveSettings(job.fields, job.options, asked.sample_rate, rules)
        self._ignored, self._is_shown = list(job.ignored.reasons), False
        self._session = LiveSession(client_of(socket), self._tell)

    async def run(self) -> None:
        await self._session.configure(self._settings)
        note(self._socket, unit=self._session.unit)
        await self._session.run(self._listen(), raise_when_lost(self._socket))

    async def _listen(self) -> None:
        session = self._session
        await session.warm_up()
        while (message := await session.receive(self._socket.receive))["type"] != "websocket.disconnect":
            if (sound := message.get("bytes")) is not None:
                await session.add(sound)
                continue
            is_end = _control_type(message.get("text")) == "end"
            await session.flush()
            if is_end:
                return await session.finish()
        raise WebSocketDisconnect

    async def _tell(self, event: Event) -> None:
        if not isinstance(event, Heard):
            return
        if isinstance(result := event.result, FleetError):
            raise result
        # An empty text is sent only to clear the partial text before it.
        was_shown, self._is_shown = self._is_shown, bool(result.text) and not event.utterance.is_final
        if result.text or was_shown:
            await self._socket.send_json(self._message(event.utterance, result))

    def _message(self, utterance: Utterance, result: Transcript) -> dict[str, Any]:
        message = {
            "type": "final" if utterance.is_final else "partial",
            "text": result.text,
            "start": result.segments[0].start if result.segments else utterance.start,
            "end": utterance.end,
            "language": result.language,
            "warnings": [each.code for each in result.warnings] + ["option_ignored"] * bool(self._ignored),
        }
        words = {"words": timed_words(result)} if self._settings.request.words else {}
        return message | words | ({"ignored": self._ignored} if self._ignored else {})


def _control_type(text: str | None) -> str:
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        if (kind := json.loads(text or "")["type"]) in ("end", "flush"):
            return str(kind)
    raise refusal('Send sound as binary messages. A text message is {"type": "end"} or {"type": "flush"}.')
