"""A transcript in the shapes of OpenAI's API."""

import zlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from speechfleet.client import AsyncJob
from speechfleet.contract.languages import NAMES
from speechfleet.contract.results import JobWarning, Result, Segment, Transcript, speech_in
from speechfleet.contract.words import join_texts
from speechfleet.gateway.webhooks import audio_route

R = TypeVar("R", bound=Result)

#: OpenAI's types require these. A segment's own scores take their place where the model has them.
_UNMEASURED = {"seek": 0, "tokens": [], "temperature": 0.0, "avg_logprob": 0.0, "no_speech_prob": 0.0}
_SCORES = {"avg_logprob", "no_speech_prob"}


@dataclass(frozen=True)
class Shown:
    """What the caller asked for beside the text. It is added to a format that would lack it."""

    speakers: bool
    words: bool
    segments: bool


def as_json(result: Transcript, job_id: str, format: str, task: str, shown: Shown) -> dict[str, Any]:
    body: dict[str, Any] = {"text": result.text, "usage": {"type": "duration", "seconds": result.duration}}
    if format != "json":
        body |= {"task": task, "duration": result.duration}
    if format == "verbose_json":
        language = "en" if task == "translate" else result.language or ""
        body["language"] = NAMES.get(language, language)
        body["segments"] = [_verbose(*each) for each in enumerate(result.segments)]
    elif shown.speakers or shown.segments:
        body["segments"] = [_segment(*each) for each in enumerate(result.segments)]
    return body | _words(result, shown) | steps_and_warnings(result, job_id)


async def as_stream(
    job: AsyncJob[Transcript], shown: Shown, warnings: Sequence[JobWarning]
) -> AsyncIterator[dict[str, Any]]:
    number, last, has_segments = 0, "", shown.speakers or shown.segments
    async for segment in job.stream():
        delta = {"type": "transcript.text.delta", "delta": join_texts([last, segment.text])[len(last) :]}
        yield delta | ({"segment_id": f"seg_{number}"} if has_segments else {})
        if has_segments:
            yield _segment(number, segment)
        number, last = number + 1, segment.text or last
    result = await job.result()
    done = {"type": "transcript.text.done", "text": result.text}
    yield done | _words(result, shown) | steps_and_warnings(result, job.id, warnings)


def steps_and_warnings(result: Result, job_id: str, more: Sequence[JobWarning] = ()) -> dict[str, Any]:
    """What OpenAI's shapes have no place for."""
    warnings = [each.model_dump() for each in (*result.warnings, *more)]
    return hide_storage(result, job_id).model_dump(mode="json", include={"then"}) | (
        {"warnings": warnings} if warnings else {}
    )


def hide_storage(result: R, job_id: str) -> R:
    """A step's speech gets its route, in place of its place in storage."""
    if speech := speech_in(result):
        speech.audio = audio_route(job_id)
    return result


def timed_words(result: Transcript) -> list[dict[str, Any]]:
    words = (word for segment in result.segments for word in segment.words or ())
    return [word.model_dump(include={"word", "start", "end", "speaker"}, exclude_none=True) for word in words]


def _words(result: Transcript, shown: Shown) -> dict[str, Any]:
    return {"words": timed_words(result)} if shown.words else {}


def _verbose(number: int, segment: Segment) -> dict[str, Any]:
    text = segment.text.encode()
    own = {"id": number, "compression_ratio": round(len(text) / len(zlib.compress(text)), 3)}
    return (
        own
        | _UNMEASURED
        | segment.model_dump(include={"start", "end", "text", "speaker", *_SCORES}, exclude_none=True)
    )


def _segment(number: int, segment: Segment) -> dict[str, Any]:
    own = {"type": "transcript.text.segment", "id": f"seg_{number}"}
    return own | segment.model_dump(include={"start", "end", "text", "speaker", *_SCORES})
