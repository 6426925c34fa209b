"""The routes that take a recording and wait for its text."""

import base64
import re
from dataclasses import replace
from typing import Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel, ConfigDict, Field
from starlette.responses import JSONResponse, PlainTextResponse, Response

from speechfleet.client import render
from speechfleet.client.options import AUDIO_PLACEHOLDER
from speechfleet.contract.limits import MAX_JOB_REFERENCES
from speechfleet.contract.requests import AlignRequest, TranscribeRequest
from speechfleet.contract.results import Transcript, all_warnings
from speechfleet.contract.string_fields import LIST_FIELDS, decode_form_values
from speechfleet.gateway.aliases import unit_for
from speechfleet.gateway.bodies import described, parse, read_form
from speechfleet.gateway.calls import Call, as_events, headers_of, settings_of
from speechfleet.gateway.errors import refusal
from speechfleet.gateway.fields import JobAsked, one_language, read_job
from speechfleet.gateway.openai.transcripts import Shown, as_json, as_stream, hide_storage

router = APIRouter()

_LISTS = (
    "timestamp_granularities",
    *LIST_FIELDS,
    "languages",
    "known_speaker_names",
    "known_speaker_references",
)


class TranscriptionForm(BaseModel):
    """It also takes the other fields of a transcription job."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    language: str | None = None
    languages: list[str] = []
    prompt: str | None = None
    keywords: list[str] = []
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json", "diarized_json"] = "json"
    timestamp_granularities: list[Literal["word", "segment"]] = []
    stream: bool = False
    known_speaker_names: list[str] = []
    known_speaker_references: list[str] = Field(default=[], max_length=MAX_JOB_REFERENCES)
    num_speakers: int | None = None
    split_channels: bool = False


class AlignForm(BaseModel):
    model_config = ConfigDict(extra="allow")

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
        asked = parse(AlignForm, decode_form_values(form.fields()))
        fields = {
            "audio": AUDIO_PLACEHOLDER,
            "text": asked.text,
            "language": asked.language,
            "unit": asked.model,
        }
        job = read_job(request, AlignRequest, fields, asked)
        call = await Call.send(request, AlignRequest, job.fields, job.options, form.audio)
    result, headers = await _result(call, job)
    kind = "application/json" if asked.response_format == "json" else "text/plain"
    return Response(render(result, asked.response_format), headers=headers, media_type=kind)


async def _listen(request: Request, task: str) -> Response:
    async with read_form(request, settings_of(request).max_upload_bytes) as form:
        asked = parse(TranscriptionForm, decode_form_values(form.fields(_LISTS)))
        job = _job(request, asked, task)
        call = await Call.send(request, TranscribeRequest, job.fields, job.options, form.audio)
    format, sent = asked.response_format, TranscribeRequest.parse(job.fields)
    extra = asked.model_extra or {}
    shown = Shown(
        speakers=format == "diarized_json" or sent.diarization is not None or sent.split_channels,
        words="word" in asked.timestamp_granularities or (sent.words and "words" in extra),
        segments="segment" in asked.timestamp_granularities or (sent.scores and "scores" in extra),
    )
    if asked.stream:
        events = as_events(as_stream(call.job, shown, job.ignored.warnings))
        return await call.stream(events, "text/event-stream", job.ignored.headers)
    result, headers = await _result(call, job)
    if format.endswith("json"):
        return JSONResponse(
            as_json(result, call.job.id, format, "translate" if sent.translate else task, shown),
            headers=headers,
        )
    return PlainTextResponse(render(result, format), headers=headers)


async def _result(call: Call, job: JobAsked) -> tuple[Transcript, dict[str, str]]:
    result = hide_storage(await call.awaiting(call.job.result()), call.job.id)
    result.warnings += job.ignored.warnings
    return result, job.ignored.headers | headers_of(call.job.id, all_warnings(result))


def _job(request: Request, asked: TranscriptionForm, task: str) -> JobAsked:
    format, extra = asked.response_format, asked.model_extra or {}
    language = one_language(asked.language, asked.languages)
    fields = asked.model_dump(include={"prompt", "keywords", "num_speakers", "split_channels"}) | {
        "audio": AUDIO_PLACEHOLDER,
        "unit": unit_for(asked.model),
        "language": language,
        "translate": task == "translate",
        # Subtitles are cut between words.
        "words": "word" in asked.timestamp_granularities or format in ("srt", "vtt"),
        "scores": format == "verbose_json",
        "diarize": format == "diarized_json" and not (asked.split_channels or extra.get("channel_names")),
        "voices": asked.known_speaker_names,
    }
    job = read_job(request, TranscribeRequest, fields, asked)
    job.options = replace(job.options, references=_references(asked))
    if asked.languages not in ([], [language]):
        job.ignored.add("languages", "a job has one language, or detects it.")
    if asked.stream and format not in ("json", "text", "diarized_json"):
        job.ignored.add("response_format", "a stream is always events.")
    if not (asked.stream or format.endswith("json")):
        unshown = {"scores", "timestamp_granularities", *(["words"] if format == "text" else [])}
        for name in sorted(unshown & (asked.model_fields_set | extra.keys())):
            job.ignored.add(name, f"{format} has no place for it.")
    return job


def _references(asked: TranscriptionForm) -> dict[str, bytes]:
    """Each is a data URL, and belongs to the name in the same place."""
    if not asked.known_speaker_references:
        return {}
    names = TranscribeRequest.parse({"audio": AUDIO_PLACEHOLDER, "voices": asked.known_speaker_names}).voices
    if len(names) != len(asked.known_speaker_references):
        raise refusal("known_speaker_references needs as many different known_speaker_names.")
    found = {}
    for name, url in zip(names, asked.known_speaker_references, strict=True):
        try:
            if not (head := re.match(r"data:[^,]*;base64,", url)):
                raise ValueError
            found[name] = base64.b64decode("".join(url[head.end() :].split()), validate=True)
        except ValueError:
            raise refusal(
                "known_speaker_references: each must be a data URL, as in data:audio/wav;base64,..."
            ) from None
    return found
