"""The route for speech."""

import base64
import re
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from typing import Any, Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel, ConfigDict, Field
from starlette.responses import Response

from speechfleet.client import AsyncJob
from speechfleet.contract import limits
from speechfleet.contract.errors import WaitTimeout
from speechfleet.contract.requests import SpeakRequest
from speechfleet.contract.results import Speech
from speechfleet.contract.speech import SpeechFormat
from speechfleet.gateway.aliases import is_alias, unit_for, voice_for
from speechfleet.gateway.bodies import described, read_json
from speechfleet.gateway.calls import Call, as_events, client_of, settings_of
from speechfleet.gateway.fields import read_job
from speechfleet.gateway.native.outputs import MEDIA_TYPES
from speechfleet.gateway.openai.silence import RATE, silence

router = APIRouter()

#: A job of one sentence ends this soon after its first sound. Its header can then hold its length.
_LAST_SENTENCE_SECONDS = 0.1


class SpeechBody(BaseModel):
    """It also takes the other fields of a speech job."""

    model_config = ConfigDict(extra="allow")

    input: str = Field(min_length=1)
    model: str | None = None
    voice: str | dict[Literal["id"], str] | None = None
    response_format: SpeechFormat = "mp3"
    speed: float = Field(default=1, ge=limits.MIN_SPEED, le=limits.MAX_SPEED)
    stream_format: Literal["audio", "sse"] = "audio"


@router.post("/v1/audio/speech", openapi_extra=described(json=SpeechBody))
async def speak(request: Request) -> Response:
    asked, client = await read_json(request, SpeechBody), client_of(request)
    format, is_sse = asked.response_format, asked.stream_format == "sse"
    voice = (asked.voice.get("id") if isinstance(asked.voice, dict) else asked.voice) or None
    unit, aliases = unit_for(asked.model), settings_of(request).voice_aliases
    unit = None if unit == SpeakRequest.default_unit else unit
    if voice and is_alias(voice, aliases):
        voice = voice_for(voice, unit, aliases, await client.voices.list())
    # Chat front ends send each fragment of an answer, and some are only marks.
    is_silent = not re.search(r"[^\W_]", asked.input)
    fields = {
        "text": "a" if is_silent else asked.input,
        "voice": voice,
        "speed": asked.speed,
        "format": format,
        # OpenAI's raw samples have one rate, since no header can say otherwise.
        "sample_rate": RATE if format == "pcm" else None,
        "unit": unit,
    }
    job = read_job(request, SpeakRequest, fields, asked)
    media_type, headers = "text/event-stream" if is_sse else MEDIA_TYPES[format], job.ignored.headers
    if is_silent:
        chunks = as_events(_events(_once(silence(format)))) if is_sse else _once(silence(format))
        return Response(b"".join([each async for each in chunks]), headers=headers, media_type=media_type)
    call = await Call.send(request, SpeakRequest, job.fields, job.options)
    chunks = _chunks(call.job, format)
    return await call.stream(as_events(_events(chunks)) if is_sse else chunks, media_type, headers)


async def _chunks(job: AsyncJob[Speech], format: str) -> AsyncGenerator[bytes, None]:
    if format in ("wav", "flac"):
        async with aclosing(job.stream()) as peek:
            await anext(peek, None)
        with suppress(WaitTimeout):
            await job.result(_LAST_SENTENCE_SECONDS)
    async with aclosing(job.stream()) as chunks:
        async for chunk in chunks:
            yield chunk


async def _once(chunk: bytes) -> AsyncGenerator[bytes, None]:
    yield chunk


async def _events(chunks: AsyncIterator[bytes]) -> AsyncIterator[dict[str, Any]]:
    async for chunk in chunks:
        yield {"type": "speech.audio.delta", "audio": base64.b64encode(chunk).decode()}
    yield {"type": "speech.audio.done"}
