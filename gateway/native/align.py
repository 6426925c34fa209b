"""The route for forced alignment, which times the words of a known text in a recording."""

from typing import Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel, ConfigDict, Field
from starlette.responses import Response

from speechfleet.client import render
from speechfleet.client.options import AUDIO_PLACEHOLDER
from speechfleet.contract.requests import AlignRequest
from speechfleet.contract.results import Transcript
from speechfleet.contract.string_fields import decode_form_values
from speechfleet.gateway.bodies import openapi_body, read_form, validate
from speechfleet.gateway.context import settings_of
from speechfleet.gateway.job_fields import draft_job
from speechfleet.gateway.pending_jobs import PendingJob
from speechfleet.gateway.storage_urls import hide_in_result

router = APIRouter()


class AlignForm(BaseModel):
    model_config = ConfigDict(extra="allow")

    text: str = Field(min_length=1)
    model: str | None = None
    language: str | None = None
    response_format: Literal["json", "md", "srt", "vtt", "tsv"] = "json"


@router.post("/v1/align", openapi_extra=openapi_body(form=AlignForm))
async def align(request: Request) -> Response:
    """Time each word of a known text in its recording."""
    async with read_form(request, settings_of(request).max_upload_bytes) as form:
        body = validate(AlignForm, decode_form_values(form.fields()))
        fields = {
            "audio": AUDIO_PLACEHOLDER,
            "text": body.text,
            "language": body.language,
            "unit": body.model,
        }
        draft = draft_job(request, AlignRequest, fields, body)
        pending = await PendingJob.send(request, draft, form.require_file())
    transcript: Transcript = await pending.result()
    hide_in_result(transcript, pending.job.id)
    text = render(transcript, body.response_format)
    media_type = "application/json" if body.response_format == "json" else "text/plain"
    return Response(text, headers=pending.headers(transcript), media_type=media_type)
