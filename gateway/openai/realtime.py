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
from speechfleet.contract.words import join_texts
from speechfleet.gateway.access import offered_subprotocol
from speechfleet.gateway.access_log import add_log_fields
from speechfleet.gateway.context import blocking_client_of, client_of
from speechfleet.gateway.disconnects import raise_on_disconnect
from speechfleet.gateway.errors import closing_on_error, error_body, invalid_request
from speechfleet.gateway.job_fields import read_query
from speechfleet.gateway.live.deltas import Deltas
from speechfleet.gateway.live.endpointing import TurnEnded, TurnStarted
from speechfleet.gateway.live.session import LiveEvent, LiveSession, UtteranceTranscribed
from speechfleet.gateway.live.session_quota import counted_session
from speechfleet.gateway.openai.realtime_config import SessionConfig, speech_to_speech_error
from speechfleet.gateway.redaction_guard import find_redaction_field, refuse_stray_redaction
from speechfleet.gateway.responses import timed_words

router = APIRouter()

_SPEECH_TO_SPEECH_MODELS = re.compile(r"gpt-(4o-(mini-)?)?realtime(?!-whisper).*")
#: A browser can't send the header `OpenAI-Beta`, so it asks for the API's first version by this subprotocol.
_BETA_SUBPROTOCOL = "openai-beta.realtime-v1"
_MAX_UPDATE_CHARACTERS = 2**18
_MAX_UPDATE_DEPTH = 20
_MAX_EVENT_ID_CHARACTERS = 512


@router.websocket("/v1/realtime")
async def connect(socket: WebSocket) -> None:
    await socket.accept(offered_subprotocol(socket, "realtime", _BETA_SUBPROTOCOL))
    connection = _RealtimeConnection(socket)
    async with closing_on_error(socket, connection.send_error), counted_session(blocking_client_of(socket)):
        await connection.run()


@dataclass
class _ConversationItem:
    """The Realtime API's view of one turn, kept until the turn's transcript is complete."""

    id: str = field(default_factory=lambda: f"item_{uuid.uuid4().hex}")
    deltas: Deltas = field(default_factory=Deltas)
    sent_characters: int = 0
    #: The final texts of the turn's utterances. They may correct words that deltas have already sent.
    final_texts: list[str] = field(default_factory=list)
    is_committed: bool = False
    is_cleared: bool = False
    audio_seconds: float = 0
    language: str | None = None
    words: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[dict[str, Any]] = field(default_factory=list)
    error: FleetError | None = None

    @property
    def transcript(self) -> str:
        """A cleared turn's audio gets no final transcript, so its deltas stand."""
        return self.deltas.text if self.is_cleared else join_texts(self.final_texts)

    def add_final(self, transcript: Transcript, audio_seconds: float) -> None:
        self.deltas.add_final(transcript.text)
        self.final_texts.append(transcript.text)
        self.audio_seconds += audio_seconds
        self.language = self.language or transcript.language
        self.words += timed_words(transcript)
        self.warnings += [warning.model_dump() for warning in transcript.warnings]


class _RealtimeConnection:
    def __init__(self, socket: WebSocket) -> None:
        self._socket = socket
        self._session_id = f"sess_{uuid.uuid4().hex}"
        self._session = LiveSession(client_of(socket), self._on_live_event)
        self._config = SessionConfig()
        self._items_by_turn = defaultdict[int, _ConversationItem](_ConversationItem)
        self._last_item_id: str | None = None
        self._turn_ended_since_commit = False
        #: Whether the client speaks the API's first version. It shows that as it connects, or by an update's type.
        self._is_beta = (
            "realtime=v1" in socket.headers.get("openai-beta", "")
            or _BETA_SUBPROTOCOL in socket.scope["subprotocols"]
        )

    async def run(self) -> None:
        query = read_query(self._socket)
        query.pop("api_key", None)
        intent = query.pop("intent", None)
        if _SPEECH_TO_SPEECH_MODELS.fullmatch(query.get("model", "")) and intent != "transcription":
            await self.send_error(speech_to_speech_error())
        await self._configure(SessionConfig.from_query(query), "session.created", is_beta=self._is_beta)
        await self._session.run(self._read_events(), raise_on_disconnect(self._socket))

    async def send_error(self, error: FleetError, event_id: object = None) -> None:
        """`event_id` is the id of the client's event that caused the error, if that event had one."""
        details = error_body(error)["error"]
        details["event_id"] = event_id[:_MAX_EVENT_ID_CHARACTERS] if isinstance(event_id, str) else None
        await self._send("error", error=details)

    async def _read_events(self) -> None:
        while True:
            message = await self._session.receive(self._socket.receive)
            if message["type"] == "websocket.disconnect":
                raise WebSocketDisconnect
            text = message.get("text") or ""
            event: dict[str, Any] = {}
            try:
                event = _parse_event(text)
                if event["type"].endswith("session.update") and len(text) > _MAX_UPDATE_CHARACTERS:
                    raise FleetError("too_large", "A session's update may have at most 256 KiB.")
                await self._on_client_event(event)
            except FleetError as error:
                if find_redaction_field(event) or (not event and "redact" in text):
                    # Clients often send audio without waiting for an update's reply, so the session must not go on.
                    reason = f"{error.message} The event asked for redaction, so the session is closed."
                    raise FleetError(error.code, reason) from None
                await self.send_error(error, event.get("event_id"))

    async def _on_client_event(self, event: dict[str, Any]) -> None:
        event_type = event["type"]
        is_update = event_type in ("session.update", "transcription_session.update")
        refuse_stray_redaction({name: event[name] for name in event if not (is_update and name == "session")})
        if event_type == "input_audio_buffer.append":
            await self._session.add_audio(self._config.to_pcm(_decode_base64(event.get("audio"))))
        elif event_type == "input_audio_buffer.commit":
            await self._commit()
        elif event_type == "input_audio_buffer.clear":
            await self._clear()
        elif is_update:
            changes = event.get("session")
            if not isinstance(changes, dict) or is_deeper_than(changes, _MAX_UPDATE_DEPTH):
                raise invalid_request("session must be an object with the fields to change.")
            config = self._config.updated(changes)
            await self._configure(config, "session.updated", is_beta=event_type != "session.update")
            await self._session.hold_unit()
        elif event_type.startswith(("response.", "conversation.", "output_audio_buffer.")):
            raise speech_to_speech_error()
        else:
            raise invalid_request(f"There is no event of the type {event_type[:60]!r}.")

    async def _configure(self, config: SessionConfig, reply_type: str, *, is_beta: bool) -> None:
        settings, ignored = config.live_settings(self._socket)
        await self._session.configure(settings)
        self._config = config
        self._is_beta |= is_beta
        add_log_fields(self._socket, unit=self._session.unit)
        session = {
            "id": self._session_id,
            "object": "realtime.transcription_session",
            **config.to_json(is_beta=is_beta),
        }
        if is_beta:
            reply_type = f"transcription_{reply_type}"
        await self._send(reply_type, session=session, **ignored.json_fields)

    async def _commit(self) -> None:
        session = self._session
        # A client that expects no turn detection commits a turn that a pause may have ended already. Another item would
        # hold only the silence since.
        is_late = self._turn_ended_since_commit and session.turn not in self._items_by_turn
        if not (is_late and self._config.detects_turns_unasked):
            if session.is_empty:
                message = "There is no audio to commit. Append some first."
                raise FleetError("input_audio_buffer_commit_empty", message)
            await session.commit()
        self._turn_ended_since_commit = False

    async def _clear(self) -> None:
        turn = self._session.turn
        item = self._items_by_turn.get(turn)
        # Deltas are never retracted, so a turn that has sent some is completed with them as its transcript.
        has_sent_deltas = bool(item and item.sent_characters)
        if item:
            item.is_cleared = True
        await self._session.clear(emit_turn_end=has_sent_deltas)
        if not has_sent_deltas:
            self._items_by_turn.pop(turn, None)
        await self._send("input_audio_buffer.cleared")

    async def _on_live_event(self, event: LiveEvent) -> None:
        if isinstance(event, TurnStarted):
            item = self._items_by_turn[event.turn]
            if self._config.detects_turns:
                start_ms = round(1000 * event.at_seconds)
                await self._send(
                    "input_audio_buffer.speech_started", item_id=item.id, audio_start_ms=start_ms
                )
        elif isinstance(event, TurnEnded):
            item = self._items_by_turn[event.turn]
            self._turn_ended_since_commit = True
            if self._config.detects_turns and event.had_speech:
                end_ms = round(1000 * event.at_seconds)
                await self._send("input_audio_buffer.speech_stopped", item_id=item.id, audio_end_ms=end_ms)
            await self._send_committed(item)
        elif isinstance(event, UtteranceTranscribed):
            await self._add_transcript(self._items_by_turn[event.utterance.turn], event)
        else:
            await self._send_completed(self._items_by_turn.pop(event.turn))

    async def _send_committed(self, item: _ConversationItem) -> None:
        previous_id = self._last_item_id
        self._last_item_id = item.id
        await self._send("input_audio_buffer.committed", item_id=item.id, previous_item_id=previous_id)
        item_json = {
            "id": item.id,
            "object": "realtime.item",
            "type": "message",
            "status": "completed",
            "role": "user",
            "content": [{"type": "input_audio", "transcript": None}],
        }
        for suffix in ("created",) if self._is_beta else ("added", "done"):
            await self._send(f"conversation.item.{suffix}", item=item_json, previous_item_id=previous_id)
        item.is_committed = True

    async def _add_transcript(self, item: _ConversationItem, event: UtteranceTranscribed) -> None:
        if isinstance(event.result, FleetError):
            item.error = item.error or event.result
            item.deltas.add_final("")
        elif event.utterance.is_final:
            item.add_final(event.result, event.utterance.audio_seconds)
        else:
            item.deltas.add_partial(event.result.text)
        if item.is_committed or self._config.sends_deltas_before_commit:
            await self._send_delta(item)

    async def _send_delta(self, item: _ConversationItem) -> None:
        delta = item.deltas.text[item.sent_characters :]
        item.sent_characters = len(item.deltas.text)
        if delta:
            await self._send_transcription("delta", item, delta=delta)

    async def _send_completed(self, item: _ConversationItem) -> None:
        await self._send_delta(item)
        if item.error:
            await self._send_transcription("failed", item, **error_body(item.error))
            return
        fields: dict[str, Any] = {
            "transcript": item.transcript,
            "usage": {"type": "duration", "seconds": round(item.audio_seconds, 3)},
        }
        if self._session.settings.request.words:
            fields["words"] = item.words
        if item.language:
            fields["languages"] = [{"code": item.language}]
        if item.warnings:
            fields["warnings"] = item.warnings
        await self._send_transcription("completed", item, **fields)

    async def _send_transcription(self, suffix: str, item: _ConversationItem, **fields: Any) -> None:
        event_type = f"conversation.item.input_audio_transcription.{suffix}"
        await self._send(event_type, item_id=item.id, content_index=0, **fields)

    async def _send(self, event_type: str, **fields: Any) -> None:
        event = {"type": event_type, "event_id": f"event_{uuid.uuid4().hex}", **fields}
        await self._socket.send_text(json.dumps(event))


def _parse_event(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        event = json.loads(text)
        if isinstance(event, dict) and isinstance(event.get("type"), str):
            return event
    raise invalid_request("An event is a text message with a JSON object that has a type.")


def _decode_base64(audio: Any) -> bytes:
    try:
        return base64.b64decode(audio, validate=True)
    except (ValueError, TypeError):
        raise invalid_request("audio must be the samples' bytes in base64.") from None
