"""The routes under /v1/jobs: sending any job without waiting for it, looking it up, and changing it."""

import json
import re
import uuid
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal
from urllib.parse import quote

from fastapi import APIRouter, Query, Request
from pydantic import ConfigDict, Field
from starlette.responses import Response

from speechfleet.client.event_loop import FILES, off_loop
from speechfleet.client.fleet import check_listing
from speechfleet.client.options import AUDIO_PLACEHOLDER
from speechfleet.contract import requests
from speechfleet.contract.limits import MAX_GLANCED_JOBS, MAX_WAIT_SECONDS
from speechfleet.contract.names import suggest
from speechfleet.contract.status import JobInfo, State
from speechfleet.contract.string_fields import LIST_FIELDS, decode_form_values
from speechfleet.gateway.access_log import note
from speechfleet.gateway.bodies import described, is_form, parse, parse_json, read_form, read_json
from speechfleet.gateway.calls import client_of, find_job, fleet_of, settings_of, until_disconnect
from speechfleet.gateway.errors import refusal
from speechfleet.gateway.fields import JobOptions
from speechfleet.gateway.native.outputs import rendered
from speechfleet.gateway.webhooks import shown
from speechfleet.store.files.input_roots import is_within, may_be_within
from speechfleet.store.jobs.listing import place_of

router = APIRouter()

_TASKS = {task.removeprefix("speechfleet."): kind for task, kind in requests.REQUESTS.items()}


class JobForm(JobOptions):
    """All other fields are those of the task's request."""

    model_config = ConfigDict(extra="allow")

    task: str = Field(default="transcribe", examples=list(_TASKS))
    nonce: uuid.UUID | None = None

    @property
    def kind(self) -> type[requests.Request]:
        if (kind := _TASKS.get(self.task.removeprefix("speechfleet."))) is None:
            raise refusal(f"task must be one of {', '.join(_TASKS)}{suggest(self.task, _TASKS, 0.6)}")
        return kind


@router.post("/v1/jobs", status_code=202, openapi_extra=described(json=JobForm, form=JobForm))
async def submit(request: Request) -> Response:
    if not is_form(request):
        return await _accept(request, await read_json(request, JobForm), None)
    async with read_form(request, settings_of(request).max_upload_bytes) as form:
        fields = decode_form_values(form.fields(LIST_FIELDS))
        return await _accept(request, parse(JobForm, parse_json(fields.pop("json", "")) | fields), form.file)


@router.post("/v1/jobs/check", openapi_extra=described(json=JobForm))
async def check(request: Request) -> dict[str, str]:
    """Whether a job's fields and voices are right, without its audio. It sends nothing."""
    kind = (form := await read_json(request, JobForm)).kind
    fields = (form.model_extra or {}) | ({"audio": AUDIO_PLACEHOLDER} if "audio" in kind.model_fields else {})
    await off_loop(partial(fleet_of(request).transport.check, kind.parse(fields)))
    return {"status": "ok"}


@router.post("/v1/jobs/cancel")
async def cancel_all(request: Request, unit: str | None = None) -> dict[str, int]:
    """Cancel all the caller's jobs that wait or run."""
    return {"cancelled": await off_loop(partial(fleet_of(request).transport.cancel_all, unit), threads=FILES)}


@router.get("/v1/jobs")
async def list_jobs(
    request: Request, state: State | None = None, unit: str | None = None, limit: int = 100, after: str = ""
) -> Response:
    """`after` is the `next` of the page before, or a job's id."""
    check_listing(state, limit)
    transport, place = fleet_of(request).transport, after.replace("_", " ", 1)
    if after and not re.match(r"\d{10}\.\d{6} ", place):
        place = place_of(await off_loop(partial(transport.info, await find_job(request, after))))
    found = await off_loop(partial(transport.list_jobs, state, unit, limit + 1, place))
    more = (
        f'true,"next":{json.dumps(place_of(found[limit - 1]).replace(" ", "_", 1))}'
        if found[limit:]
        else 'false,"next":null'
    )
    return Response(
        f'{{"jobs":[{",".join(map(shown, found[:limit]))}],"has_more":{more}}}', media_type="application/json"
    )


@router.get("/v1/progress")
async def show_progress(
    request: Request, id: Annotated[list[str], Query(max_length=MAX_GLANCED_JOBS)]
) -> dict[str, Any]:
    """Several jobs at once, by their whole ids. An unknown job's state is null."""
    found = zip(id, await off_loop(partial(fleet_of(request).transport.glance, id)), strict=True)
    return {"jobs": [{"id": each, "state": state, "progress": progress} for each, (state, progress) in found]}


@router.get("/v1/jobs/{id}", response_model=JobInfo)
async def show(
    request: Request,
    id: str,
    format: Literal["json", "text", "srt", "vtt", "tsv", "rttm"] = "json",
    wait: Annotated[float, Query(ge=0, le=MAX_WAIT_SECONDS)] = 0,
    result: bool = True,
    max_line_chars: Annotated[int, Query(ge=0)] = 42,
    max_lines: Annotated[int, Query(ge=0)] = 2,
) -> Response:
    """With `wait`, it answers when the job has ended or after that many seconds."""
    info = await until_disconnect(
        request.receive, client_of(request).run(fleet_of(request).info_within(id, wait))
    )
    if format == "json":
        return _answer(request, info if result else info.model_copy(update={"result": None}))
    note(request, job_id=info.id, unit=info.unit)
    return await off_loop(partial(rendered, info, format, max_line_chars, max_lines))


@router.delete("/v1/jobs/{id}", response_model=JobInfo)
async def end(request: Request, id: str, erase: bool = False) -> Response:
    """Cancel a job that waits or runs. Erase one that has ended, or with `erase` any."""
    job = await client_of(request).job(id)
    was_open, info = await job.cancel(), await job.info()
    if erase or not was_open:
        await job.delete()
    return _answer(request, info)


@router.post("/v1/jobs/{id}/cancel")
async def cancel(request: Request, id: str) -> dict[str, Any]:
    """It never erases, so it is safe to repeat."""
    job = await client_of(request).job(await find_job(request, id))
    return {"id": job.id, "cancelled": await job.cancel(), "state": await job.state}


@router.post("/v1/jobs/{id}/retry", response_model=JobInfo)
async def retry(request: Request, id: str, nonce: uuid.UUID | None = None) -> Response:
    job_id, transport = await find_job(request, id), fleet_of(request).transport
    await off_loop(partial(transport.retry, job_id, str(nonce or uuid.uuid4())))
    return _answer(request, await off_loop(partial(transport.info, job_id)))


def _answer(request: Request, info: JobInfo, status: Literal[200, 202] = 200) -> Response:
    note(request, job_id=info.id, unit=info.unit)
    headers = {"Location": f"/v1/jobs/{quote(info.id)}"} if status == 202 else None
    return Response(shown(info), status, headers, "application/json")


async def _accept(request: Request, form: JobForm, file: Any) -> Response:
    kind, fields = form.kind, dict(form.model_extra or {})
    form.idempotency_key = form.idempotency_key or request.headers.get("idempotency-key")
    location = fields.get("audio")
    options = replace(form.for_client(request, form.nonce), in_place=bool(location))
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
    sending = client_of(request).submit(kind, fields, options, location or file)
    return _answer(request, await (await until_disconnect(request.receive, sending)).info(), 202)


async def _is_readable(request: Request, location: object) -> bool:
    """Whether a caller may name this URL: it must be within `input_roots`, and outside the fleet's own storage."""
    if not isinstance(location, str) or location.startswith(("/", "file:")):
        return False
    *roots, storage = await off_loop(fleet_of(request).transport.input_roots)
    return is_within(location, roots) and not may_be_within(location, storage)
