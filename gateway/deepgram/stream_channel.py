"""One channel of a live stream: a live session, whose events become Deepgram's messages."""

from collections.abc import Awaitable, Callable
from typing import Any

from pydantic import Field, field_validator

from speechfleet.client.service import AsyncServiceFleet
from speechfleet.contract.errors import FleetError
from speechfleet.contract.results import Transcript
from speechfleet.gateway.deepgram.alternatives import Style, model_json, warnings_json
from speechfleet.gateway.deepgram.query import ListenQuery
from speechfleet.gateway.job_fields import IgnoredFields
from speechfleet.gateway.live.endpointing import MAX_PAUSE_MS, LiveUtterance, TurnStarted
from speechfleet.gateway.live.session import LiveEvent, LiveSession, TurnTranscribed, UtteranceTranscribed


class StreamQuery(ListenQuery):
    #: Access control has already used `api_key`. It is declared so that it isn't reported as an ignored field.
    api_key: str | None = None
    interim_results: bool = False
    vad_events: bool = False
    #: The pause that ends a turn, in milliseconds. True is the default pause, and False leaves `speech_final` unset.
    endpointing: bool | int = True
    utterance_end_ms: int | None = Field(default=None, ge=0)

    @field_validator("endpointing", mode="plain")
    @classmethod
    def _switch_or_pause(cls, text: str) -> bool | int:
        if text.lower() in ("true", "false"):
            return text.lower() == "true"
        if text.isdecimal() and int(text) <= MAX_PAUSE_MS:
            return int(text)
        raise ValueError(f"must be false, or a pause of up to {MAX_PAUSE_MS:,} ms")


class StreamChannel:
    def __init__(
        self,
        client: AsyncServiceFleet,
        send: Callable[[dict[str, Any]], Awaitable[None]],
        query: StreamQuery,
        ignored: IgnoredFields,
        request_id: str,
        index: tuple[int, int],
    ) -> None:
        """`index` is the channel's number, and the number of channels."""
        self.session = LiveSession(client, self._on_event)
        self._send = send
        self._query = query
        self._ignored = ignored
        self._request_id = request_id
        self._index = index
        self._style = Style(query.is_punctuated)
        #: The seconds of audio so far, and how far the final results reach.
        self._received_seconds = 0.0
        self._final_seconds = 0.0
        self._last_started_turn = -1
        self._last_transcribed_turn = -1
        #: The turns whose last result is to answer a `Finalize`.
        self._finalized_turns: set[int] = set()
        #: A turn's last utterance, which is sent with the turn's end that follows at once.
        self._turn_end: tuple[LiveUtterance, Transcript] | None = None
        #: The end of the last final word, until an `UtteranceEnd` has reported it.
        self._last_word_end: float | None = None

    async def add_audio(self, audio: bytes, until_seconds: float) -> None:
        await self.session.add_audio(audio)
        self._received_seconds = until_seconds
        await self._report_silence()

    async def finalize(self) -> None:
        """Every `Finalize` is answered, since Pipecat holds its turn open until then."""
        await self.session.flush()
        last_ended_turn = self.session.turn - 1
        if last_ended_turn > self._last_transcribed_turn:
            self._finalized_turns.add(last_ended_turn)
        else:
            await self._send_results(None, from_finalize=True)

    async def _on_event(self, event: LiveEvent) -> None:
        if isinstance(event, TurnStarted):
            self._last_started_turn = event.turn
            if self._query.vad_events:
                await self._send(
                    {"type": "SpeechStarted", "channel": self._index, "timestamp": event.speech_seconds}
                )
        elif isinstance(event, UtteranceTranscribed):
            if isinstance(event.result, FleetError):
                raise event.result
            if event.utterance.ends_turn:
                self._turn_end = event.utterance, event.result
            else:
                await self._send_results((event.utterance, event.result))
        elif isinstance(event, TurnTranscribed):
            await self._end_turn(event.turn)

    async def _end_turn(self, turn: int) -> None:
        from_finalize = turn in self._finalized_turns
        self._finalized_turns.discard(turn)
        self._last_transcribed_turn = turn
        transcribed = self._turn_end
        self._turn_end = None
        speech_final = self._query.endpointing is not False
        await self._send_results(transcribed, speech_final=speech_final, from_finalize=from_finalize)
        await self._report_silence()

    async def _send_results(
        self,
        transcribed: tuple[LiveUtterance, Transcript] | None,
        *,
        speech_final: bool = False,
        from_finalize: bool = False,
    ) -> None:
        """Send an utterance's transcript. With none, send an empty final one that only carries the two flags."""
        utterance, transcript = transcribed or (None, Transcript(text="", segments=[]))
        is_final = utterance is None or utterance.is_final
        start, duration = (
            (utterance.start, utterance.audio_seconds) if utterance else (self._final_seconds, 0)
        )
        alternative = self._style.whole_alternative(transcript.segments)
        if self._query.is_multilingual and transcript.language:
            alternative["languages"] = [transcript.language]
        if words := alternative["words"]:
            await self._report_gap(words[0]["start"])
        if is_final:
            self._last_word_end = words[-1]["end"] if words else self._last_word_end
            self._final_seconds = round(start + duration, 3)
        model_id, model = model_json(self.session.unit, transcript.model)
        metadata = {
            "request_id": self._request_id,
            "model_uuid": model_id,
            "model_info": model,
            **self._query.echoed_metadata,
            **warnings_json(self._ignored, transcript.warnings),
        }
        await self._send(
            {
                "type": "Results",
                "channel_index": self._index,
                "start": start,
                "duration": round(duration, 3),
                "is_final": is_final,
                "speech_final": speech_final,
                "from_finalize": from_finalize,
                "channel": {"alternatives": [alternative]},
                "metadata": metadata,
            }
        )

    async def _report_silence(self) -> None:
        """The audio since the last word is known to have no words only once every turn in it is transcribed."""
        if self._last_transcribed_turn >= self._last_started_turn:
            await self._report_gap(self._received_seconds)

    async def _report_gap(self, until_seconds: float) -> None:
        """Send `UtteranceEnd` if the time from the last word up to `until_seconds` is long enough."""
        last_word_end, min_gap_ms = self._last_word_end, self._query.utterance_end_ms
        if last_word_end is None or min_gap_ms is None or until_seconds < last_word_end + min_gap_ms / 1000:
            return
        self._last_word_end = None
        await self._send({"type": "UtteranceEnd", "channel": self._index, "last_word_end": last_word_end})
