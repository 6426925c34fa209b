"""The routes for speech and for voices."""

import base64
import re
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field
from starlette.responses import Response

from speechfleet.client import AsyncJob
from speechfleet.contract import limits
from speechfleet.contract.errors import FleetError, WaitTimeout
from speechfleet.contract.requests import SpeakRequest
from speechfleet.contract.results import Speech
from speechfleet.contract.speech import SpeechFormat
from speechfleet.contract.voices import find_voice
from speechfleet.gateway.bodies import described, parse, read_form, read_json
from speechfleet.gateway.calls import StreamedResponse, as_events, client_of, send_job
from speechfleet.gateway.errors import error_response
from speechfleet.gateway.names import VOICES, unit_for
from speechfleet.gateway.silence import RATE, silence

router = APIRouter()

MEDIA_TYPES = {"mp3": "audio/mpeg", "opus": "audio/ogg", "mulaw": "audio/basic"} | {
    name: f"audio/{name}" for name in ("wav", "flac", "aac", "pcm")
}
#: A job of one sentence ends this soon after its first sound. Its header can then hold its length.
_LAST_SENTENCE_SECONDS = 0.1


class SpeechBody(BaseModel):
    input: str = Field(min_length=1)
    model: str | None = None
    voice: str | dict[Literal["id"], str] | None = None
    response_format: SpeechFormat = "mp3"
    speed: float = Field(default=1, ge=limits.MIN_SPEED, le=limits.MAX_SPEED)
    stream_format: Literal["audio", "sse"] = "audio"


class VoiceForm(BaseModel):
    name: str


@router.post("/v1/audio/speech", openapi_extra=described(json=SpeechBody))
async def speak(request: Request) -> Response:
    asked, client = await read_json(request, SpeechBody), client_of(request)
    format, is_sse = asked.response_format, asked.stream_format == "sse"
    # Chat front ends send each fragment of an answer, and some are only marks.
    if not re.search(r"[^\W_]", asked.input):
        if is_sse:
            events = as_events(_events(_once(silence(format))))
            return Response(b"".join([each async for each in events]), media_type="text/event-stream")
        return Response(silence(format), media_type=MEDIA_TYPES[format])
    voice = (asked.voice.get("id") if isinstance(asked.voice, dict) else asked.voice) or None
    if voice and voice.lower() in VOICES:
        voice = find_voice(voice, [each.name for each in await client.voices.list()])
    unit = unit_for(asked.model)
    send = partial(
        client.speak,
        asked.input,
        voice=voice,
        speed=asked.speed,
        format=format,
        # OpenAI's raw samples have one rate, since no header can say otherwise.
        sample_rate=RATE if format == "pcm" else None,
        unit=None if unit == SpeakRequest.default_unit else unit,
    )
    chunks = _chunks(job := await send_job(request, send), format)
    if is_sse:
        return await StreamedResponse.begin(request, job, as_events(_events(chunks)), "text/event-stream")
    return await StreamedResponse.begin(request, job, chunks, MEDIA_TYPES[format])


@router.get("/v1/audio/voices")
async def list_voices(request: Request) -> dict[str, Any]:
    return {
        "voices": [{"id": each.name, "name": each.name} for each in await client_of(request).voices.list()]
    }


@router.post("/v1/audio/voices", openapi_extra=described(form=VoiceForm))
async def add_voice(request: Request) -> dict[str, Any]:
    async with read_form(request, limits.MAX_REFERENCE_BYTES, staged=False) as form:
        voice = await client_of(request).voices.add(parse(VoiceForm, form.fields()).name, form.audio)
    own = {
        "id": voice.name,
        "object": "audio.voice",
        "type": "audio_sample",
        "created_at": int(voice.created or 0),
    }
    return own | voice.model_dump(include={"name", "generation", "seconds"})


@router.delete("/v1/audio/voices/{name:path}", response_model=None)
async def remove_voice(request: Request, name: str) -> dict[str, Any] | Response:
    try:
        await client_of(request).voices.remove(name)
    except FleetError as error:
        return error_response(error, 404 if error.code == "unknown_voice" else None)
    return {"id": name, "object": "audio.voice.deleted", "deleted": True}


async def _chunks(job: AsyncJob[Speech], format: str) -> AsyncGenerator[bytes, None]:
    if format in ("wav", "flac"):
        async with aclosing(job.stream()) as peek:
            await anext(peek, None)
        with suppress(WaitTimeout):
            await job.result(_LAST_SENTENCE_SECONDS)
    async with aclosing(job.stream()) as chunks:
        async for chunk in chunks:
            yield chunk


async def _once(chunk: bytes) -> AsyncIterator[bytes]:
    yield chunk


async def _events(chunks: AsyncIterator[bytes]) -> AsyncIterator[dict[str, Any]]:
    async for chunk in chunks:
        yield {"type": "speech.audio.delta", "audio": base64.b64encode(chunk).decode()}
    yield {"type": "speech.audio.done"}
