"""A job's outputs: its result as a file, its audio, and the log and sentences that the fleet's own client streams."""

import re
from collections.abc import AsyncGenerator, Iterator
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Request
from starlette.responses import Response

from speechfleet.client import render
from speechfleet.client.event_loop import FILE_THREADS, off_loop
from speechfleet.client.transports.base import no_audio_error
from speechfleet.contract.errors import FleetError
from speechfleet.contract.requests import REQUESTS
from speechfleet.contract.results import Diarization, Generation, Result, Speech, Transcript, audio_in
from speechfleet.contract.status import JobInfo
from speechfleet.gateway.context import blocking_client_of, client_of, find_job_id
from speechfleet.gateway.disconnects import until_disconnect
from speechfleet.gateway.errors import invalid_request
from speechfleet.gateway.responses import AUDIO_MEDIA_TYPES, StreamedResponse, job_headers
from speechfleet.gateway.storage_urls import hide_in_log

router = APIRouter(prefix="/v1/jobs/{id}")

_TEXT_MEDIA_TYPES = {"md": "text/markdown", "vtt": "text/vtt", "tsv": "text/tab-separated-values"}
#: A long poll of a job's log is one blocking Redis read, which must end within the connection's socket timeout.
_MAX_LOG_WAIT_SECONDS = 2


def result_as_file(
    info: JobInfo, format: str, max_line_chars: int, max_lines: int, speaker_labels: bool
) -> Response:
    if info.error:
        raise FleetError(info.error.code, info.error.message)
    if info.result is None:
        raise FleetError("wait_timeout", f"Job {info.id} is still {info.state}. Ask again, or with `wait`.")
    result = _typed_result(info)
    if isinstance(result, Speech) and not result.segments:
        raise invalid_request(f"Speech can be written as {format} only if its job had `words`.")
    if isinstance(result, Generation) and format == "text":
        text = result.text + "\n"
    elif isinstance(result, Diarization) and format == "rttm":
        text = render(result, format)
    elif isinstance(result, Transcript | Speech) and format != "rttm":
        text = render(
            result, format, max_line_chars=max_line_chars, max_lines=max_lines, speaker_labels=speaker_labels
        )
    else:
        raise invalid_request(f"The result of {info.task} can't be written as {format}.")
    headers = job_headers(info.id, result.warnings)
    media_type = _TEXT_MEDIA_TYPES.get(format, "text/plain")
    return Response(text.encode(errors="replace"), headers=headers, media_type=media_type)


@router.get("/audio")
async def fetch_audio(request: Request, id: str) -> Response:
    """Download a job's speech or redacted recording. A `Range` header of the form `bytes=N-` resumes a download."""
    transport = blocking_client_of(request).transport
    job_id = await find_job_id(request, id)
    info = await off_loop(partial(transport.info, job_id))
    if info.result is None:
        raise invalid_request(f"Job {id} has no audio: it is {info.state}.")
    if (audio := audio_in(_typed_result(info))) is None:
        raise no_audio_error(id)
    start = _range_start(request, audio.bytes)
    headers = job_headers(info.id) | {"Content-Length": str(audio.bytes - start)}
    if start:
        headers["Content-Range"] = f"bytes {start}-{audio.bytes - 1}/{audio.bytes}"
    chunks = _read_off_loop(transport.read_audio(info.id, audio, start))
    first = await anext(chunks, b"")
    return StreamedResponse(first, chunks, AUDIO_MEDIA_TYPES[audio.format], headers, 206 if start else 200)


@router.get("/log")
async def read_log(
    request: Request,
    id: str,
    after: Annotated[str, Query(pattern=r"^[0-9]{1,15}(-[0-9]{1,15})?$")] = "0",
    wait: Annotated[float, Query(ge=0, le=_MAX_LOG_WAIT_SECONDS)] = 0,
) -> Response:
    """Read what a job has put out so far, from the entry after `after`."""
    job_id = await find_job_id(request, id)
    reading = blocking_client_of(request).transport.read_log(job_id, after, wait)
    page = await until_disconnect(request.receive, client_of(request).run(reading))
    hide_in_log(page)
    return Response(page.model_dump_json(), media_type="application/json")


@router.get("/sentences/{name}")
async def fetch_sentence(request: Request, id: str, name: str) -> Response:
    """Download one spoken sentence that a speech job's log names."""
    job_id = await find_job_id(request, id)
    audio = await off_loop(
        partial(blocking_client_of(request).read_sentence, job_id, name), threads=FILE_THREADS
    )
    return Response(audio, media_type="application/octet-stream")


def _typed_result(info: JobInfo) -> Result:
    result_class = REQUESTS[info.task].result if info.task in REQUESTS else Result
    return result_class.model_validate(info.result)


def _range_start(request: Request, size: int) -> int:
    """The offset that a `Range: bytes=N-` header asks for. Any other range gets the whole file."""
    match = re.fullmatch(r"bytes=(\d{1,15})-", request.headers.get("range", ""))
    start = int(match[1]) if match else 0
    return start if start < size else 0


async def _read_off_loop(chunks: Iterator[bytes]) -> AsyncGenerator[bytes, None]:
    while chunk := await off_loop(partial(next, chunks, b""), threads=FILE_THREADS):
        yield chunk
