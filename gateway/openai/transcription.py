"""The routes that transcribe or translate an uploaded recording, and wait for the transcript."""

import base64
import re
from contextlib import suppress
from dataclasses import replace
from typing import Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel, ConfigDict, Field
from starlette.responses import JSONResponse, PlainTextResponse, Response

from speechfleet.client import render
from speechfleet.client.options import AUDIO_PLACEHOLDER
from speechfleet.contract.limits import MAX_JOB_REFERENCES
from speechfleet.contract.requests import TranscribeRequest
from speechfleet.contract.results import Transcript
from speechfleet.contract.string_fields import LIST_FIELDS, decode_form_values
from speechfleet.gateway.aliases import unit_for
from speechfleet.gateway.bodies import openapi_body, read_form, validate
from speechfleet.gateway.context import settings_of
from speechfleet.gateway.errors import invalid_request
from speechfleet.gateway.job_fields import IgnoredFields, JobDraft, draft_job
from speechfleet.gateway.openai.events import EVENT_STREAM, encode_events
from speechfleet.gateway.openai.languages import choose_language
from speechfleet.gateway.openai.transcript_formats import RequestedDetail, transcript_events, transcript_json
from speechfleet.gateway.pending_jobs import PendingJob

router = APIRouter()

_FORM_LISTS = (
    "timestamp_granularities",
    *LIST_FIELDS,
    "languages",
    "known_speaker_names",
    "known_speaker_references",
)


class TranscriptionForm(BaseModel):
    """OpenAI's fields for a transcription. The other fields of a transcription job are accepted too."""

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


@router.post("/v1/audio/transcriptions", openapi_extra=openapi_body(form=TranscriptionForm))
async def transcribe(request: Request) -> Response:
    """Transcribe a recording, and wait for its text."""
    return await _transcribe(request, translate=False)


@router.post("/v1/audio/translations", openapi_extra=openapi_body(form=TranscriptionForm))
async def translate(request: Request) -> Response:
    """Transcribe a recording into English, and wait for its text."""
    return await _transcribe(request, translate=True)


async def _transcribe(request: Request, *, translate: bool) -> Response:
    async with read_form(request, settings_of(request).max_upload_bytes) as form:
        body = validate(TranscriptionForm, decode_form_values(form.fields(_FORM_LISTS)))
        draft = _draft(request, body, translate=translate)
        pending = await PendingJob.send(request, draft, form.require_file())
    sent = TranscribeRequest.parse(draft.fields)
    detail = _requested_detail(body, sent)
    if body.stream:
        events = transcript_events(pending.job, detail, draft.ignored.warnings)
        return await pending.stream(encode_events(events), EVENT_STREAM)
    transcript: Transcript = await pending.result()
    headers = pending.headers(transcript)
    format = body.response_format
    if format.endswith("json"):
        task = "translate" if sent.translate else "transcribe"
        return JSONResponse(
            transcript_json(transcript, pending.job.id, format, task, detail), headers=headers
        )
    return PlainTextResponse(render(transcript, format), headers=headers)


def _draft(request: Request, body: TranscriptionForm, *, translate: bool) -> JobDraft:
    format = body.response_format
    extras = body.model_extra or {}
    ignored = IgnoredFields()
    has_channel_speakers = body.split_channels or extras.get("channel_names")
    fields = {
        **body.model_dump(include={"prompt", "keywords", "num_speakers", "split_channels"}),
        "audio": AUDIO_PLACEHOLDER,
        "unit": unit_for(body.model),
        "language": choose_language(body.language, body.languages, ignored),
        "translate": translate,
        # Subtitles need word timestamps, since their cues are cut between words.
        "words": "word" in body.timestamp_granularities or format in ("srt", "vtt"),
        "scores": format == "verbose_json",
        "diarize": format == "diarized_json" and not has_channel_speakers,
        "voices": body.known_speaker_names,
    }
    draft = draft_job(request, TranscribeRequest, fields, body, ignored=ignored)
    draft.options = replace(draft.options, references=_speaker_references(body))
    _ignore_what_format_lacks(body, ignored)
    return draft


def _ignore_what_format_lacks(body: TranscriptionForm, ignored: IgnoredFields) -> None:
    format = body.response_format
    if body.stream:
        if format not in ("json", "text", "diarized_json"):
            ignored.add("response_format", "a stream is always events.")
    elif not format.endswith("json"):
        lacking = {"scores", "timestamp_granularities"}
        if format == "text":
            lacking.add("words")
        given = body.model_fields_set | (body.model_extra or {}).keys()
        for name in sorted(lacking & given):
            ignored.add(name, f"{format} has no place for it.")


def _requested_detail(body: TranscriptionForm, sent: TranscribeRequest) -> RequestedDetail:
    extras = body.model_extra or {}
    return RequestedDetail(
        speakers=body.response_format == "diarized_json"
        or sent.diarization is not None
        or sent.split_channels,
        words="word" in body.timestamp_granularities or (sent.words and "words" in extras),
        segments="segment" in body.timestamp_granularities or (sent.scores and "scores" in extras),
    )


def _speaker_references(body: TranscriptionForm) -> dict[str, bytes]:
    """The reference recordings by speaker name. The form has the names and the recordings as parallel lists."""
    if not body.known_speaker_references:
        return {}
    names = TranscribeRequest.parse({"audio": AUDIO_PLACEHOLDER, "voices": body.known_speaker_names}).voices
    if len(names) != len(body.known_speaker_references):
        raise invalid_request("known_speaker_references needs as many different known_speaker_names.")
    return dict(zip(names, map(_decode_data_url, body.known_speaker_references), strict=True))


def _decode_data_url(url: str) -> bytes:
    if prefix := re.match(r"data:[^,]*;base64,", url):
        with suppress(ValueError):
            return base64.b64decode("".join(url[prefix.end() :].split()), validate=True)
    raise invalid_request(
        "known_speaker_references: each must be a data URL, as in data:audio/wav;base64,..."
    )
