"""The route that detects a recording's language. Bazarr sends it whole films, so it transcribes only their start."""

from contextlib import aclosing, suppress
from functools import lru_cache, partial

from fastapi import APIRouter, Request
from starlette.responses import JSONResponse, Response

from speechfleet.client import AsyncJob
from speechfleet.client.event_loop import off_loop
from speechfleet.contract.errors import FleetError
from speechfleet.contract.kinds import WHISPER_LANGUAGES
from speechfleet.contract.languages import NAMES
from speechfleet.contract.requests import TranscribeRequest
from speechfleet.contract.results import Transcript
from speechfleet.contract.words import join_texts
from speechfleet.gateway.asr.upload import UploadOptions, openapi_for, read_upload
from speechfleet.gateway.context import fleet_config_of
from speechfleet.gateway.job_fields import draft_job
from speechfleet.gateway.pending_jobs import PendingJob
from speechfleet.gateway.responses import job_headers
from speechfleet.host.text_language import TextLanguageDetector

router = APIRouter()

#: About a minute of speech. It is counted in UTF-8 bytes, so that CJK counts for more.
_ENOUGH_TEXT_BYTES = 800


@router.post("/detect-language", openapi_extra=openapi_for(UploadOptions))
async def detect_language(request: Request) -> Response:
    """Detect the language of a recording's first speech, as whisper-asr-webservice does."""
    async with read_upload(request, UploadOptions) as (options, form):
        draft = draft_job(
            request, TranscribeRequest, options.job_fields, options, allowed_extras=("track", "priority")
        )
        pending = await PendingJob.send(request, draft, form.file)
    try:
        text, reported = await pending.wait_for(_first_speech(pending.job))
    finally:
        # This stops the job, and frees its copy of the audio. The part that it has done still counts as usage.
        with suppress(FleetError):
            await pending.job.delete()
    fleet_config = await fleet_config_of(request)
    unit = fleet_config.units[fleet_config.unit_for(TranscribeRequest.parse(draft.fields))]
    # Mandarin in traditional characters is easily taken for Cantonese, which Bazarr doesn't know.
    candidates = tuple(code for code in unit.languages or WHISPER_LANGUAGES if code != "yue")
    language, confidence = await off_loop(partial(_identify, text, reported, candidates))
    body = {
        "detected_language": NAMES.get(language or "", language),
        "language_code": language,
        "confidence": round(confidence, 3),
    }
    return JSONResponse(
        body | draft.ignored.json_fields, headers=job_headers(pending.job.id) | draft.ignored.headers
    )


async def _first_speech(job: AsyncJob[Transcript]) -> tuple[str, str | None]:
    """The first text, however long the music before it. If that is all the text, also the job's language."""
    text = ""
    async with aclosing(job.stream()) as segments:
        async for segment in segments:
            text = join_texts([text, segment.text])
            if len(text.encode()) >= _ENOUGH_TEXT_BYTES:
                return text, None
    return text, (await job.result()).language


def _identify(text: str, reported: str | None, candidates: tuple[str, ...]) -> tuple[str | None, float]:
    """The language, and the probability that the text is in it. A streamed segment doesn't name its language."""
    if not text:
        return None, 0
    detector = _detector(candidates)
    language = reported or detector(text)
    if len(candidates) == 1:
        return language, 1
    return language, float(detector.probabilities(text).get(language or "", 0))


@lru_cache(maxsize=4)
def _detector(candidates: tuple[str, ...]) -> TextLanguageDetector:
    return TextLanguageDetector(candidates)
