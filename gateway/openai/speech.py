"""The route for text to speech."""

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
from speechfleet.gateway.bodies import openapi_body, read_json
from speechfleet.gateway.context import client_of, settings_of
from speechfleet.gateway.job_fields import JobDraft, draft_job
from speechfleet.gateway.openai.events import EVENT_STREAM, encode_event, encode_events
from speechfleet.gateway.openai.silence import silence
from speechfleet.gateway.openai.voice_language import other_locale, voice_in
from speechfleet.gateway.pending_jobs import PendingJob
from speechfleet.gateway.responses import AUDIO_MEDIA_TYPES

router = APIRouter()

#: Raw PCM has no header to give its sample rate, so OpenAI's API fixes the rate.
_PCM_SAMPLE_RATE = 24_000
#: How long a WAV or FLAC response waits, after the first audio, for its job to end. A one-sentence job ends in that
#: time, so its file's header can state the true length.
_HEADER_WAIT_SECONDS = 0.1
_DONE_EVENT = {"type": "speech.audio.done"}


class SpeechBody(BaseModel):
    """OpenAI's fields for speech. The other fields of a speech job are accepted too."""

    model_config = ConfigDict(extra="allow")

    input: str = Field(min_length=1)
    model: str | None = None
    voice: str | dict[Literal["id"], str] | None = None
    response_format: SpeechFormat = "mp3"
    speed: float = Field(default=1, ge=limits.MIN_SPEED, le=limits.MAX_SPEED)
    stream_format: Literal["audio", "sse"] = "audio"

    @property
    def voice_name(self) -> str | None:
        return self.voice.get("id") if isinstance(self.voice, dict) else self.voice


@router.post("/v1/audio/speech", openapi_extra=openapi_body(json=SpeechBody))
async def speak(request: Request) -> Response:
    """Speak a text, and stream its audio sentence by sentence."""
    body = await read_json(request, SpeechBody)
    format = body.response_format
    unit = unit_for(body.model)
    if unit == SpeakRequest.default_unit:
        unit = None  # With no unit named, the voice may belong to any unit.
    # Chat front ends send each fragment of an answer, and some fragments are only punctuation. Such a request gets
    # silence and no job. Its other fields are still validated, with a placeholder as the text.
    is_silent = not re.search(r"[^\W_]", body.input)
    fields = {
        "text": "a" if is_silent else body.input,
        "voice": await _resolve_voice(request, body, unit),
        "speed": body.speed,
        "format": format,
        "sample_rate": _PCM_SAMPLE_RATE if format == "pcm" else None,
        "unit": unit,
    }
    draft = draft_job(request, SpeakRequest, fields, body)
    is_sse = body.stream_format == "sse"
    media_type = EVENT_STREAM if is_sse else AUDIO_MEDIA_TYPES[format]
    if is_silent:
        content = silence(format)
        if is_sse:
            content = encode_event(_delta_event(content)) + encode_event(_DONE_EVENT)
        return Response(content, headers=draft.ignored.headers, media_type=media_type)
    is_in_voices_language = await _match_language(request, body, draft)
    pending = await PendingJob.send(request, draft)
    chunks = _audio_chunks(pending.job, format)
    if is_sse:
        chunks = encode_events(_audio_events(chunks))
    response = await pending.stream(chunks, media_type)
    if not is_in_voices_language:
        # The job's own warning comes only at its end, long after the headers.
        codes = [response.headers.get("X-Speechfleet-Warnings"), "other_language"]
        response.headers["X-Speechfleet-Warnings"] = ",".join(filter(None, codes))
    return response


async def _match_language(request: Request, body: SpeechBody, draft: JobDraft) -> bool:
    """Switch to a voice of the text's language, unless the caller named a real voice. Returns whether the two match."""
    speech = SpeakRequest.parse(draft.fields)
    locale = await other_locale(request, speech)
    if locale is None:
        return True
    name = body.voice_name
    if name and not is_alias(name, settings_of(request).voice_aliases):
        return False
    voice = await voice_in(request, locale, speech.unit, name)
    draft.fields["voice"] = voice or speech.voice
    return voice is not None


async def _resolve_voice(request: Request, body: SpeechBody, unit: str | None) -> str | None:
    name = body.voice_name
    aliases = settings_of(request).voice_aliases
    if name and is_alias(name, aliases):
        return voice_for(name, unit, aliases, await client_of(request).voices.list())
    return name or None


async def _audio_chunks(job: AsyncJob[Speech], format: str) -> AsyncGenerator[bytes, None]:
    if format in ("wav", "flac"):
        async with aclosing(job.stream()) as peek:
            await anext(peek, None)
        with suppress(WaitTimeout):
            await job.result(_HEADER_WAIT_SECONDS)
    async with aclosing(job.stream()) as chunks:
        async for chunk in chunks:
            yield chunk


async def _audio_events(chunks: AsyncIterator[bytes]) -> AsyncIterator[dict[str, Any]]:
    async for chunk in chunks:
        yield _delta_event(chunk)
    yield _DONE_EVENT


def _delta_event(audio: bytes) -> dict[str, Any]:
    return {"type": "speech.audio.delta", "audio": base64.b64encode(audio).decode()}
