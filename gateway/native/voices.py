"""The routes for voices."""

import uuid
from functools import partial
from typing import Any

from fastapi import APIRouter, Request
from pydantic import BaseModel, ConfigDict
from starlette.responses import JSONResponse, Response

from speechfleet.client.event_loop import FILES, off_loop
from speechfleet.client.voices import checked_name
from speechfleet.contract.errors import FleetError
from speechfleet.contract.limits import MAX_REFERENCE_BYTES
from speechfleet.contract.voices import VoiceInfo
from speechfleet.gateway.bodies import described, parse, read_form
from speechfleet.gateway.calls import client_of, fleet_of
from speechfleet.gateway.errors import error_response
from speechfleet.gateway.fields import Ignored
from speechfleet.store.redis.client import without_secrets

router = APIRouter(prefix="/v1/audio/voices")


class VoiceForm(BaseModel):
    model_config = ConfigDict(extra="allow")

    name: str
    nonce: uuid.UUID | None = None


@router.get("")
async def list_voices(request: Request, details: bool = False) -> dict[str, Any]:
    voices = await client_of(request).voices.list()
    return {
        "voices": [
            {"id": each.name, "name": each.name} | (_details(each) if details else {}) for each in voices
        ]
    }


@router.post("", openapi_extra=described(form=VoiceForm))
async def add_voice(request: Request) -> Response:
    async with read_form(request, MAX_REFERENCE_BYTES, staged=False) as form:
        asked, ignored = parse(VoiceForm, form.fields()), Ignored()
        args = (checked_name(asked.name), form.audio, form.audio.name, str(asked.nonce or uuid.uuid4()))
        voice = await off_loop(partial(fleet_of(request).transport.add_voice, *args), threads=FILES)
    ignored.add_unknown(asked.model_extra or {})
    own = {
        "id": voice.name,
        "object": "audio.voice",
        "type": "audio_sample",
        "created_at": int(voice.created or 0),
    }
    warnings = {"warnings": [each.model_dump() for each in ignored.warnings]} if ignored.reasons else {}
    return JSONResponse(own | _details(voice) | warnings, headers=ignored.headers)


@router.get("/{name:path}")
async def export_voice(request: Request, name: str) -> Response:
    """The ZIP file that `voices export` writes."""
    try:
        packed = await off_loop(
            partial(fleet_of(request).transport.export_voice, checked_name(name)), threads=FILES
        )
    except FleetError as error:
        return _refusal(error)
    return Response(packed, media_type="application/zip")


@router.delete("/{name:path}", response_model=None)
async def remove_voice(request: Request, name: str) -> dict[str, Any] | Response:
    try:
        await client_of(request).voices.remove(name)
    except FleetError as error:
        return _refusal(error)
    return {"id": name, "object": "audio.voice.deleted", "deleted": True}


def _refusal(error: FleetError) -> Response:
    return error_response(error, 404 if error.code == "unknown_voice" else None)


def _details(voice: VoiceInfo) -> dict[str, Any]:
    for entry in voice.derived:
        entry.url = without_secrets(entry.url)
    return voice.model_dump()
