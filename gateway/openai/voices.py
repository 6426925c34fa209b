"""The routes that list, enrol, export and remove voices."""

import uuid
from functools import partial
from typing import Any

from fastapi import APIRouter, Request
from pydantic import BaseModel, ConfigDict
from starlette.responses import JSONResponse, Response

from speechfleet.client.event_loop import FILE_THREADS, off_loop
from speechfleet.client.voices import check_voice_name
from speechfleet.contract.errors import FleetError
from speechfleet.contract.limits import MAX_REFERENCE_BYTES
from speechfleet.gateway.bodies import openapi_body, read_form, validate
from speechfleet.gateway.context import blocking_client_of, client_of
from speechfleet.gateway.errors import error_response
from speechfleet.gateway.job_fields import IgnoredFields
from speechfleet.gateway.storage_urls import public_voice

router = APIRouter(prefix="/v1/audio/voices")


class VoiceForm(BaseModel):
    model_config = ConfigDict(extra="allow")

    name: str
    nonce: uuid.UUID | None = None


@router.get("")
async def list_voices(request: Request, details: bool = False) -> dict[str, Any]:
    """List the built-in and the enrolled voices."""
    listed = []
    for voice in await client_of(request).voices.list():
        entry = {"id": voice.name, "name": voice.name}
        if details:
            entry |= public_voice(voice)
        listed.append(entry)
    return {"voices": listed}


@router.post("", openapi_extra=openapi_body(form=VoiceForm))
async def add_voice(request: Request) -> Response:
    """Enrol a voice from a short recording, or replace the voice of that name."""
    transport = blocking_client_of(request).transport
    async with read_form(request, MAX_REFERENCE_BYTES, in_memory=True) as form:
        body = validate(VoiceForm, form.fields())
        name = check_voice_name(body.name)
        file = form.require_file()
        nonce = str(body.nonce or uuid.uuid4())
        voice = await off_loop(
            partial(transport.add_voice, name, file, file.name, nonce), threads=FILE_THREADS
        )
    ignored = IgnoredFields()
    ignored.add_unknown(body.model_extra or {})
    response = {
        "id": voice.name,
        "object": "audio.voice",
        "type": "audio_sample",
        "created_at": int(voice.created or 0),
        **public_voice(voice),
        **ignored.json_fields,
    }
    return JSONResponse(response, headers=ignored.headers)


@router.get("/{name:path}")
async def export_voice(request: Request, name: str) -> Response:
    """Download a voice as the ZIP file that `voices export` writes."""
    transport = blocking_client_of(request).transport
    try:
        archive = await off_loop(
            partial(transport.export_voice, check_voice_name(name)), threads=FILE_THREADS
        )
    except FleetError as error:
        return _voice_error_response(error)
    return Response(archive, media_type="application/zip")


@router.delete("/{name:path}", response_model=None)
async def remove_voice(request: Request, name: str) -> dict[str, Any] | Response:
    """Remove an enrolled voice, with its recording."""
    try:
        await client_of(request).voices.remove(name)
    except FleetError as error:
        return _voice_error_response(error)
    return {"id": name, "object": "audio.voice.deleted", "deleted": True}


def _voice_error_response(error: FleetError) -> Response:
    """An unknown voice is 404 when the path names it, though it is 400 when a job's field does."""
    return error_response(error, 404 if error.code == "unknown_voice" else None)
