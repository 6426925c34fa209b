"""What a job has made: its result as a file, its audio, and for the fleet's own client its log and sentences."""

import json
import re
from collections.abc import AsyncGenerator, Iterator
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Request
from starlette.responses import Response

from speechfleet.client import render
from speechfleet.client.event_loop import FILES, off_loop
from speechfleet.contract.errors import FleetError
from speechfleet.contract.requests import REQUESTS
from speechfleet.contract.results import Diarization, Generation, Result, Speech, Transcript, speech_in
from speechfleet.contract.status import JobInfo
from speechfleet.gateway.calls import (
    StreamedResponse,
    client_of,
    find_job,
    fleet_of,
    headers_of,
    until_disconnect,
)
from speechfleet.gateway.errors import refusal
from speechfleet.store.jobs.output_log import LogPage

router = APIRouter(prefix="/v1/jobs/{id}")

MEDIA_TYPES = {"mp3": "audio/mpeg", "opus": "audio/ogg", "mulaw": "audio/basic"} | {
    name: f"audio/{name}" for name in ("wav", "flac", "aac", "pcm")
}
_TEXT_TYPES = {"vtt": "text/vtt", "tsv": "text/tab-separated-values"}
#: Within the timeout of the gateway's connections to Redis.
_MAX_LOG_SECONDS = 2


def rendered(info: JobInfo, format: str, max_line_chars: int, max_lines: int) -> Response:
    if info.error:
        raise FleetError(info.error.code, info.error.message)
    if info.result is None:
        raise FleetError("wait_timeout", f"Job {info.id} is still {info.state}. Ask again, or with `wait`.")
    result = REQUESTS[info.task].result.model_validate(info.result) if info.task in REQUESTS else None
    if isinstance(result, Generation) and format == "text":
        text = result.text + "\n"
    elif isinstance(result, Speech) and not result.segments:
        raise refusal(f"Speech can be written as {format} only if its job had `words`.")
    elif isinstance(result, Transcript | Diarization | Speech) and isinstance(result, Diarization) == (
        format == "rttm"
    ):
        text = render(result, format, max_line_chars=max_line_chars, max_lines=max_lines)
    else:
        raise refusal(f"The result of {info.task} can't be written as {format}.")
    headers = headers_of(info.id, result.warnings)
    return Response(
        text.encode(errors="replace"), headers=headers, media_type=_TEXT_TYPES.get(format, "text/plain")
    )


@router.get("/audio")
async def fetch_audio(request: Request, id: str) -> Response:
    """A `Range` of the form `bytes=N-` resumes a download."""
    transport = fleet_of(request).transport
    info = await off_loop(partial(transport.info, await find_job(request, id)))
    kind = REQUESTS[info.task].result if info.task in REQUESTS else Result
    if not (speech := info.result and speech_in(kind.model_validate(info.result))):
        raise refusal(f"Job {id} has no audio: it is {info.state}, and only speech that succeeded has any.")
    asked = re.fullmatch(r"bytes=(\d{1,15})-", request.headers.get("range", ""))
    start = int(asked[1]) if asked and int(asked[1]) < speech.bytes else 0
    headers = headers_of(info.id) | {"Content-Length": str(speech.bytes - start)}
    headers |= {"Content-Range": f"bytes {start}-{speech.bytes - 1}/{speech.bytes}"} if start else {}
    chunks = _off_loop(transport.read_audio(info.id, speech, start))
    return StreamedResponse(
        await anext(chunks, b""), chunks, MEDIA_TYPES[speech.format], headers, 206 if start else 200
    )


@router.get("/log")
async def read_log(
    request: Request,
    id: str,
    after: Annotated[str, Query(pattern=r"^[0-9]{1,15}(-[0-9]{1,15})?$")] = "0",
    wait: Annotated[float, Query(ge=0, le=_MAX_LOG_SECONDS)] = 0,
) -> Response:
    reading = fleet_of(request).transport.read_log(await find_job(request, id), after, wait)
    page = await until_disconnect(request.receive, client_of(request).run(reading))
    return Response(_without_storage(page).model_dump_json(), media_type="application/json")


@router.get("/sentences/{name}")
async def fetch_sentence(request: Request, id: str, name: str) -> Response:
    read = partial(fleet_of(request).read_sentence, await find_job(request, id), name)
    return Response(await off_loop(read, threads=FILES), media_type="application/octet-stream")


def _without_storage(page: LogPage) -> LogPage:
    """A sentence goes by its name alone, since a storage's URL may hold a login."""
    for _, entry in page.entries:
        if '"url":' in entry.get("segments", ""):
            outputs = json.loads(entry["segments"])
            named = [
                each | {"url": each["url"].rpartition("/")[2]} if "url" in each else each for each in outputs
            ]
            entry["segments"] = json.dumps(named)
    return page


async def _off_loop(chunks: Iterator[bytes]) -> AsyncGenerator[bytes, None]:
    while chunk := await off_loop(partial(next, chunks, b""), threads=FILES):
        yield chunk
