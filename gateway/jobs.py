"""The routes under /v1/jobs: sending any job without waiting for it, and looking it up later."""

import json
from contextlib import suppress
from typing import Any, Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel, ConfigDict, Field
from starlette.responses import Response

from speechfleet.client.event_loop import off_loop
from speechfleet.client.submitting import AUDIO_PLACEHOLDER, Options
from speechfleet.contract.names import suggest
from speechfleet.contract.requests import REQUESTS, Priority, SpeakRequest
from speechfleet.contract.status import JobInfo, State
from speechfleet.gateway.bodies import described, is_form, parse, read_form, read_json
from speechfleet.gateway.calls import StreamedResponse, client_of, fleet_of, settings_of, until_disconnect
from speechfleet.gateway.errors import refusal
from speechfleet.gateway.speech import MEDIA_TYPES
from speechfleet.gateway.webhooks import is_listed, shown
from speechfleet.store.files.input_roots import is_within

router = APIRouter(prefix="/v1/jobs")

_TASKS = {task.removeprefix("speechfleet."): kind for task, kind in REQUESTS.items()}
_JSON_FIELDS = ("metadata", "payload")


class JobForm(BaseModel):
    """All other fields are those of the task's request."""

    model_config = ConfigDict(extra="allow")

    task: str = Field(default="transcribe", examples=list(_TASKS))
    priority: Priority = "normal"
    idempotency_key: str | None = None
    webhook: str | None = Field(default=None, max_length=2_000)


@router.post("", status_code=202, openapi_extra=described(json=JobForm, form=JobForm))
async def submit(request: Request) -> Response:
    if not is_form(request):
        return await _accept(request, await read_json(request, JobForm), None)
    async with read_form(request, settings_of(request).max_upload_bytes) as form:
        fields = form.fields(("keywords", "voices"))
        for name in fields.keys() & _JSON_FIELDS:
            with suppress(ValueError, RecursionError):
                fields[name] = json.loads(fields[name])
        return await _accept(request, parse(JobForm, fields), form.file)


@router.get("")
async def list_jobs(
    request: Request, state: State | None = None, unit: str | None = None, limit: int = 100
) -> Response:
    found = await client_of(request).jobs(state=state, unit=unit, limit=limit)
    return Response(f'{{"jobs":[{",".join(map(shown, found))}]}}', media_type="application/json")


@router.get("/{id}", response_model=JobInfo)
async def show(request: Request, id: str) -> Response:
    return _answer(await (await client_of(request).job(id)).info())


@router.get("/{id}/audio")
async def fetch_audio(request: Request, id: str) -> Response:
    job = await client_of(request).job(id)
    if (info := await job.info()).task != SpeakRequest.task or not info.result:
        raise refusal(f"Job {id} has no audio: it is {info.state}, and only speech that succeeded has any.")
    return await StreamedResponse.begin(request, job, job.stream(), MEDIA_TYPES[info.result["format"]])


@router.delete("/{id}", response_model=JobInfo)
async def end(request: Request, id: str) -> Response:
    """Cancel a job that waits or runs. Erase one that has ended."""
    job = await client_of(request).job(id)
    was_open, info = await job.cancel(), await job.info()
    if not was_open:
        await job.delete()
    return _answer(info)


def _answer(info: JobInfo, status: Literal[200, 202] = 200) -> Response:
    return Response(
        shown(info),
        status,
        {"Location": f"{router.prefix}/{info.id}"} if status == 202 else None,
        "application/json",
    )


async def _accept(request: Request, form: JobForm, file: Any) -> Response:
    fields = dict(form.model_extra or {})
    if (kind := _TASKS.get(form.task.removeprefix("speechfleet."))) is None:
        raise refusal(f"task must be one of {', '.join(_TASKS)}{suggest(form.task, _TASKS, 0.6)}")
    if form.webhook and not is_listed(form.webhook, settings_of(request)):
        raise refusal("webhook must lie under one of the gateway's webhook_prefixes.")
    location = fields.get("audio")
    if "audio" not in kind.model_fields and file is not None:
        raise refusal(f"{form.task} takes no file.")
    if "audio" in kind.model_fields:
        if (file is None) == (location is None) or (
            file is None and not await _is_readable(request, location)
        ):
            raise refusal(
                "Upload the audio as `file`, or give as `audio` a URL within the workers' input_roots."
            )
        fields["audio"] = location or AUDIO_PLACEHOLDER
    key = form.idempotency_key or request.headers.get("idempotency-key")
    options = Options(form.priority, key, in_place=bool(location), webhook=form.webhook or None)
    sending = client_of(request).submit(kind, fields, options, location or file)
    return _answer(await (await until_disconnect(request.receive, sending)).info(), 202)


async def _is_readable(request: Request, location: object) -> bool:
    """Whether a caller may name this URL: it must be within `input_roots`, and outside the fleet's own storage."""
    fleet = fleet_of(request)
    if not isinstance(location, str) or location.startswith(("/", "file:")):
        return False
    *roots, storage = await off_loop(fleet.input_roots)
    return is_within(location, roots) and not is_within(location, [storage])
