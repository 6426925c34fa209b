"""Deepgram's route for a recording, which is the request's body or is at a URL."""

import hashlib
import json
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel, ConfigDict, Field, field_validator
from starlette.responses import JSONResponse, Response

from speechfleet.client.event_loop import off_loop
from speechfleet.contract.errors import FleetError
from speechfleet.contract.requests import TranscribeRequest
from speechfleet.contract.results import Transcript
from speechfleet.contract.status import JobInfo
from speechfleet.gateway.bodies import openapi_body, openapi_query, read_file, read_json
from speechfleet.gateway.context import is_allowed_input, settings_of
from speechfleet.gateway.deepgram.alternatives import current_time
from speechfleet.gateway.deepgram.errors import error_json
from speechfleet.gateway.deepgram.query import ListenQuery
from speechfleet.gateway.deepgram.response import ResponseOptions, response_json
from speechfleet.gateway.errors import invalid_request, status_of
from speechfleet.gateway.job_fields import MAX_WEBHOOK_CHARACTERS, IgnoredFields, JobDraft, check_webhook
from speechfleet.gateway.pending_jobs import PendingJob
from speechfleet.gateway.responses import job_headers
from speechfleet.gateway.webhooks import WebhookMessage

router = APIRouter()

#: The name under which a job's `webhook_format` has the options of its callback.
CALLBACK_FORMAT = "deepgram"
#: The fleet's own fields and options that the query may have too.
_JOB_FIELDS = (
    "prompt",
    "translate",
    "track",
    "num_speakers",
    "min_speakers",
    "max_speakers",
    "priority",
    "idempotency_key",
    "admission_timeout",
)


class RecordingQuery(ListenQuery):
    diarize: bool = False
    #: Naming any model turns diarization on.
    diarize_model: str | None = None
    #: `true`, `false`, or the languages to choose from.
    detect_language: list[str] = Field(default=[])
    paragraphs: bool = False
    utterances: bool = False
    utt_split: float = Field(default=0.8, ge=0, allow_inf_nan=False)
    callback: str | None = Field(default=None, max_length=MAX_WEBHOOK_CHARACTERS)
    callback_method: Literal["POST", "PUT"] = "POST"

    @field_validator("callback_method", mode="before")
    @classmethod
    def _any_case(cls, method: str) -> str:
        return method.upper()

    @field_validator("detect_language")
    @classmethod
    def _without_false(cls, values: list[str]) -> list[str]:
        return [value.lower() for value in values if value.lower() != "false"]

    @property
    def wants_speakers(self) -> bool:
        return self.diarize or bool(self.diarize_model)


class RemoteAudio(BaseModel):
    model_config = ConfigDict(extra="allow")

    url: str


def _openapi() -> dict[str, Any]:
    body = openapi_body(json=RemoteAudio)
    body["requestBody"]["content"]["application/octet-stream"] = {
        "schema": {"type": "string", "format": "binary"}
    }
    return body | openapi_query(RecordingQuery)


@router.post("/v1/listen", openapi_extra=_openapi())
async def listen(request: Request) -> Response:
    """Transcribe a recording, as Deepgram's API does."""
    query = RecordingQuery.of(request)
    draft = await _draft(request, query)
    if request.headers.get("content-type", "").lower().startswith("application/json"):
        url = await _read_url(request, draft.ignored)
        draft.fields["audio"] = url
        draft.options = replace(draft.options, in_place=True)
        pending, options = await _send(request, query, draft, url, sha256="")
    else:
        digest = hashlib.sha256()
        max_bytes = settings_of(request).max_upload_bytes
        async with read_file(request, max_bytes, query.raw_format, digest.update) as file:
            pending, options = await _send(request, query, draft, file, digest.hexdigest())
    job_id = pending.job.id
    headers = {"dg-request-id": job_id}
    if query.callback:
        return JSONResponse(
            {"request_id": job_id}, headers=headers | job_headers(job_id) | draft.ignored.headers
        )
    transcript: Transcript = await pending.wait_for(pending.job.result())
    body = await off_loop(partial(_response_text, transcript, job_id, options))
    return Response(body, headers=headers | pending.headers(transcript), media_type="application/json")


def callback_message(info: JobInfo, stored_options: Any) -> WebhookMessage:
    """A callback gets what the request would have been answered with."""
    options = ResponseOptions.model_validate(stored_options)
    if info.state == "succeeded":
        body = response_json(Transcript.model_validate(info.result), info.id, options)
    else:
        cause = info.error
        error = (
            FleetError(cause.code, cause.message) if cause else FleetError("cancelled", "It was cancelled.")
        )
        body = error_json(error, status_of(error), info.id)
    return WebhookMessage(body, options.callback_method)


async def _draft(request: Request, query: RecordingQuery) -> JobDraft:
    ignored = IgnoredFields()
    fields: dict[str, Any] = {
        "split_channels": query.multichannel,
        "diarize": query.wants_speakers and not query.multichannel,
    }
    if query.wants_speakers and query.multichannel:
        ignored.add("diarize", "with multichannel, each channel is taken for one speaker.")
    if query.detect_language:
        fields["language"] = _only_candidate(query.detect_language, ignored)
    if query.callback:
        check_webhook(request, query.callback, "callback")
    return await query.draft(request, fields, _JOB_FIELDS, ignored, "normal")


def _only_candidate(detect_language: list[str], ignored: IgnoredFields) -> str | None:
    candidates = [value for value in detect_language if value not in ("true", "1")]
    if len(candidates) > 1:
        ignored.add(
            "detect_language", "the language is detected among all of the model's, and not only these."
        )
    return candidates[0] if len(candidates) == 1 else None


async def _read_url(request: Request, ignored: IgnoredFields) -> str:
    body = await read_json(request, RemoteAudio, is_query_read=True)
    ignored.add_unknown(body.model_extra or {})
    if not await is_allowed_input(request, body.url):
        raise invalid_request(
            "url must lie within the workers' input_roots, and for a named key also within its own. "
            "Or send the audio as the request's body."
        )
    return body.url


async def _send(
    request: Request, query: RecordingQuery, draft: JobDraft, audio: Any, sha256: str
) -> tuple[PendingJob, ResponseOptions]:
    sent = TranscribeRequest.parse(draft.fields)
    options = ResponseOptions(
        unit=sent.unit or sent.default_unit,
        created=current_time(),
        sha256=sha256,
        is_punctuated=query.is_punctuated or query.paragraphs,
        is_multichannel=query.multichannel,
        has_speakers=query.wants_speakers or sent.diarization is not None,
        has_paragraphs=query.paragraphs or query.smart_format,
        reports_language=bool(query.detect_language) or sent.language is None,
        utterance_pause_seconds=query.utt_split if query.utterances else None,
        echoed_metadata=query.echoed_metadata,
        ignored=draft.ignored,
        callback_method=query.callback_method,
    )
    if query.callback:
        webhook_format = {CALLBACK_FORMAT: options.model_dump(mode="json")}
        draft.options = replace(draft.options, webhook=query.callback, webhook_format=webhook_format)
    return await PendingJob.send(request, draft, audio), options


def _response_text(transcript: Transcript, job_id: str, options: ResponseOptions) -> str:
    return json.dumps(response_json(transcript, job_id, options))
