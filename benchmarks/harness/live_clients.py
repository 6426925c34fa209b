"""A client for each live protocol. Each streams speech on the speaker's clock, and notes when final texts arrive."""

import asyncio
import base64
import json
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import chain
from typing import TypeVar
from urllib.parse import urlencode, urlsplit

from websockets.asyncio.client import connect
from wyoming.asr import Transcribe, Transcript
from wyoming.audio import AudioChunk, AudioStop
from wyoming.client import AsyncTcpClient

T = TypeVar("T")

CHUNK_SECONDS = 0.02
#: The silence that ends a turn.
PAUSE_MS = 300


@dataclass(frozen=True)
class Stream:
    #: The server's address, such as `http://127.0.0.1:8470`.
    url: str
    unit: str
    #: 16-bit mono PCM. Each recording ends in silence, and streams may share recordings.
    recordings: Sequence[bytes]
    rate: int
    pause_ms: int = PAUSE_MS
    #: How many times faster than real time the audio is sent.
    pace: float = 1

    @property
    def seconds(self) -> float:
        return sum(map(len, self.recordings)) / 2 / self.rate


@dataclass
class Finals:
    """The final transcripts of one stream, one for each turn."""

    texts: list[str] = field(default_factory=list)
    #: When each turn's speech ended, and when its transcript arrived, in seconds since the stream began.
    ends: list[float] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    #: How many messages had partial text.
    partials: int = 0
    #: How late the client sent each chunk, in seconds.
    lags: list[float] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        """The time until the last chunk or the last transcript, whichever came later."""
        return max([len(self.lags) * CHUNK_SECONDS, *self.times])

    @property
    def text(self) -> str:
        return " ".join(self.texts)

    @property
    def delays(self) -> list[float]:
        return [at - end for at, end in zip(self.times, self.ends, strict=True)]


class _Speaker:
    """Sends each chunk when it would have been recorded. A late chunk adds to the measured delay."""

    def __init__(self, pace: float) -> None:
        self.finals = Finals()
        #: The length of the audio that has been sent.
        self.seconds = 0.0
        self._pace = pace
        self._started = time.monotonic()

    async def say(self, chunks: Iterable[T], send: Callable[[T], Awaitable[None]]) -> None:
        for chunk in chunks:
            self.seconds += CHUNK_SECONDS
            due = self._started + self.seconds / self._pace
            await asyncio.sleep(due - time.monotonic())
            await send(chunk)
            self.finals.lags.append(time.monotonic() - due)

    def note_final(self, text: str, end: float) -> None:
        if text:
            self.finals.texts.append(text)
            self.finals.ends.append(end)
            self.finals.times.append(time.monotonic() - self._started)


@cache
def _chunks(recording: bytes, rate: int) -> list[bytes]:
    size = 2 * round(CHUNK_SECONDS * rate)
    return [recording[at : at + size].ljust(size, b"\0") for at in range(0, len(recording), size)]


@cache
def _append_events(recording: bytes, rate: int) -> list[str]:
    encoded = (base64.b64encode(chunk).decode() for chunk in _chunks(recording, rate))
    return [json.dumps({"type": "input_audio_buffer.append", "audio": audio}) for audio in encoded]


def _websocket(stream: Stream, path: str) -> connect:
    # With no pings, an overloaded gateway shows as a long delay, and not as a closed connection.
    url = f"ws://{urlsplit(stream.url).netloc}{path}"
    return connect(url, proxy=None, open_timeout=60, ping_interval=None)


async def realtime(stream: Stream) -> Finals:
    audio_input = {
        "format": {"type": "audio/pcm", "rate": stream.rate},
        "transcription": {"model": stream.unit, "language": "en"},
        "turn_detection": {"type": "server_vad", "silence_duration_ms": stream.pause_ms},
    }
    appends = [_append_events(recording, stream.rate) for recording in stream.recordings]

    async def send_audio() -> None:
        await speaker.say(chain(*appends), socket.send)
        await socket.send(json.dumps({"type": "input_audio_buffer.commit"}))
        await socket.send(json.dumps({"type": "input_audio_buffer.clear"}))

    async with _websocket(stream, "/v1/realtime") as socket, asyncio.TaskGroup() as tasks:
        await socket.send(
            json.dumps({"type": "session.update", "session": {"audio": {"input": audio_input}}})
        )
        for _ in ("session.created", "session.updated"):
            await socket.recv()
        speaker = _Speaker(stream.pace)
        tasks.create_task(send_audio())
        ends, waiting = {}, set()
        is_sent = False
        while waiting or not is_sent:
            event = json.loads(await socket.recv())
            item = event.get("item_id")
            match event["type"].rpartition(".")[2]:
                case "error" | "failed":
                    raise RuntimeError(event)
                case "cleared":
                    is_sent = True
                case "committed":
                    waiting.add(item)
                case "speech_stopped":
                    ends[item] = (event["audio_end_ms"] - stream.pause_ms) / 1000
                case "delta" if item not in waiting:
                    speaker.finals.partials += 1
                case "completed":
                    waiting.discard(item)
                    speaker.note_final(event["transcript"], ends.get(item, speaker.seconds))
    return speaker.finals


async def dictation(stream: Stream) -> Finals:
    query = {
        "model": stream.unit,
        "language": "en",
        "sample_rate": stream.rate,
        "silence_duration_ms": stream.pause_ms,
    }
    chunks = [_chunks(recording, stream.rate) for recording in stream.recordings]

    async def send_audio() -> None:
        await speaker.say(chain(*chunks), socket.send)
        await socket.send(json.dumps({"type": "end"}))

    async with (
        _websocket(stream, f"/v1/audio/stream?{urlencode(query)}") as socket,
        asyncio.TaskGroup() as tasks,
    ):
        speaker = _Speaker(stream.pace)
        tasks.create_task(send_audio())
        async for text in socket:
            message = json.loads(text)
            match message["type"]:
                case "error":
                    raise RuntimeError(message)
                case "partial":
                    speaker.finals.partials += 1
                case "final":
                    speaker.note_final(message["text"], message["end"])
    return speaker.finals


async def wyoming(stream: Stream) -> Finals:
    """Each recording is a request. Its delay counts from `audio-stop`, since a Wyoming client ends its own turns."""
    address = urlsplit(stream.url)
    async with AsyncTcpClient(address.hostname, address.port) as client:
        speaker = _Speaker(stream.pace)
        for recording in stream.recordings:
            await client.write_event(Transcribe(stream.unit, "en").event())
            events = (
                AudioChunk(stream.rate, 2, 1, chunk).event() for chunk in _chunks(recording, stream.rate)
            )
            await speaker.say(events, client.write_event)
            await client.write_event(AudioStop().event())
            answer = await client.read_event()
            if not (answer and Transcript.is_type(answer.type)):
                raise RuntimeError(answer)
            speaker.note_final(Transcript.from_event(answer).text, speaker.seconds)
    return speaker.finals


Client = Callable[[Stream], Awaitable[Finals]]
