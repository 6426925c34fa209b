"""What the protocols' responses have in common: headers, media types, words, segments and streaming."""

import zlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing, suppress
from typing import Any
from urllib.parse import quote

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from speechfleet.contract.errors import FleetError
from speechfleet.contract.results import JobWarning, Segment, Transcript, Word
from speechfleet.gateway.disconnects import until_disconnect

AUDIO_MEDIA_TYPES = {
    "aac": "audio/aac",
    "flac": "audio/flac",
    "mp3": "audio/mpeg",
    "mulaw": "audio/basic",
    "opus": "audio/ogg",
    "pcm": "audio/pcm",
    "wav": "audio/wav",
}
SEGMENT_FIELDS = {"start", "end", "text", "speaker", "avg_logprob", "no_speech_prob"}
#: The fields that every segment has in Whisper's JSON. A model's own scores replace the zeros.
_WHISPER_DEFAULTS = {"seek": 0, "tokens": [], "temperature": 0.0, "avg_logprob": 0.0, "no_speech_prob": 0.0}


def job_headers(job_id: str, warnings: Sequence[JobWarning] = ()) -> dict[str, str]:
    # The id is percent-encoded, since a bare producer may give its job any text as an id.
    headers = {"X-Request-Id": quote(job_id)}
    if codes := ",".join(dict.fromkeys(warning.code for warning in warnings)):
        headers["X-Speechfleet-Warnings"] = codes
    return headers


def timed_words(transcript: Transcript) -> list[dict[str, Any]]:
    """A transcript's words as one flat list, the form in which OpenAI's routes and dictation give them."""
    words = []
    for segment in transcript.segments:
        for word in segment.words or ():
            words.append(word.model_dump(include={"word", "start", "end", "speaker"}, exclude_none=True))
    return words


def confidence_of(word: Word) -> float:
    """For protocols that require one. A word with none gets 1, since clients drop the words of low confidence."""
    return 1.0 if word.confidence is None else word.confidence


def whisper_segment(number: int, segment: Segment) -> dict[str, Any]:
    """A segment as the original Whisper writes it, which OpenAI's `verbose_json` and `/asr` both follow."""
    text = segment.text.encode()
    return {
        "id": number,
        "compression_ratio": round(len(text) / len(zlib.compress(text)), 3),
        **_WHISPER_DEFAULTS,
        **segment.model_dump(include=SEGMENT_FIELDS, exclude_none=True),
    }


class StreamedResponse(Response):
    """A streamed body. A failure midway breaks the connection, so that a truncated body never looks complete."""

    def __init__(
        self,
        first: bytes,
        rest: AsyncGenerator[bytes, None],
        media_type: str,
        headers: Mapping[str, str],
        status: int = 200,
        on_end: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self.status_code = status
        self.media_type = media_type
        self.background = None
        # Without X-Accel-Buffering, nginx would hold the stream back.
        self.init_headers({**headers, "X-Accel-Buffering": "no"})
        self._first = first
        self._rest = rest
        self._on_end = on_end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with aclosing(self._rest):
                with suppress(ClientDisconnect, FleetError):
                    await until_disconnect(receive, self._send_all(send))
        finally:
            if self._on_end:
                await self._on_end()

    async def _send_all(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": self._first, "more_body": True})
        async for chunk in self._rest:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body"})
