"""The route that transcribes or translates a recording, and the five forms of its response."""

import csv
import io
import json
from functools import partial
from typing import Any, Literal
from urllib.parse import quote

from fastapi import APIRouter, Request
from starlette.responses import Response

from speechfleet.client import render
from speechfleet.client.event_loop import off_loop
from speechfleet.contract.requests import TranscribeRequest
from speechfleet.contract.results import Segment, Transcript
from speechfleet.gateway.asr.upload import UploadOptions, openapi_for, read_upload
from speechfleet.gateway.job_fields import IgnoredFields, JobDraft, JobOptions, draft_job
from speechfleet.gateway.pending_jobs import PendingJob
from speechfleet.gateway.responses import confidence_of, whisper_segment

router = APIRouter()

#: A response has no place for the results of steps, or for a redacted recording.
_JOB_FIELDS = (TranscribeRequest.model_fields.keys() | JobOptions.model_fields.keys()) - {
    "audio",
    "then",
    "redact_audio",
}


class TranscriptionOptions(UploadOptions):
    task: Literal["transcribe", "translate"] = "transcribe"
    language: str | None = None
    initial_prompt: str | None = None
    output: Literal["txt", "vtt", "srt", "tsv", "json"] = "txt"
    word_timestamps: bool = False
    vad_filter: bool = True
    diarize: bool = False
    min_speakers: int | None = None
    max_speakers: int | None = None


@router.post("/asr", openapi_extra=openapi_for(TranscriptionOptions))
async def transcribe(request: Request) -> Response:
    """Transcribe a recording, as whisper-asr-webservice does."""
    async with read_upload(request, TranscriptionOptions) as (options, form):
        pending = await PendingJob.send(request, _draft(request, options), form.file)
    transcript: Transcript = await pending.result()
    headers = pending.headers(transcript) | {
        "Asr-Engine": "speechfleet",
        "Content-Disposition": f'attachment; filename="{quote(form.filename)}.{options.output}"',
    }
    text = await off_loop(partial(_write, transcript, options.output))
    media_type = "application/json" if options.output == "json" else "text/plain"
    return Response(text, headers=headers, media_type=media_type)


def _draft(request: Request, options: TranscriptionOptions) -> JobDraft:
    ignored = IgnoredFields()
    fields = options.job_fields | {
        "language": options.language,
        "prompt": options.initial_prompt,
        "translate": options.task == "translate",
        # Subtitles need word timestamps, since their cues are cut between words.
        "words": options.output in ("srt", "vtt") or (options.word_timestamps and options.output == "json"),
        "scores": options.output == "json",
    }
    speaker_fields = options.model_dump(
        include={"diarize", "min_speakers", "max_speakers"}, exclude_none=True
    )
    if options.diarize:
        fields |= speaker_fields
    else:
        for name in sorted(speaker_fields.keys() - {"diarize"}):
            ignored.add(name, "it needs diarize=true.")
    if options.word_timestamps and not fields["words"]:
        ignored.add("word_timestamps", f"{options.output} has no place for it.")
    if not options.vad_filter:
        ignored.add("vad_filter", "audio with no speech is always skipped.")
    return draft_job(request, TranscribeRequest, fields, options, allowed_extras=_JOB_FIELDS, ignored=ignored)


def _write(transcript: Transcript, output: str) -> str:
    match output:
        case "txt":
            return "".join(f"{_line(segment)}\n" for segment in transcript.segments)
        case "tsv":
            return _tsv_in_milliseconds(transcript)
        case "json":
            return json.dumps(_whisper_json(transcript))
    return render(transcript, output)


def _line(segment: Segment) -> str:
    return f"[{segment.speaker}]: {segment.text}" if segment.speaker else segment.text


def _tsv_in_milliseconds(transcript: Transcript) -> str:
    header, *rows = csv.reader(io.StringIO(render(transcript, "tsv")), delimiter="\t")
    table = io.StringIO()
    writer = csv.writer(table, delimiter="\t", lineterminator="\n")
    writer.writerow(header)
    for start, end, *texts in rows:
        writer.writerow([round(1000 * float(start)), round(1000 * float(end)), *texts])
    return table.getvalue()


def _whisper_json(transcript: Transcript) -> dict[str, Any]:
    segments = []
    for number, segment in enumerate(transcript.segments):
        words = [
            word.model_dump(exclude={"confidence"}, exclude_none=True) | {"probability": confidence_of(word)}
            for word in segment.words or ()
        ]
        segments.append(whisper_segment(number, segment) | ({"words": words} if words else {}))
    body = {"text": transcript.text, "segments": segments, "language": transcript.language}
    return body | transcript.model_dump(include={"warnings"}, exclude_defaults=True)
