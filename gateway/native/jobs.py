"""The routes that send, list, poll and change jobs. The routes for a job's outputs are in `outputs.py`."""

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

from speechfleet.client.event_loop import FILE_THREADS, off_loop
from speechfleet.client.fleet import check_listing
from speechfleet.client.options import AUDIO_PLACEHOLDER
from speechfleet.contract import requests
from speechfleet.contract.edits import Edit
from speechfleet.contract.limits import MAX_POLLED_JOBS, MAX_WAIT_SECONDS
from speechfleet.contract.names import suggest
from speechfleet.contract.status import JobInfo, State
from speechfleet.contract.string_fields import LIST_FIELDS, decode_form_values
from speechfleet.gateway.access_log import add_log_fields
from speechfleet.gateway.bodies import (
    is_form,
    openapi_body,
    parse_json_object,
    read_form,
    read_json,
    validate,
)
from speechfleet.gateway.context import (
    blocking_client_of,
    client_of,
    find_job_id,
    is_allowed_input,
    settings_of,
)
from speechfleet.gateway.disconnects import until_disconnect
from speechfleet.gateway.errors import invalid_request
from speechfleet.gateway.job_fields import JobOptions
from speechfleet.gateway.native.outputs import result_as_file
from speechfleet.gateway.storage_urls import public_record
from speechfleet.store.jobs.listing import cursor_of

router = APIRouter()

_SCHEMA_BY_TASK = {task.removeprefix("speechfleet."): schema for task, schema in requests.REQUESTS.items()}
#: A listing's cursor is a job's creation time, a space and its id. In a URL, an underscore stands for the space.
_CURSOR_PREFIX = re.compile(r"\d{10}\.\d{6} ")


class JobForm(JobOptions):
    """A job of any task. The fields of the task's request go beside the ones listed here."""

    model_config = ConfigDict(extra="allow")

    task: str = Field(default="transcribe", examples=list(_SCHEMA_BY_TASK))
    nonce: uuid.UUID | None = None

    @property
    def request_schema(self) -> type[requests.Request]:
        schema = _SCHEMA_BY_TASK.get(self.task.removeprefix("speechfleet."))
        if schema is None:
            hint = suggest(self.task, _SCHEMA_BY_TASK, 0.6)
            raise invalid_request(f"task must be one of {', '.join(_SCHEMA_BY_TASK)}{hint}")
        return schema


@router.post("/v1/jobs", status_code=202, openapi_extra=openapi_body(json=JobForm, form=JobForm))
async def submit(request: Request) -> Response:
    """Send a job of any task, without waiting for its result. Gives its record."""
    if not is_form(request):
        return await _submit(request, await read_json(request, JobForm), file=None)
    async with read_form(request, settings_of(request).max_upload_bytes) as form:
        fields = decode_form_values(form.fields(LIST_FIELDS))
        json_fields = parse_json_object(fields.pop("json", ""))
        return await _submit(request, validate(JobForm, json_fields | fields), form.file)


@router.post("/v1/jobs/check", openapi_extra=openapi_body(json=JobForm))
async def check(request: Request) -> dict[str, str]:
    """Validate a job's fields and voices, without its audio and without sending the job."""
    body = await read_json(request, JobForm)
    schema = body.request_schema
    fields = dict(body.model_extra or {})
    if "audio" in schema.model_fields:
        fields["audio"] = AUDIO_PLACEHOLDER
    await off_loop(partial(blocking_client_of(request).transport.check, schema.parse(fields)))
    return {"status": "ok"}


@router.post("/v1/jobs/cancel")
async def cancel_all(request: Request, unit: str | None = None) -> dict[str, int]:
    """Cancel all of the caller's queued and running jobs."""
    transport = blocking_client_of(request).transport
    return {"cancelled": await off_loop(partial(transport.cancel_all, unit), threads=FILE_THREADS)}


@router.get("/v1/jobs")
async def list_jobs(
    request: Request, state: State | None = None, unit: str | None = None, limit: int = 100, after: str = ""
) -> Response:
    """List jobs, newest first. `after` is the `next` of the previous page, or a job's id."""
    check_listing(state, limit)
    transport = blocking_client_of(request).transport
    cursor = after.replace("_", " ", 1)
    if after and not _CURSOR_PREFIX.match(cursor):
        job_id = await find_job_id(request, after)
        cursor = cursor_of(await off_loop(partial(transport.info, job_id)))
    found = await off_loop(partial(transport.list_jobs, state, unit, limit + 1, cursor))
    has_more = len(found) > limit
    page = {
        "jobs": [public_record(info) for info in found[:limit]],
        "has_more": has_more,
        "next": cursor_of(found[limit - 1]).replace(" ", "_", 1) if has_more else None,
    }
    return Response(json.dumps(page), media_type="application/json")


@router.get("/v1/progress")
async def show_progress(
    request: Request, id: Annotated[list[str], Query(max_length=MAX_POLLED_JOBS)]
) -> dict[str, Any]:
    """Show the state and progress of several jobs, by their full ids. An unknown job's state is null."""
    found = await off_loop(partial(blocking_client_of(request).transport.read_states, id))
    jobs = [
        {"id": job_id, "state": state, "progress": progress}
        for job_id, (state, progress) in zip(id, found, strict=True)
    ]
    return {"jobs": jobs}


@router.get("/v1/jobs/{id}", response_model=JobInfo)
async def show(
    request: Request,
    id: str,
    format: Literal["json", "text", "md", "srt", "vtt", "tsv", "rttm"] = "json",
    wait: Annotated[float, Query(ge=0, le=MAX_WAIT_SECONDS)] = 0,
    result: bool = True,
    max_line_chars: Annotated[int, Query(ge=0)] = 42,
    max_lines: Annotated[int, Query(ge=0)] = 2,
    speaker_labels: bool = True,
) -> Response:
    """Show a job's record, or its result in `format`. `wait` is how many seconds to wait for the job to end."""
    waiting = client_of(request).run(blocking_client_of(request).info_within(id, wait))
    info = await until_disconnect(request.receive, waiting)
    if format == "json":
        return _record_response(request, info if result else info.model_copy(update={"result": None}))
    add_log_fields(request, job_id=info.id, unit=info.unit)
    return await off_loop(partial(result_as_file, info, format, max_line_chars, max_lines, speaker_labels))


@router.delete("/v1/jobs/{id}", response_model=JobInfo)
async def end(request: Request, id: str, erase: bool = False) -> Response:
    """Cancel a queued or running job, or erase one that has ended. With `erase`, erase the job in either case."""
    job = await client_of(request).job(id)
    was_open = await job.cancel()
    info = await job.info()
    if erase or not was_open:
        await job.delete()
    return _record_response(request, info)


@router.post("/v1/jobs/{id}/cancel")
async def cancel(request: Request, id: str) -> dict[str, Any]:
    """Cancel a job. Unlike DELETE, this route never erases the job, so it is safe to repeat."""
    job = await client_of(request).job(await find_job_id(request, id))
    return {"id": job.id, "cancelled": await job.cancel(), "state": await job.state}


@router.post("/v1/jobs/{id}/retry", response_model=JobInfo)
async def retry(request: Request, id: str, nonce: uuid.UUID | None = None) -> Response:
    """Queue a failed or cancelled job again. Its finished parts are kept."""
    job_id = await find_job_id(request, id)
    transport = blocking_client_of(request).transport
    await off_loop(partial(transport.retry, job_id, str(nonce or uuid.uuid4())))
    return _record_response(request, await off_loop(partial(transport.info, job_id)))


@router.post("/v1/jobs/{id}/edit", openapi_extra=openapi_body(json=Edit))
async def edit(request: Request, id: str, nonce: uuid.UUID | None = None) -> Response:
    """Correct a job's transcript. Gives its record, and as `unmatched` the phrases and names that weren't found."""
    job_id = await find_job_id(request, id)
    body = await read_json(request, Edit)
    editing = partial(blocking_client_of(request).transport.edit, job_id, body, str(nonce or uuid.uuid4()))
    info, unmatched = await off_loop(editing, threads=FILE_THREADS)
    add_log_fields(request, unit=info.unit)
    return Response(json.dumps(public_record(info) | {"unmatched": unmatched}), media_type="application/json")


def _record_response(request: Request, info: JobInfo, status: Literal[200, 202] = 200) -> Response:
    add_log_fields(request, job_id=info.id, unit=info.unit)
    headers = {"Location": f"/v1/jobs/{quote(info.id)}"} if status == 202 else None
    return Response(json.dumps(public_record(info)), status, headers, "application/json")


async def _submit(request: Request, body: JobForm, file: Any) -> Response:
    schema = body.request_schema
    fields = dict(body.model_extra or {})
    body.idempotency_key = body.idempotency_key or request.headers.get("idempotency-key")
    url = fields.get("audio")
    options = replace(body.for_client(request, body.nonce), in_place=bool(url))
    if "audio" in schema.model_fields:
        await _check_audio_source(request, file, url)
        fields["audio"] = url or AUDIO_PLACEHOLDER
    elif file is not None:
        raise invalid_request(f"{body.task} takes no file.")
    job = await until_disconnect(
        request.receive, client_of(request).submit(schema, fields, options, url or file)
    )
    return _record_response(request, await job.info(), 202)


async def _check_audio_source(request: Request, file: Any, url: object) -> None:
    """A job's audio is either an upload or an allowed URL, and never both."""
    if file is not None and url is None:
        return
    if file is None and await is_allowed_input(request, url):
        return
    raise invalid_request(
        "Upload the audio as `file`, or give as `audio` a URL within the workers' input_roots. "
        "A named key also needs that URL within its own input_roots."
    )
