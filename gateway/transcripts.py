"""A transcript in the shapes of OpenAI's API."""

import zlib
from collections.abc import AsyncIterator, Collection
from typing import Any

from speechfleet.client import AsyncJob
from speechfleet.contract.languages import NAMES
from speechfleet.contract.results import Segment, Transcript
from speechfleet.contract.words import join_texts

#: Whisper's own figures, which OpenAI's types require and the fleet doesn't keep.
_UNMEASURED = {"seek": 0, "tokens": [], "temperature": 0.0, "avg_logprob": 0.0, "no_speech_prob": 0.0}


def as_json(result: Transcript, format: str, task: str, granularities: Collection[str]) -> dict[str, Any]:
    body: dict[str, Any] = {"text": result.text, "usage": {"type": "duration", "seconds": result.duration}}
    if format != "json":
        body |= {"task": task, "duration": result.duration}
    if format == "diarized_json":
        body["segments"] = [_diarized(*each) for each in enumerate(result.segments)]
    if format == "verbose_json":
        language = "en" if task == "translate" else result.language or ""
        body["language"] = NAMES.get(language, language)
        body["segments"] = [_verbose(*each) for each in enumerate(result.segments)]
        if "word" in granularities:
            words = (word for segment in result.segments for word in segment.words or ())
            body["words"] = [word.model_dump(include={"word", "start", "end"}) for word in words]
    return body | _warnings(result)


async def as_stream(job: AsyncJob[Transcript], *, diarized: bool) -> AsyncIterator[dict[str, Any]]:
    number, last = 0, ""
    async for segment in job.stream():
        delta = {"type": "transcript.text.delta", "delta": join_texts([last, segment.text])[len(last) :]}
        yield delta | ({"segment_id": f"seg_{number}"} if diarized else {})
        if diarized:
            yield _diarized(number, segment)
        number, last = number + 1, segment.text or last
    result = await job.result()
    yield {"type": "transcript.text.done", "text": result.text} | _warnings(result)


def _warnings(result: Transcript) -> dict[str, Any]:
    return {"warnings": [each.model_dump() for each in result.warnings]} if result.warnings else {}


def _verbose(number: int, segment: Segment) -> dict[str, Any]:
    text = segment.text.encode()
    own = {"id": number, "compression_ratio": round(len(text) / len(zlib.compress(text)), 3)}
    return own | segment.model_dump(include={"start", "end", "text"}) | _UNMEASURED


def _diarized(number: int, segment: Segment) -> dict[str, Any]:
    own = {"type": "transcript.text.segment", "id": f"seg_{number}"}
    return own | segment.model_dump(include={"start", "end", "text", "speaker"})
