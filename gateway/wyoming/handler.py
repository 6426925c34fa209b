"""Answering the requests of one Wyoming connection, one after another."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace

from sentence_stream import SentenceBoundaryDetector
from wyoming import asr, tts
from wyoming.audio import AudioChunk, AudioChunkConverter, AudioStart, AudioStop
from wyoming.error import Error
from wyoming.event import Event, Eventable, async_write_event
from wyoming.info import Describe
from wyoming.ping import Ping, Pong

from speechfleet.client.event_loop import off_loop
from speechfleet.client.options import AUDIO_PLACEHOLDER, SubmitOptions
from speechfleet.client.service import AsyncServiceFleet
from speechfleet.contract.errors import FleetError
from speechfleet.contract.limits import MAX_KEYWORD_CHARACTERS, MAX_KEYWORDS, MAX_TEXT_CHARACTERS
from speechfleet.contract.requests import SpeakRequest
from speechfleet.contract.words import join_texts
from speechfleet.gateway.aliases import is_alias, voice_for
from speechfleet.gateway.errors import idle_error, invalid_request
from speechfleet.gateway.live.endpointing import TurnRules
from speechfleet.gateway.live.pcm import SAMPLE_BYTES
from speechfleet.gateway.live.session import LiveEvent, LiveSession, UtteranceTranscribed
from speechfleet.gateway.live.settings import LiveSettings
from speechfleet.gateway.raw_audio import MAX_SAMPLE_RATE, MIN_SAMPLE_RATE
from speechfleet.gateway.wyoming.info import describe_fleet, wyoming_locale

logger = logging.getLogger(__name__)

#: Every Wyoming job is urgent, since a person is waiting for the voice assistant to answer.
_JOB_OPTIONS = SubmitOptions(priority="high")
#: The sample rate that a transcription assumes until its first audio chunk gives the real one.
_DEFAULT_INPUT_SAMPLE_RATE = 16_000
#: Speech is sent at one sample rate, whatever the voice's own is, since `audio-start` announces it once.
_OUTPUT_SAMPLE_RATE = 24_000
_OUTPUT_CHUNK_BYTES = 4096

SpeechStart = tts.Synthesize | tts.SynthesizeStart


@dataclass(frozen=True)
class WyomingDefaults:
    """The transcription unit and the voice for requests that name none."""

    unit: str
    voice: str | None


class WyomingHandler:
    def __init__(
        self,
        client: AsyncServiceFleet,
        defaults: WyomingDefaults,
        read_event: Callable[[], Awaitable[Event]],
        writer: asyncio.StreamWriter,
    ) -> None:
        self._client = client
        self._defaults = defaults
        self._read_event = read_event
        self._writer = writer

    async def run(self) -> None:
        """Answer requests until one fails. The connection must then end, or Home Assistant would go on waiting."""
        try:
            while True:
                await self._answer(await self._next_event())
        except FleetError as error:
            failure = error
        except (LookupError, TypeError, ValueError, AttributeError):
            failure = invalid_request("An event is malformed.")
        except ConnectionError:
            raise
        except Exception:
            logger.exception("The Wyoming server failed")
            failure = FleetError("gateway_failed", "The server failed. Its log has the cause.")
        logger.warning("A Wyoming request failed: %s", failure.code)
        await self._send(Error(failure.message, failure.code))

    async def _next_event(self) -> Event:
        seconds = self._client.blocking.settings.gateway.session_idle_seconds
        try:
            async with asyncio.timeout(seconds or None):
                return await self._read_event()
        except TimeoutError:
            raise idle_error(seconds) from None

    async def _answer(self, event: Event) -> None:
        if Describe.is_type(event.type):
            fleet_config = await off_loop(self._client.blocking.transport.fleet_config)
            voices = await self._client.voices.list()
            await self._send(describe_fleet(fleet_config.units, voices, self._defaults.unit))
        elif Ping.is_type(event.type):
            await self._send(Pong(Ping.from_event(event).text))
        elif event.type in ("transcribe", "audio-start", "audio-chunk"):
            await self._transcribe(event)
        elif tts.Synthesize.is_type(event.type):
            await self._speak(tts.Synthesize.from_event(event))
        elif tts.SynthesizeStart.is_type(event.type):
            await self._speak(tts.SynthesizeStart.from_event(event))
            await self._send(tts.SynthesizeStopped())

    async def _transcribe(self, first_event: Event) -> None:
        # A client may skip the `transcribe` event and begin with its audio.
        request = (
            asr.Transcribe.from_event(first_event) if first_event.type == "transcribe" else asr.Transcribe()
        )
        # Names and terms are only hints, so one that can't be a keyword must not fail the transcription.
        hints = [*(request.transcript_names or ()), *(request.transcript_terms or ())]
        keywords = [hint for hint in hints if isinstance(hint, str) and len(hint) <= MAX_KEYWORD_CHARACTERS]
        fields = {
            "audio": AUDIO_PLACEHOLDER,
            "unit": request.name or self._defaults.unit,
            "language": request.language,
            "keywords": keywords[:MAX_KEYWORDS],
        }
        transcripts = []

        async def collect(event: LiveEvent) -> None:
            if isinstance(event, UtteranceTranscribed):
                if isinstance(event.result, FleetError):
                    raise event.result
                transcripts.append(event.result)

        session = LiveSession(self._client, collect)
        await session.configure(
            LiveSettings(
                fields, _JOB_OPTIONS, _DEFAULT_INPUT_SAMPLE_RATE, TurnRules(None), wants_partials=False
            )
        )
        await session.run(self._read_audio(session, first_event))
        text = join_texts(transcript.text for transcript in transcripts)
        language = next(
            (transcript.language for transcript in transcripts if transcript.text), request.language
        )
        await self._send(asr.Transcript(text, request.context, language))

    async def _read_audio(self, session: LiveSession, event: Event) -> None:
        """Feed the session all audio chunks from `event` to `audio-stop`, as one turn."""
        converter = AudioChunkConverter(width=SAMPLE_BYTES, channels=1)
        await session.hold_unit()
        while not AudioStop.is_type(event.type):
            if AudioChunk.is_type(event.type):
                chunk = AudioChunk.from_event(event)
                if chunk.rate != session.settings.sample_rate:
                    await _change_sample_rate(session, chunk.rate)
                await session.add_audio(_to_mono_pcm(converter, chunk))
            event = await session.receive(self._read_event)
        await session.commit()
        await session.drain()

    async def _speak(self, request: SpeechStart) -> None:
        fields = {
            "voice": await self._choose_voice(request.voice),
            "format": "pcm",
            "sample_rate": _OUTPUT_SAMPLE_RATE,
            "markup": "ssml" if request.text_format == "ssml" else "none",
        }
        # `audio-start` waits for the first audio, so that a job which fails at once is answered with its error alone.
        audio_start = AudioStart(_OUTPUT_SAMPLE_RATE, SAMPLE_BYTES, channels=1)
        has_started = False
        async for text in self._texts_to_speak(request):
            if not any(map(str.isalnum, text)):
                continue
            job = await self._client.submit(SpeakRequest, fields | {"text": text}, _JOB_OPTIONS, None)
            try:
                async with aclosing(job.stream()) as sentences:
                    async for audio in sentences:
                        if not has_started:
                            await self._send(audio_start)
                            has_started = True
                        await self._send_audio(audio)
            finally:
                with suppress(FleetError):
                    await job.cancel()
        if not has_started:
            await self._send(audio_start)
        await self._send(AudioStop())

    async def _texts_to_speak(self, request: SpeechStart) -> AsyncIterator[str]:
        """The text of each job. Streamed plain text is spoken sentence by sentence, but SSML only once it is whole."""
        if isinstance(request, tts.Synthesize):
            yield request.text
        elif request.text_format == "ssml":
            yield "".join([text async for text in self._read_text_chunks()])
        else:
            detector = SentenceBoundaryDetector()
            async for text in self._read_text_chunks():
                for sentence in detector.add_chunk(text):
                    yield sentence
            yield detector.finish()

    async def _read_text_chunks(self) -> AsyncIterator[str]:
        characters = 0
        while True:
            event = await self._next_event()
            if tts.SynthesizeStop.is_type(event.type):
                return
            if tts.SynthesizeChunk.is_type(event.type):
                text = tts.SynthesizeChunk.from_event(event).text
                characters += len(text)
                if characters > MAX_TEXT_CHARACTERS:
                    raise FleetError(
                        "too_large", f"A text may have at most {MAX_TEXT_CHARACTERS:,} characters."
                    )
                yield text

    async def _choose_voice(self, requested: tts.SynthesizeVoice | None) -> str | None:
        name = self._defaults.voice
        if requested and requested.name:
            name = requested.name
        elif requested and requested.language:
            name = await self._voice_for_language(requested.language)
        aliases = self._client.blocking.settings.gateway.voice_aliases
        if name and is_alias(name, aliases):
            return voice_for(name, None, aliases, await self._client.voices.list())
        return name

    async def _voice_for_language(self, requested: str) -> str:
        """A voice of the requested language. The default voice is preferred, and then one of the requested region."""
        locale = requested.replace("-", "_").lower()
        language = locale.partition("_")[0]
        locales = {voice.name: wyoming_locale(voice).lower() for voice in await self._client.voices.list()}
        candidates = [name for name in locales if locales[name].partition("_")[0] == language]
        if not candidates:
            raise FleetError("unknown_voice", f"No voice speaks {requested!r:.40}.")
        return min(candidates, key=lambda name: (name != self._defaults.voice, locales[name] != locale))

    async def _send_audio(self, audio: bytes) -> None:
        for start in range(0, len(audio), _OUTPUT_CHUNK_BYTES):
            chunk = audio[start : start + _OUTPUT_CHUNK_BYTES]
            await self._send(AudioChunk(_OUTPUT_SAMPLE_RATE, SAMPLE_BYTES, channels=1, audio=chunk))

    async def _send(self, event: Eventable) -> None:
        await async_write_event(event.event(), self._writer)


async def _change_sample_rate(session: LiveSession, sample_rate: int) -> None:
    if sample_rate not in range(MIN_SAMPLE_RATE, MAX_SAMPLE_RATE + 1):
        limits = f"from {MIN_SAMPLE_RATE:,} to {MAX_SAMPLE_RATE:,}"
        raise invalid_request(f"The sample rate must be a whole number {limits}.")
    await session.configure(replace(session.settings, sample_rate=int(sample_rate)))


def _to_mono_pcm(converter: AudioChunkConverter, chunk: AudioChunk) -> bytes:
    if chunk.width not in (1, 2, 3, 4) or chunk.channels not in (1, 2):
        raise invalid_request("Audio must have one or two channels, and samples of one to four bytes.")
    needs_converting = (chunk.width, chunk.channels) != (SAMPLE_BYTES, 1)
    if needs_converting and len(chunk.audio) % (chunk.width * chunk.channels):
        raise invalid_request("An audio chunk must hold whole samples.")
    return converter.convert(chunk).audio
