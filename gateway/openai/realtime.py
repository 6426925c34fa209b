"""OpenAI's Realtime API, for transcription sessions."""

import base64
import json
import re
import uuid
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from speechfleet.contract.errors import FleetError
from speechfleet.contract.json_values import is_deeper_than
from speechfleet.contract.results import Transcript
from speechfleet.gateway.access_log import note
from speechfleet.gateway.calls import client_of
from speechfleet.gateway.errors import close_code, error_body, refusal
from speechfleet.gateway.fields import read_query
from speechfleet.gateway.live.deltas import Deltas
from speechfleet.gateway.live.session import Event, Heard, LiveSession
from speechfleet.gateway.live.utterances import TurnEnded, TurnStarted
from speechfleet.gateway.openai.realtime_config import SessionConfig, speech_to_speech
from speechfleet.gateway.openai.transcripts import timed_words
from speechfleet.gateway.stalls import raise_when_lost

router = APIRouter()

_SPEAKING_MODELS = re.compile(r"gpt-(4o-(mini-)?)?realtime(?!-whisper).*")
_TRANSCRIPTION = "conversation.item.input_audio_transcription"
_MAX_UPDATE_CHARACTERS, _MAX_UPDATE_DEPTH = 2**18, 20


@router.websocket("/v1/realtime")
async def connect(socket: WebSocket) -> None:
    await socket.accept("realtime" if "realtime" in socket.scope["subprotocols"] else None)
    connection = _Connection(socket)
    with suppress(WebSocketDisconnect):
        try:
            await connection.run()
        except FleetError as error:
            await connection.send_error(error)
            await socket.close(close_code(error))


@dataclass
class _Item:
    """A turn, until its text is complete."""

    id: str = field(default_factory=lambda: f"item_{uuid.uuid4().hex}")
    deltas: Deltas = field(default_factory=Deltas)
    #: How much of that text has been sent.
    sent: int = 0
    is_committed: bool = False
    seconds: float = 0
    language: str | None = None
    words: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[dict[str, Any]] = field(default_factory=list)
    error: FleetError | None = None

    def add(self, result: Transcript, seconds: float) -> None:
        self.deltas.after_final(result.text)
        self.seconds, self.language = self.seconds + seconds, self.language or result.language
        self.words += timed_words(result)
        self.warnings += [each.model_dump() for each in result.warnings]


class _Connection:
    def __init__(self, socket: WebSocket) -> None:
        self._socket, self._id = socket, f"sess_{uuid.uuid4().hex}"
        self._session, self._config = LiveSession(client_of(socket), self._tell), SessionConfig()
        self._items = defaultdict[int, _Item](_Item)
        self._last_id: str | None = None

    async def run(self) -> None:
        query = read_query(self._socket)
        query.pop("api_key", None)
        if _SPEAKING_MODELS.fullmatch(query.get("model", "")) and query.get("intent") != "transcription":
            await self.send_error(speech_to_speech())
        query.pop("intent", None)
        is_beta = "realtime=v1" in self._socket.headers.get("openai-beta", "")
        await self._update({"audio": {"input": {"transcription": query}}}, "created", is_beta=is_beta)
        await self._session.run(self._listen(), raise_when_lost(self._socket))

    async def send_error(self, error: FleetError, event_id: object = None) -> None:
        cause = {"event_id": event_id[:512] if isinstance(event_id, str) else None}
        await self._send("error", error=error_body(error)["error"] | cause)

    async def _listen(self) -> None:
        while (message := await self._session.receive(self._socket.receive))[
            "type"
        ] != "websocket.disconnect":
            event: dict[str, Any] = {}
            try:
                event = _read_event(text := message.get("text") or "")
                if event["type"].endswith("session.update") and len(text) > _MAX_UPDATE_CHARACTERS:
                    raise FleetError("too_large", "A session's update may have 256 KiB.")
                await self._handle(event["type"], event)
            except FleetError as error:
                await self.send_error(error, event.get("event_id"))
        raise WebSocketDisconnect

    async def _handle(self, kind: str, event: dict[str, Any]) -> None:
        if kind == "input_audio_buffer.append":
            await self._session.add(self._config.decode(_read_audio(event.get("audio"))))
        elif kind == "input_audio_buffer.commit":
            if self._session.is_empty:
                raise FleetError(
                    "input_audio_buffer_commit_empty", "There is no audio to commit. Append some first."
                )
            await self._session.commit()
        elif kind == "input_audio_buffer.clear":
            await self._clear()
        elif kind in ("session.update", "transcription_session.update"):
            if not isinstance(changes := event.get("session"), dict) or is_deeper_than(
                changes, _MAX_UPDATE_DEPTH
            ):
                raise refusal("session must be an object with the fields to change.")
            await self._update(changes, "updated", is_beta=kind != "session.update")
            await self._session.warm_up()
        elif kind.startswith(("response.", "conversation.", "output_audio_buffer.")):
            raise speech_to_speech()
        else:
            raise refusal(f"There is no event of the type {kind[:60]!r}.")

    async def _update(self, changes: dict[str, Any], answer: str, *, is_beta: bool) -> None:
        config = self._config.updated(changes)
        settings, ignored = config.settings(self._socket)
        await self._session.configure(settings)
        self._config = config
        note(self._socket, unit=self._session.unit)
        shown = {"id": self._id, "object": "realtime.transcription_session"} | config.shown(is_beta=is_beta)
        warnings = {"warnings": [each.model_dump() for each in ignored.warnings]} if ignored.reasons else {}
        await self._send(f"{'transcription_' * is_beta}session.{answer}", session=shown, **warnings)

    async def _clear(self) -> None:
        item = self._items.get(turn := self._session.turn)
        # Deltas are never taken back, so a turn that has had some ends with them.
        is_kept = bool(item and item.sent)
        await self._session.clear(ends_turn=is_kept)
        if not is_kept:
            self._items.pop(turn, None)
        await self._send("input_audio_buffer.cleared")

    async def _tell(self, event: Event) -> None:
        detects_turns = self._config.audio.input.turn_detection is not None
        if isinstance(event, TurnStarted):
            item, start = self._items[event.turn], round(1000 * event.at)
            if detects_turns:
                await self._send("input_audio_buffer.speech_started", item_id=item.id, audio_start_ms=start)
        elif isinstance(event, TurnEnded):
            item, end = self._items[event.turn], round(1000 * event.at)
            if detects_turns and event.had_started:
                await self._send("input_audio_buffer.speech_stopped", item_id=item.id, audio_end_ms=end)
            await self._commit(item)
        elif isinstance(event, Heard):
            await self._add(self._items[event.utterance.turn], event)
        else:
            await self._complete(self._items.pop(event.turn))

    async def _commit(self, item: _Item) -> None:
        previous, self._last_id = self._last_id, item.id
        await self._send("input_audio_buffer.committed", item_id=item.id, previous_item_id=previous)
        shown = {
            "id": item.id,
            "object": "realtime.item",
            "type": "message",
            "status": "completed",
            "role": "user",
        }
        shown_content = {"content": [{"type": "input_audio", "transcript": None}]}
        for kind in ("added", "done"):
            await self._send(
                f"conversation.item.{kind}", item=shown | shown_content, previous_item_id=previous
            )
        item.is_committed = True

    async def _add(self, item: _Item, heard: Heard) -> None:
        if isinstance(heard.result, FleetError):
            item.error = item.error or heard.result
            item.deltas.after_final("")
        elif heard.utterance.is_final:
            item.add(heard.result, heard.utterance.seconds)
        else:
            item.deltas.after_partial(heard.result.text)
        if item.is_committed or self._config.is_eager:
            await self._send_delta(item)

    async def _send_delta(self, item: _Item) -> None:
        delta, item.sent = item.deltas.text[item.sent :], len(item.deltas.text)
        if delta:
            await self._send(f"{_TRANSCRIPTION}.delta", item_id=item.id, content_index=0, delta=delta)

    async def _complete(self, item: _Item) -> None:
        await self._send_delta(item)
        if item.error:
            return await self._send(
                f"{_TRANSCRIPTION}.failed", item_id=item.id, content_index=0, **error_body(item.error)
            )
        own: dict[str, Any] = {
            "transcript": item.deltas.text,
            "usage": {"type": "duration", "seconds": round(item.seconds, 3)},
        }
        own |= {"words": item.words} if self._session.settings.request.words else {}
        own |= {"languages": [{"code": item.language}]} if item.language else {}
        own |= {"warnings": item.warnings} if item.warnings else {}
        return await self._send(f"{_TRANSCRIPTION}.completed", item_id=item.id, content_index=0, **own)

    async def _send(self, kind: str, **fields: Any) -> None:
        await self._socket.send_text(
            json.dumps({"type": kind, "event_id": f"event_{uuid.uuid4().hex}", **fields})
        )


def _read_event(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(event := json.loads(text), dict) and isinstance(event.get("type"), str):
            return event
    raise refusal("An event is a text message with a JSON object that has a type.")


def _read_audio(given: Any) -> bytes:
    try:
        return base64.b64decode(given, validate=True)
    except (ValueError, TypeError):
        raise refusal("audio must be the samples' bytes in base64.") from None
