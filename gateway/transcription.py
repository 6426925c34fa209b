"""The routes that take a recording and wait for its text."""

from functools import partial
from typing import Any, Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field
from starlette.responses import JSONResponse, PlainTextResponse, Response

from speechfleet.client import render
from speechfleet.gateway.bodies import described, parse, read_form
from speechfleet.gateway.calls import (
    StreamedResponse,
    as_events,
    awaiting,
    client_of,
    headers_of,
    send_job,
    settings_of,
)
from speechfleet.gateway.errors import refusal
from speechfleet.gateway.names import unit_for
from speechfleet.gateway.transcripts import as_json, as_stream

router = APIRouter()

_LISTS = (
    "timestamp_granularities",
    "keywords",
    "languages",
    "known_speaker_names",
    "known_speaker_references",
)


class TranscriptionForm(BaseModel):
    """Fields that it doesn't have are ignored."""

    model: str | None = None
    language: str | None = None
    languages: list[str] = []
    prompt: str | None = None
    keywords: list[str] = []
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json", "diarized_json"] = "json"
    timestamp_granularities: list[Literal["word", "segment"]] = []
    stream: bool = False
    known_speaker_names: list[str] = []
    known_speaker_references: list[str] = []
    num_speakers: int | None = None
    split_channels: bool = False


class AlignForm(BaseModel):
    text: str = Field(min_length=1)
    model: str | None = None
    language: str | None = None
    response_format: Literal["json", "srt", "vtt", "tsv"] = "json"


@router.post("/v1/audio/transcriptions", openapi_extra=described(form=TranscriptionForm))
async def transcribe(request: Request) -> Response:
    return await _listen(request, "transcribe")


@router.post("/v1/audio/translations", openapi_extra=described(form=TranscriptionForm))
async def translate(request: Request) -> Response:
    return await _listen(request, "translate")


@router.post("/v1/align", openapi_extra=described(form=AlignForm))
async def align(request: Request) -> Response:
    async with read_form(request, settings_of(request).max_upload_bytes) as form:
        asked = parse(AlignForm, form.fields())
        send = partial(
            client_of(request).align, form.audio, asked.text, language=asked.language, unit=asked.model
        )
        job = await send_job(request, send)
    result = await awaiting(request, job, job.result())
    kind = "application/json" if asked.response_format == "json" else "text/plain"
    return Response(render(result, asked.response_format), headers=headers_of(job, result), media_type=kind)


async def _listen(request: Request, task: str) -> Response:
    async with read_form(request, settings_of(request).max_upload_bytes) as form:
        asked = parse(TranscriptionForm, form.fields(_LISTS))
        fields: dict[str, Any] = _fields(asked) | {"translate": task == "translate"}
        job = await send_job(request, partial(client_of(request).transcribe, form.audio, **fields))
    format = asked.response_format
    if asked.stream:
        events = as_events(as_stream(job, diarized=format == "diarized_json"))
        return await StreamedResponse.begin(request, job, events, "text/event-stream")
    result = await awaiting(request, job, job.result())
    headers = headers_of(job, result)
    if format.endswith("json"):
        return JSONResponse(as_json(result, format, task, asked.timestamp_granularities), headers=headers)
    return PlainTextResponse(render(result, format), headers=headers)


def _fields(asked: TranscriptionForm) -> dict[str, Any]:
    if asked.known_speaker_references:
        raise refusal(
            "known_speaker_references: enrol each speaker once at /v1/audio/voices, and send only known_speaker_names."
        )
    format = asked.response_format
    return asked.model_dump(include={"prompt", "keywords", "num_speakers", "split_channels"}) | {
        "unit": unit_for(asked.model),
        "language": asked.language or (asked.languages[0] if len(asked.languages) == 1 else None),
        # Subtitles are cut between words.
        "words": "word" in asked.timestamp_granularities or format in ("srt", "vtt"),
        "diarize": format == "diarized_json" and not asked.split_channels,
        "voices": asked.known_speaker_names,
    }
