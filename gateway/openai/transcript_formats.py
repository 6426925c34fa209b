"""A transcript in OpenAI's JSON formats, whole or as a stream of events."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any

from speechfleet.client import AsyncJob
from speechfleet.contract.languages import NAMES
from speechfleet.contract.results import JobWarning, Segment, Transcript
from speechfleet.contract.words import join_texts
from speechfleet.gateway.openai.extensions import steps_and_warnings
from speechfleet.gateway.responses import SEGMENT_FIELDS, timed_words, whisper_segment


@dataclass(frozen=True)
class RequestedDetail:
    """Which details the caller asked for. The response includes them even in a format where OpenAI's would not."""

    speakers: bool
    words: bool
    segments: bool

    @property
    def needs_segments(self) -> bool:
        return self.speakers or self.segments


def transcript_json(
    transcript: Transcript, job_id: str, format: str, task: str, detail: RequestedDetail
) -> dict[str, Any]:
    body: dict[str, Any] = {
        "text": transcript.text,
        "usage": {"type": "duration", "seconds": transcript.duration},
    }
    if format != "json":
        body["task"] = task
        body["duration"] = transcript.duration
    numbered = enumerate(transcript.segments)
    if format == "verbose_json":
        language = "en" if task == "translate" else transcript.language or ""
        body["language"] = NAMES.get(language, language)
        body["segments"] = [whisper_segment(number, segment) for number, segment in numbered]
    elif detail.needs_segments:
        body["segments"] = [_diarized_segment(number, segment) for number, segment in numbered]
    if detail.words:
        body["words"] = timed_words(transcript)
    return body | steps_and_warnings(transcript, job_id)


async def transcript_events(
    job: AsyncJob[Transcript], detail: RequestedDetail, warnings: Sequence[JobWarning]
) -> AsyncIterator[dict[str, Any]]:
    number = 0
    previous_text = ""
    async for segment in job.stream():
        # The deltas must add up to the text, so each begins with the space, if any, that joins it to the last.
        delta = join_texts([previous_text, segment.text])[len(previous_text) :]
        event = {"type": "transcript.text.delta", "delta": delta}
        if detail.needs_segments:
            yield event | {"segment_id": f"seg_{number}"}
            yield _diarized_segment(number, segment)
        else:
            yield event
        number += 1
        previous_text = segment.text or previous_text
    transcript = await job.result()
    done: dict[str, Any] = {"type": "transcript.text.done", "text": transcript.text}
    if detail.words:
        done["words"] = timed_words(transcript)
    yield done | steps_and_warnings(transcript, job.id, warnings)


def _diarized_segment(number: int, segment: Segment) -> dict[str, Any]:
    """A segment in the form of `diarized_json`, which is also the form of a streamed segment."""
    return {
        "type": "transcript.text.segment",
        "id": f"seg_{number}",
        **segment.model_dump(include=SEGMENT_FIELDS),
    }
