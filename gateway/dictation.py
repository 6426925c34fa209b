"""Dictation over a WebSocket: raw samples in, and partial and final text out."""

import asyncio
import json
import time
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from pydantic import BaseModel, ConfigDict, Field

from speechfleet.client import AsyncJob, Hold
from speechfleet.client.event_loop import off_loop
from speechfleet.client.options import AUDIO_PLACEHOLDER
from speechfleet.contract.errors import FleetBusy, FleetError
from speechfleet.contract.requests import TranscribeRequest
from speechfleet.contract.results import Transcript
from speechfleet.gateway.access_log import note
from speechfleet.gateway.bodies import parse
from speechfleet.gateway.calls import client_of, config_of, fleet_of
from speechfleet.gateway.errors import error_body, refusal
from speechfleet.gateway.fields import read_job, with_json_read
from speechfleet.gateway.names import unit_for
from speechfleet.gateway.stalls import raise_when_lost
from speechfleet.gateway.utterances import Utterance, Utterances
from speechfleet.store.files.joining import joiner_for

router = APIRouter()

#: Sound that stops coming for this long has paused. In mid-word it is more likely the network, and gets longer.
_STALL_SECONDS, _MID_WORD_SECONDS = 0.6, 3
_HOLD_SECONDS = 10
#: With this much sound waiting for its text, no more is read.
_MOST_WAITING_BYTES = 16 * 2**20
#: Whisper is unsure of the language in less.
_LANGUAGE_SECONDS = 3
#: The fields of a job that have an effect here, beside those of the query.
_FIELDS = ("keywords", "translate", "unit", "metadata", "priority")


class DictationQuery(BaseModel):
    model_config = ConfigDict(extra="allow")

    api_key: str | None = None
    model: str | None = None
    language: str | None = None
    prompt: str | None = None
    sample_rate: int = Field(default=16_000, ge=8_000, le=96_000)


@router.websocket("/v1/audio/stream")
async def dictate(socket: WebSocket) -> None:
    await socket.accept()
    with suppress(WebSocketDisconnect):
        try:
            await _Dictation(socket, _query(socket)).run()
        except FleetError as error:
            await socket.send_json({"type": "error", **error_body(error)})
            await socket.close(1013 if isinstance(error, FleetBusy) else 1008)
        else:
            await socket.send_json({"type": "done"})
            await socket.close()


def _query(socket: WebSocket) -> DictationQuery:
    given = [(name.removesuffix("[]"), value) for name, value in socket.query_params.multi_items()]
    keywords = ",".join(value for name, value in given if name == "keywords")
    return parse(DictationQuery, with_json_read(dict(given)) | ({"keywords": keywords} if keywords else {}))


class _Dictation:
    """One job runs at a time. Every final utterance gets one, and of the partial ones only the newest."""

    def __init__(self, socket: WebSocket, asked: DictationQuery) -> None:
        self._socket, self._client, self._rate = socket, client_of(socket), asked.sample_rate
        fields = {"audio": AUDIO_PLACEHOLDER, "unit": unit_for(asked.model)}
        fields |= asked.model_dump(include={"language", "prompt"})
        job = read_job(socket, TranscribeRequest, fields, asked, only=_FIELDS, priority="high")
        self._fields, self._ignored = job.fields, list(job.ignored.reasons)
        self._options = replace(job.options, is_metered=False)
        self._request = TranscribeRequest.parse(self._fields)
        self._unit = self._request.unit or TranscribeRequest.default_unit
        self._utterances = Utterances(asked.sample_rate)
        #: None marks the end.
        self._waiting = deque[Utterance | None]()
        self._changed = asyncio.Condition()
        self._hold: Hold | None = None

    async def run(self) -> None:
        note(self._socket, unit=(await config_of(self._socket)).unit_for(self._request))
        await off_loop(partial(fleet_of(self._socket).check_quotas, self._options.priority))
        self._hold = await self._client.hold(self._unit)
        tasks = list(map(asyncio.create_task, (self._listen(), self._write(), raise_when_lost(self._socket))))
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await self._let_go()

    async def _listen(self) -> None:
        """It ends only with the connection."""
        patience, heard_at = _STALL_SECONDS, time.monotonic()
        while True:
            try:
                async with asyncio.timeout(patience):
                    message = await self._socket.receive()
            except TimeoutError:
                await self._offer(self._utterances.flush())
                if time.monotonic() > heard_at + _HOLD_SECONDS:
                    await self._let_go()
                continue
            if message["type"] == "websocket.disconnect":
                raise WebSocketDisconnect
            if (sound := message.get("bytes")) is not None:
                self._hold, heard_at = self._hold or await self._client.hold(self._unit), time.monotonic()
                await self._offer(self._utterances.add(sound))
                patience = _MID_WORD_SECONDS if self._utterances.is_mid_word else _STALL_SECONDS
                patience += min(2, len(sound) / 2 / self._rate)
            else:
                ends = _control_type(message.get("text")) == "end"
                await self._offer([*self._utterances.flush(), *[None] * ends])

    async def _offer(self, utterances: Iterable[Utterance | None]) -> None:
        for utterance in utterances:
            async with self._changed:
                await self._changed.wait_for(self._has_room)
                if self._waiting and (last := self._waiting[-1]) and not last.is_final:
                    self._waiting.pop()
                self._waiting.append(utterance)
                self._changed.notify_all()
            await asyncio.sleep(0)  # One message may hold minutes of sound.

    def _has_room(self) -> bool:
        return sum(len(each.sound) for each in self._waiting if each) < _MOST_WAITING_BYTES

    async def _write(self) -> None:
        known: dict[tuple[float, float], Transcript] = {}
        rested_at, is_shown = 0.0, False
        while utterance := await self._next():
            span, began = (utterance.start, utterance.end), time.monotonic()
            # Partial texts take at most half the worker's time, so that a final text seldom waits behind one.
            if not (utterance.is_final or utterance.is_settled) and began < rested_at:
                continue
            if (result := known.get(span) or await self._transcribe(utterance)) is None:
                continue
            known, rested_at = {span: result} if utterance.is_settled else {}, 2 * time.monotonic() - began
            if utterance.is_final and result.text and utterance.end - utterance.start >= _LANGUAGE_SECONDS:
                self._fields["language"] = self._fields["language"] or result.language
            if utterance.is_final:
                await off_loop(
                    partial(fleet_of(self._socket).count_utterance, self._unit, self._seconds(utterance))
                )
            # An empty text is sent only to clear the partial text before it.
            if result.text or is_shown:
                await self._socket.send_json(_message(utterance, result, self._ignored))
            is_shown = bool(result.text) and not utterance.is_final

    def _seconds(self, utterance: Utterance) -> float:
        return len(utterance.sound) / 2 / self._rate

    async def _next(self) -> Utterance | None:
        async with self._changed:
            await self._changed.wait_for(lambda: self._waiting)
            self._changed.notify_all()
            return self._waiting.popleft()

    async def _transcribe(self, utterance: Utterance) -> Transcript | None:
        wav = joiner_for("wav", self._rate).head(len(utterance.sound) // 2) + utterance.sound
        options = replace(self._options, admission_timeout=None if utterance.is_final else 0)
        try:
            job: AsyncJob[Transcript] = await self._client.submit(
                TranscribeRequest, self._fields, options, wav
            )
        except FleetBusy:
            if utterance.is_final:
                raise
            return None
        is_kept = False
        try:
            result, is_kept = await job.result(), utterance.is_final
        finally:
            if not is_kept:
                await _erase(job)
        return result

    async def _let_go(self) -> None:
        if hold := self._hold:
            self._hold = None
            await off_loop(hold.release)


async def _erase(job: AsyncJob[Transcript]) -> None:
    with suppress(FleetError):
        await job.delete()


def _control_type(text: str | None) -> str:
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        if (kind := json.loads(text or "")["type"]) in ("end", "flush"):
            return str(kind)
    raise refusal('Send sound as binary messages. A text message is {"type": "end"} or {"type": "flush"}.')


def _message(utterance: Utterance, result: Transcript, ignored: Sequence[str]) -> dict[str, Any]:
    return {
        "type": "final" if utterance.is_final else "partial",
        "text": result.text,
        "start": round(utterance.start + (result.segments[0].start if result.segments else 0), 3),
        "end": utterance.end,
        "language": result.language,
        "warnings": [each.code for each in result.warnings] + ["option_ignored"] * bool(ignored),
    } | ({"ignored": ignored} if ignored else {})
