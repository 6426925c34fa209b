"""One client's connection: its requests, answered one after another."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass

from sentence_stream import SentenceBoundaryDetector
from wyoming import asr, tts
from wyoming.audio import AudioChunk, AudioChunkConverter, AudioStart, AudioStop
from wyoming.error import Error
from wyoming.event import Event, Eventable, async_write_event
from wyoming.info import Describe
from wyoming.ping import Ping, Pong

from speechfleet.client.event_loop import off_loop
from speechfleet.client.options import AUDIO_PLACEHOLDER, Options
from speechfleet.client.service import AsyncServiceFleet
from speechfleet.contract.errors import FleetError
from speechfleet.contract.limits import MAX_KEYWORDS, MAX_TEXT_CHARACTERS
from speechfleet.contract.requests import SpeakRequest
from speechfleet.contract.words import join_texts
from speechfleet.gateway.aliases import is_alias, voice_for
from speechfleet.gateway.errors import refusal
from speechfleet.gateway.live import session as live
from speechfleet.gateway.live.utterances import TurnRules
from speechfleet.gateway.openai.silence import RATE
from speechfleet.gateway.wyoming.info import describe, wyoming_locale

logger = logging.getLogger(__name__)

#: Somebody is waiting for each answer.
_URGENT = Options("high")
_CHUNK_BYTES = 4096


@dataclass(frozen=True)
class Defaults:
    """For a request that names none."""

    unit: str
    voice: str | None


class Handler:
    def __init__(
        self,
        client: AsyncServiceFleet,
        defaults: Defaults,
        read: Callable[[], Awaitable[Event]],
        writer: asyncio.StreamWriter,
    ) -> None:
        self._client, self._defaults, self._read, self._writer = client, defaults, read, writer

    async def run(self) -> None:
        """Answer until a request fails. After an error, Home Assistant waits until the connection ends."""
        try:
            while True:
                await self._answer(await self._read())
        except FleetError as error:
            failure = error
        except (LookupError, TypeError, ValueError, AttributeError):
            failure = refusal("An event is malformed.")
        logger.warning("A Wyoming request failed: %s", failure.code)
        await self._send(Error(failure.message, failure.code))

    async def _answer(self, event: Event) -> None:
        if Describe.is_type(event.type):
            config = await off_loop(self._client.blocking.transport.fleet_config)
            await self._send(describe(config.units, await self._client.voices.list(), self._defaults.unit))
        elif Ping.is_type(event.type):
            await self._send(Pong(Ping.from_event(event).text))
        elif event.type in ("transcribe", "audio-start", "audio-chunk"):
            await self._transcribe(event)
        elif tts.Synthesize.is_type(event.type):
            asked = tts.Synthesize.from_event(event)
            await self._speak(asked, _once(asked.text))
        elif tts.SynthesizeStart.is_type(event.type):
            begun = tts.SynthesizeStart.from_event(event)
            await self._speak(begun, self._sentences(is_ssml=begun.text_format == "ssml"))
            await self._send(tts.SynthesizeStopped())

    async def _transcribe(self, first: Event) -> None:
        asked = asr.Transcribe.from_event(first) if first.type == "transcribe" else asr.Transcribe()
        keywords = [*(asked.transcript_names or ()), *(asked.transcript_terms or ())]
        fields = {
            "audio": AUDIO_PLACEHOLDER,
            "unit": asked.name or self._defaults.unit,
            "language": asked.language,
            "keywords": keywords[:MAX_KEYWORDS],
        }
        results = []

        async def tell(event: live.Event) -> None:
            if isinstance(event, live.Heard):
                if isinstance(event.result, FleetError):
                    raise event.result
                results.append(event.result)

        async def configure(rate: int) -> None:
            if not live.MIN_RATE <= rate <= live.MAX_RATE:
                raise refusal(f"The rate must be from {live.MIN_RATE:,} to {live.MAX_RATE:,}.")
            settings = live.LiveSettings(fields, _URGENT, rate, TurnRules(None), wants_partials=False)
            await session.configure(settings)

        async def listen(event: Event) -> None:
            to_mono = AudioChunkConverter(width=2, channels=1)
            await session.warm_up()
            while not AudioStop.is_type(event.type):
                if AudioChunk.is_type(event.type):
                    if (chunk := AudioChunk.from_event(event)).rate != session.settings.rate:
                        await configure(chunk.rate)
                    await session.add(_converted(to_mono, chunk))
                event = await session.receive(self._read)
            await session.commit()
            await session.finish()

        session = live.LiveSession(self._client, tell)
        await configure(16_000)
        await session.run(listen(first))
        language = next((each.language for each in results if each.text), asked.language)
        await self._send(asr.Transcript(join_texts(each.text for each in results), asked.context, language))

    async def _sentences(self, *, is_ssml: bool) -> AsyncIterator[str]:
        """As soon as each is whole. SSML can be read only once all of it has come."""
        detector, markup, size = SentenceBoundaryDetector(), "", 0
        while not tts.SynthesizeStop.is_type((event := await self._read()).type):
            if tts.SynthesizeChunk.is_type(event.type):
                if (
                    size := size + len(text := tts.SynthesizeChunk.from_event(event).text)
                ) > MAX_TEXT_CHARACTERS:
                    raise FleetError("too_large", f"A text may have {MAX_TEXT_CHARACTERS:,} characters.")
                markup += text if is_ssml else ""
                for sentence in () if is_ssml else detector.add_chunk(text):
                    yield sentence
        yield markup or detector.finish()

    async def _speak(self, asked: tts.Synthesize | tts.SynthesizeStart, texts: AsyncIterator[str]) -> None:
        fields = {"voice": await self._voice(asked.voice), "format": "pcm", "sample_rate": RATE}
        fields["markup"] = "ssml" if asked.text_format == "ssml" else "none"
        start: AudioStart | None = AudioStart(RATE, 2, 1)
        async for text in texts:
            if not any(map(str.isalnum, text)):
                continue
            job = await self._client.submit(SpeakRequest, fields | {"text": text}, _URGENT, None)
            try:
                async with aclosing(job.stream()) as sentences:
                    async for sound in sentences:
                        # Only now, so that a job which fails at once is answered with its error alone.
                        await self._send(*filter(None, [start]), *_chunks(sound))
                        start = None
            finally:
                with suppress(FleetError):
                    await job.cancel()
        await self._send(*filter(None, [start]), AudioStop())

    async def _voice(self, asked: tts.SynthesizeVoice | None) -> str | None:
        name, aliases = asked and asked.name, self._client.blocking.settings.gateway.voice_aliases
        if asked and asked.language and not name:
            wanted = asked.language.replace("-", "_").lower()
            locales = {each.name: wyoming_locale(each).lower() for each in await self._client.voices.list()}
            able = [
                each for each, own in locales.items() if own.partition("_")[0] == wanted.partition("_")[0]
            ]
            if not able:
                raise FleetError("unknown_voice", f"No voice speaks {asked.language!r:.40}.")
            name = min(able, key=lambda each: (each != self._defaults.voice, locales[each] != wanted))
        name = name or self._defaults.voice
        if name and is_alias(name, aliases):
            return voice_for(name, None, aliases, await self._client.voices.list())
        return name

    async def _send(self, *events: Eventable) -> None:
        for event in events:
            await async_write_event(event.event(), self._writer)


async def _once(text: str) -> AsyncIterator[str]:
    yield text


def _chunks(sound: bytes) -> list[AudioChunk]:
    return [
        AudioChunk(RATE, 2, 1, sound[at : at + _CHUNK_BYTES]) for at in range(0, len(sound), _CHUNK_BYTES)
    ]


def _converted(converter: AudioChunkConverter, chunk: AudioChunk) -> bytes:
    if chunk.width not in (1, 2, 3, 4) or chunk.channels not in (1, 2):
        raise refusal("Audio must have one or two channels, and samples of one to four bytes.")
    if (chunk.width, chunk.channels) != (2, 1) and len(chunk.audio) % (chunk.width * chunk.channels):
        raise refusal("An audio chunk must hold whole samples.")
    return converter.convert(chunk).audio
