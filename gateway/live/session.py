"""One live stream: audio in, and turns and transcripts out, in order. Each utterance is a job, so none is lost."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from speechfleet.client import AsyncJob
from speechfleet.client.event_loop import off_loop
from speechfleet.client.service import AsyncServiceFleet
from speechfleet.contract.errors import FleetError
from speechfleet.contract.limits import MAX_PRECEDING_CHARACTERS
from speechfleet.contract.requests import TranscribeRequest
from speechfleet.contract.results import Segment, Transcript, Word
from speechfleet.gateway.errors import idle_error
from speechfleet.gateway.live.concurrency import load_shedder
from speechfleet.gateway.live.endpointing import (
    Endpointer,
    EndpointEvent,
    LiveUtterance,
    TurnEnded,
    TurnRules,
    TurnStarted,
)
from speechfleet.gateway.live.holds import SharedHold, shared_hold
from speechfleet.gateway.live.pcm import SAMPLE_BYTES
from speechfleet.gateway.live.settings import LiveSettings
from speechfleet.gateway.live.vad import LiveVad
from speechfleet.gateway.raw_audio import MIN_SAMPLE_RATE
from speechfleet.store.files.joining import wav_header

T = TypeVar("T")

#: When no audio arrives for this long, the speaker is taken to have paused.
_GAP_TIMEOUT_SECONDS = 0.6
#: A gap in the audio in mid-word is more likely a network delay than a pause, so it gets a longer timeout.
_MID_WORD_GAP_TIMEOUT_SECONDS = 3
#: A client that sends long audio messages sends them seldom. So the time without audio that counts as a pause is
#: extended by the message's duration, up to this limit.
_MAX_GAP_EXTENSION_SECONDS = 2
#: The session releases its hold on the unit after this long without audio.
_HOLD_TIMEOUT_SECONDS = 10
#: Backpressure: no more audio is read while the backlog of final utterances is at either limit.
_MAX_BACKLOG_BYTES = 16 * 2**20
_MAX_BACKLOG_ITEMS = 1_000
#: A message may hold minutes of audio, so the VAD yields to the event loop after each slice of this size.
_VAD_SLICE_BYTES = 2**15
#: Language detection is unreliable in an utterance below this length, which therefore gets the latest longer one's.
_MIN_LANGUAGE_DETECTION_SECONDS = 3
#: A job that has taken this long is late, and `waiting_reason` says why.
_LATE_SECONDS = 3


@dataclass(frozen=True)
class UtteranceTranscribed:
    """An utterance's transcript, timed in seconds of the stream, or the error of a final utterance's job."""

    utterance: LiveUtterance
    result: Transcript | FleetError


@dataclass(frozen=True)
class TurnTranscribed:
    """The event that follows the last transcript of a turn."""

    turn: int


@dataclass(eq=False)
class _JobInProgress:
    began_at: float
    #: None until the job has passed admission.
    job: AsyncJob[Transcript] | None = None


LiveEvent = TurnStarted | TurnEnded | UtteranceTranscribed | TurnTranscribed


class LiveSession:
    """Call `configure`, then `run` with a coroutine that reads the caller's messages and calls the other methods."""

    settings: LiveSettings

    def __init__(self, client: AsyncServiceFleet, on_event: Callable[[LiveEvent], Awaitable[None]]) -> None:
        self.unit = ""
        self._client = client
        self._on_event = on_event
        self._vad = LiveVad()
        self._endpointer = Endpointer(MIN_SAMPLE_RATE, TurnRules(None))
        self._detected_language: str | None = None
        #: The end of the redacted text so far. It tells redaction whether an utterance goes on with a number.
        self._redacted_text = ""
        #: The final utterances and ends of turns that are still to be emitted, in order. The first is in progress.
        self._backlog: list[LiveUtterance | TurnTranscribed] = []
        self._backlog_changed = asyncio.Condition()
        #: The unit and the settings for each utterance in the backlog. `clear` removes an entry to skip its utterance.
        self._backlog_settings: dict[LiveUtterance, tuple[str, LiveSettings]] = {}
        self._partial_tasks: dict[LiveUtterance, asyncio.Task[Transcript | None]] = {}
        #: The tasks that transcribe partial utterances or delete their jobs. `run` waits for all of them.
        self._background_tasks: set[asyncio.Task[Any]] = set()
        self._jobs_in_progress: list[_JobInProgress] = []
        self._hold: SharedHold | None = None
        self._last_audio_at = time.monotonic()
        self._gap_timeout_seconds = _GAP_TIMEOUT_SECONDS
        #: When `receive` began to wait, or None while it isn't waiting.
        self._gap_began_at: float | None = None
        #: Cleared while a gap ends the turn, so that the next message's events come after that turn's.
        self._is_gap_handled = asyncio.Event()
        self._is_gap_handled.set()
        self._next_partial_at = 0.0
        #: The stream time that the newest emitted partial transcript reaches. An older one that ends late is dropped.
        self._newest_partial_end = -math.inf

    @property
    def is_empty(self) -> bool:
        return self._endpointer.is_empty

    @property
    def turn(self) -> int:
        return self._endpointer.turn

    @property
    def _has_job_quota(self) -> bool:
        """Whether the key has a `max_active` quota.

        The session then runs one job at a time, since it counts as one job for that quota.
        """
        return bool(self._client.blocking.caller.quotas.max_active)

    async def configure(self, settings: LiveSettings) -> None:
        """Apply settings to the utterances that end from now on. Bad settings raise FleetError and change nothing."""
        fleet = self._client.blocking
        fleet_config = await off_loop(fleet.transport.fleet_config)
        unit = fleet_config.unit_for(settings.request)
        await off_loop(partial(fleet.check_live_quotas, settings.options.priority))
        await self._dispatch(self._endpointer.change_sample_rate(settings.sample_rate))
        if unit != self.unit:
            await self._release_unit()
        self._cancel_partials()
        self.settings = settings
        self.unit = unit
        self._endpointer.rules = settings.rules

    async def hold_unit(self) -> None:
        """Have the unit loaded, and keep it loaded until audio has stopped for a while."""
        if self._hold is None:
            hold = shared_hold(self.unit)
            await hold.join(self._client)
            self._hold = hold
        self._last_audio_at = time.monotonic()

    async def run(self, *coroutines: Coroutine[Any, Any, Any]) -> None:
        """Run the coroutines, and transcribe the backlog beside them, until any one of them ends.

        Raises FleetError once the session has been idle for `session_idle_seconds`.
        """
        own = (self._work_through_backlog(), self._watch_for_gaps())
        tasks = [asyncio.create_task(coroutine) for coroutine in (*own, *coroutines)]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            for task in (*tasks, *self._partial_tasks.values()):
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            while self._background_tasks:
                await asyncio.wait(self._background_tasks)
            self._free_memory()
            await self._release_unit()

    async def receive(self, read: Callable[[], Awaitable[T]]) -> T:
        """Await the caller's next message from `read`. A long gap before it ends the turn, as a pause would."""
        self._gap_began_at = time.monotonic()
        try:
            message = await read()
        finally:
            self._gap_began_at = None
        await self._is_gap_handled.wait()
        return message

    async def add_audio(self, audio: bytes) -> None:
        """Take 16-bit mono PCM of any length. A sample may be split between two calls."""
        await self.hold_unit()
        for start in range(0, len(audio), _VAD_SLICE_BYTES):
            if frames := self._endpointer.split(audio[start : start + _VAD_SLICE_BYTES]):
                probabilities = await self._vad.probabilities(frames)
                await self._dispatch(self._endpointer.add(frames, probabilities))
        timeout = _MID_WORD_GAP_TIMEOUT_SECONDS if self._endpointer.is_mid_word else _GAP_TIMEOUT_SECONDS
        duration = len(audio) / SAMPLE_BYTES / self.settings.sample_rate
        self._gap_timeout_seconds = timeout + min(_MAX_GAP_EXTENSION_SECONDS, duration)

    async def flush(self) -> None:
        """End the turn as a pause would, if speech has begun one."""
        await self._dispatch(self._endpointer.flush())

    async def commit(self) -> None:
        """End the turn with all the audio so far, even if the VAD found no speech in it."""
        await self._dispatch(self._endpointer.commit())

    async def clear(self, *, emit_turn_end: bool) -> None:
        """Discard the current turn's audio, and its transcripts that have not been emitted yet."""
        for utterance in list(self._partial_tasks):
            if utterance.turn == self.turn:
                self._partial_tasks.pop(utterance).cancel()
        for utterance in list(self._backlog_settings):
            if utterance.turn == self.turn:
                del self._backlog_settings[utterance]
        turn_ended = self._endpointer.clear()
        if emit_turn_end:
            await self._dispatch([turn_ended])

    async def drain(self) -> None:
        """Wait until the transcripts of all the turns that have ended are emitted."""
        async with self._backlog_changed:
            await self._backlog_changed.wait_for(lambda: not self._backlog)

    async def waiting_reason(self) -> str | None:
        """What the oldest job in progress is waiting for, if that job is late."""
        oldest = next(iter(self._jobs_in_progress), None)
        if oldest is None or time.monotonic() < oldest.began_at + _LATE_SECONDS:
            return None
        if oldest.job is None:
            return "the fleet is busy"
        try:
            info = await oldest.job.info()
        except FleetError:
            return None  # The job has just been erased. If it is another fault, the job's result reports it.
        if info.state == "queued":
            return info.activity or f"no worker of {info.unit} is free"
        return (info.activity or "the worker hasn't answered yet") if info.state == "running" else None

    async def _watch_for_gaps(self) -> None:
        """Notice when the caller's messages stop. A timeout on each read would set 50 timers a second."""
        idle_seconds = self._client.blocking.settings.gateway.session_idle_seconds
        busy_at = time.monotonic()
        while True:
            now = time.monotonic()
            began_at = self._gap_began_at or now
            timeout = max(self._gap_timeout_seconds, self._endpointer.rules.pause_seconds or 0)
            if now >= began_at + timeout:
                await self._handle_gap()
                busy_at = now if self._backlog else max(busy_at, began_at)
                if idle_seconds and now > busy_at + idle_seconds:
                    raise idle_error(idle_seconds)
                await asyncio.sleep(_GAP_TIMEOUT_SECONDS)
            else:
                # The next message may shorten the timeout, but never to less than this.
                await asyncio.sleep(min(began_at + timeout - now, _GAP_TIMEOUT_SECONDS))

    async def _handle_gap(self) -> None:
        self._is_gap_handled.clear()
        if self._endpointer.rules.pause_seconds is not None:
            await self.flush()
        if time.monotonic() > self._last_audio_at + _HOLD_TIMEOUT_SECONDS:
            await self._release_unit()
        self._is_gap_handled.set()

    async def _dispatch(self, events: Iterable[EndpointEvent]) -> None:
        for event in events:
            if isinstance(event, TurnStarted):
                await self._on_event(event)
            elif isinstance(event, TurnEnded):
                await self._on_event(event)
                await self._add_to_backlog(TurnTranscribed(event.turn))
            elif event.is_final:
                self._backlog_settings[event] = self.unit, self.settings
                await self._add_to_backlog(event)
            elif self._may_start_partial(event):
                transcribing = self._transcribe_partial(event, self.unit, self.settings)
                self._partial_tasks[event] = self._start_in_background(transcribing)

    async def _add_to_backlog(self, item: LiveUtterance | TurnTranscribed) -> None:
        def has_room() -> bool:
            size = sum(len(each.audio) for each in self._backlog if isinstance(each, LiveUtterance))
            return size < _MAX_BACKLOG_BYTES and len(self._backlog) < _MAX_BACKLOG_ITEMS

        async with self._backlog_changed:
            await self._backlog_changed.wait_for(has_room)
            self._backlog.append(item)
            self._backlog_changed.notify_all()

    def _may_start_partial(self, utterance: LiveUtterance) -> bool:
        if self._backlog or not load_shedder(self.unit).has_room_for(utterance):
            return False
        self._partial_tasks = {each: task for each, task in self._partial_tasks.items() if not task.done()}
        if utterance.ends_in_pause:
            # The final utterance can reuse this transcript, so it is worth making even if partials aren't emitted.
            return len(self._partial_tasks) < (1 if self._has_job_quota else 2)
        is_due = time.monotonic() > self._next_partial_at
        return self.settings.emits_partials and not self._partial_tasks and is_due

    async def _transcribe_partial(
        self, utterance: LiveUtterance, unit: str, settings: LiveSettings
    ) -> Transcript | None:
        started = time.monotonic()
        try:
            transcript = await self._run_job(utterance, unit, settings)
        except FleetError:
            return None  # If the fault lasts, the final utterance's job reports it.
        # The next partial job waits as long as this one took, so that a session runs them at most half of the time.
        now = time.monotonic()
        self._next_partial_at = now + (now - started)
        if settings.emits_partials and utterance.end > self._newest_partial_end:
            self._newest_partial_end = utterance.end
            # Sending fails if the caller has disconnected. That can be ignored, since it ends `run` anyway.
            with suppress(Exception):
                await self._on_event(UtteranceTranscribed(utterance, transcript))
        return transcript

    async def _work_through_backlog(self) -> None:
        while True:
            async with self._backlog_changed:
                await self._backlog_changed.wait_for(lambda: self._backlog)
            item = self._backlog[0]
            if isinstance(item, TurnTranscribed):
                await self._on_event(item)
            elif item in self._backlog_settings:
                result = await self._transcribe_final(item)
                was_cleared = self._backlog_settings.pop(item, None) is None
                if not was_cleared:
                    await self._on_event(UtteranceTranscribed(item, result))
            async with self._backlog_changed:
                del self._backlog[0]
                self._backlog_changed.notify_all()

    async def _transcribe_final(self, utterance: LiveUtterance) -> Transcript | FleetError:
        unit, settings = self._backlog_settings[utterance]
        try:
            transcript = await self._reuse_partial(utterance)
            if transcript is None:
                while self._has_job_quota and self._background_tasks:
                    await asyncio.wait(self._background_tasks)
                transcript = await self._run_job(utterance, unit, settings)
            await off_loop(partial(self._client.blocking.count_utterance, unit, utterance.audio_seconds))
        except FleetError as error:
            self._remember_redacted("[DIGITS]", settings)  # The lost utterance may have begun a number.
            return error
        finally:
            self._cancel_partials()
        if transcript.text and _is_long_enough_to_detect(utterance):
            self._detected_language = transcript.language
        self._remember_redacted(transcript.text, settings)
        return transcript

    def _remember_redacted(self, text: str, settings: LiveSettings) -> None:
        if settings.request.redact:
            self._redacted_text = f"{self._redacted_text} {text}".strip()[-MAX_PRECEDING_CHARACTERS:]

    def _job_fields(self, utterance: LiveUtterance, settings: LiveSettings) -> dict[str, Any]:
        fields = dict(settings.fields)
        if not (settings.request.language or _is_long_enough_to_detect(utterance)):
            fields["language"] = self._detected_language
        if settings.request.redact:
            fields["preceding_text"] = self._redacted_text
        return fields

    async def _reuse_partial(self, utterance: LiveUtterance) -> Transcript | None:
        """The transcript of a partial utterance that had exactly this final utterance's audio, if there was one."""
        task = self._partial_tasks.get(replace(utterance, is_final=False))
        if task is None:
            return None
        await asyncio.wait([task])
        return None if task.cancelled() else task.result()

    async def _run_job(self, utterance: LiveUtterance, unit: str, settings: LiveSettings) -> Transcript:
        wav = wav_header(settings.sample_rate, len(utterance.audio)) + utterance.audio
        fields = self._job_fields(utterance, settings)
        # An utterance may take several jobs, so the jobs are unmetered and usage is counted once for the utterance. A
        # partial transcript is optional, so its job never waits for admission.
        admission_timeout = None if utterance.is_final else 0
        options = replace(
            settings.options, is_metered=False, is_durable=False, admission_timeout=admission_timeout
        )
        with load_shedder(unit).track_job(), self._track_progress() as in_progress:
            job: AsyncJob[Transcript] = await self._client.submit(TranscribeRequest, fields, options, wav)
            in_progress.job = job
            try:
                transcript = await job.result()
            finally:
                # The session delivers the text, so no copy needs to stay in Redis.
                self._start_in_background(_delete(job))
        _shift_times(transcript, utterance.start)
        return transcript

    @contextmanager
    def _track_progress(self) -> Iterator[_JobInProgress]:
        in_progress = _JobInProgress(time.monotonic())
        self._jobs_in_progress.append(in_progress)
        try:
            yield in_progress
        finally:
            self._jobs_in_progress.remove(in_progress)

    def _start_in_background(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(coroutine)
        self._background_tasks.add(task)
        task.add_done_callback(self._background_tasks.discard)
        return task

    def _cancel_partials(self) -> None:
        for task in self._partial_tasks.values():
            task.cancel()
        self._partial_tasks = {}

    def _free_memory(self) -> None:
        """Drop the audio now. The session and its protocol refer to each other, so they are freed late."""
        self._endpointer.clear()
        self._backlog.clear()
        self._backlog_settings.clear()
        self._partial_tasks.clear()

    async def _release_unit(self) -> None:
        if hold := self._hold:
            self._hold = None
            await hold.leave()


def _is_long_enough_to_detect(utterance: LiveUtterance) -> bool:
    return utterance.end - utterance.start >= _MIN_LANGUAGE_DETECTION_SECONDS


def _shift_times(transcript: Transcript, seconds: float) -> None:
    for segment in transcript.segments:
        spans: list[Segment | Word] = [segment, *(segment.words or ())]
        for span in spans:
            span.start = round(span.start + seconds, 3)
            span.end = round(span.end + seconds, 3)


async def _delete(job: AsyncJob[Transcript]) -> None:
    with suppress(FleetError):
        await job.delete()
