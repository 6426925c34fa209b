"""One live stream: sound in, and turns and texts out, in order. Each utterance is a job, so a crash loses none."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeVar

from speechfleet.client import AsyncJob, Hold
from speechfleet.client.event_loop import off_loop
from speechfleet.client.options import Options
from speechfleet.client.service import AsyncServiceFleet
from speechfleet.contract.errors import FleetError
from speechfleet.contract.requests import TranscribeRequest
from speechfleet.contract.results import Segment, Transcript, Word
from speechfleet.gateway.live.load import load_of
from speechfleet.gateway.live.utterances import Cut, TurnEnded, TurnRules, TurnStarted, Utterance, Utterances
from speechfleet.gateway.live.vad import VoiceActivity
from speechfleet.store.files.joining import joiner_for

T = TypeVar("T")

MIN_RATE, MAX_RATE = 8_000, 96_000
#: The fields of a job that have an effect here, beside `language` and `prompt`.
JOB_FIELDS = ("keywords", "words", "redact", "translate", "unit", "metadata", "priority")
#: Sound that stops coming for this long has paused. In mid-word it is more likely the network, and gets longer.
_STALL_SECONDS, _MID_WORD_SECONDS = 0.6, 3
_HOLD_SECONDS = 10
#: With this much sound waiting for its text, no more is read.
_MAX_WAITING_BYTES, _MAX_WAITING = 16 * 2**20, 1_000
#: A message may hold minutes of sound, and other sessions get their turn after this much of it.
_SLICE_BYTES = 2**15
#: Whisper is unsure of the language in less.
_LANGUAGE_SECONDS = 3


@dataclass(frozen=True)
class LiveSettings:
    #: Those of each utterance's job.
    fields: Mapping[str, Any]
    options: Options
    rate: int
    turns: TurnRules
    wants_partials: bool = True

    @cached_property
    def request(self) -> TranscribeRequest:
        return TranscribeRequest.parse(self.fields)

    @property
    def rules(self) -> TurnRules:
        rules = self.turns
        if rules.pause is None:
            rules = replace(rules, lead=10, long=20)
        if self.request.redact:
            # Half a card's number is not known for one, so the pauses between its groups must not cut it.
            rules = replace(
                rules, pause=None if rules.pause is None else max(2, rules.pause), long=60, longest=60
            )
        return rules


@dataclass(frozen=True)
class Heard:
    """An utterance's text, with times in seconds of the stream, or why a final one has none."""

    utterance: Utterance
    result: Transcript | FleetError


@dataclass(frozen=True)
class TurnWritten:
    """All of the turn's texts have been told."""

    turn: int


Event = TurnStarted | TurnEnded | Heard | TurnWritten


class LiveSession:
    """Call `configure` first, and the other methods from the coroutine that is given to `run`."""

    settings: LiveSettings

    def __init__(self, client: AsyncServiceFleet, tell: Callable[[Event], Awaitable[None]]) -> None:
        self._client, self._tell, self.unit = client, tell, ""
        self._utterances = Utterances(MIN_RATE, TurnRules(None), VoiceActivity())
        self._language: str | None = None
        #: The final utterances and the ends of turns that are not yet told. The first is being written.
        self._waiting: list[Utterance | TurnWritten] = []
        self._changed = asyncio.Condition()
        self._partials: dict[Utterance, asyncio.Task[Transcript | None]] = {}
        #: Those tasks, and the ones that erase their jobs.
        self._tasks: set[asyncio.Task[Any]] = set()
        #: The unit and the settings of each final utterance that waits, unless its turn was cleared.
        self._final_settings: dict[Utterance, tuple[str, LiveSettings]] = {}
        self._hold: Hold | None = None
        self._heard_at, self._patience, self._rested_at = time.monotonic(), _STALL_SECONDS, 0.0
        #: The end of the newest partial text that was told.
        self._told_until = -math.inf

    @property
    def is_empty(self) -> bool:
        return self._utterances.is_empty

    @property
    def turn(self) -> int:
        return self._utterances.turn

    @property
    def _is_limited(self) -> bool:
        """Whether its key may have only so many jobs. It then has one at a time, so that no final one is refused."""
        return bool(self._client.blocking.caller.quotas.max_active)

    async def configure(self, settings: LiveSettings) -> None:
        """They hold for the utterances that end from now on. Raises FleetError, and changes nothing, if they can't."""
        fleet = self._client.blocking
        unit = (await off_loop(fleet.transport.fleet_config)).unit_for(settings.request)
        await off_loop(partial(fleet.check_quotas, settings.options.priority))
        await self._take(self._utterances.change_rate(settings.rate))
        if unit != self.unit:
            await self._let_go()
        self._drop_partials()
        self.settings, self.unit, self._utterances.rules = settings, unit, settings.rules

    async def warm_up(self) -> None:
        """Have the unit loaded, and kept until no sound has come for a while."""
        self._hold, self._heard_at = self._hold or await self._client.hold(self.unit), time.monotonic()

    async def run(self, *coroutines: Coroutine[Any, Any, Any]) -> None:
        """Write texts beside these, until one of them ends."""
        tasks = list(map(asyncio.create_task, (self._write(), *coroutines)))
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            for task in (*tasks, *self._partials.values()):
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            while self._tasks:
                await asyncio.wait(self._tasks)
            await self._let_go()

    async def receive(self, read: Callable[[], Awaitable[T]]) -> T:
        """The caller's next message. If sound stops coming meanwhile, that is a pause."""
        while True:
            pause = self._utterances.rules.pause
            with suppress(TimeoutError):
                async with asyncio.timeout(max(self._patience, pause or 0)):
                    return await read()
            if pause is not None:
                await self.flush()
            if time.monotonic() > self._heard_at + _HOLD_SECONDS:
                await self._let_go()

    async def add(self, sound: bytes) -> None:
        """Mono samples of 16 bits, in pieces of any size."""
        await self.warm_up()
        for start in range(0, len(sound), _SLICE_BYTES):
            await self._take(self._utterances.add(sound[start : start + _SLICE_BYTES]))
            await asyncio.sleep(0)
        self._patience = _MID_WORD_SECONDS if self._utterances.is_mid_word else _STALL_SECONDS
        self._patience += min(2, len(sound) / 2 / self.settings.rate)

    async def flush(self) -> None:
        """End the turn, if speech has begun one."""
        await self._take(self._utterances.flush())

    async def commit(self) -> None:
        await self._take(self._utterances.commit())

    async def clear(self, *, ends_turn: bool) -> None:
        """Drop the open turn's sound. Unless it then `ends_turn` as a commit would, nothing more is told of it."""
        turn = self.turn
        for each in [each for each in self._partials if each.turn == turn]:
            self._partials.pop(each).cancel()
        for each in [each for each in self._final_settings if each.turn == turn]:
            del self._final_settings[each]
        ended = self._utterances.clear()
        await self._take([ended] * ends_turn)

    async def finish(self) -> None:
        """Wait until all that has ended is told."""
        async with self._changed:
            await self._changed.wait_for(lambda: not self._waiting)

    async def _take(self, cuts: Iterable[Cut]) -> None:
        for cut in cuts:
            if not isinstance(cut, Utterance):
                await self._tell(cut)
            if isinstance(cut, TurnEnded):
                await self._queue(TurnWritten(cut.turn))
            elif isinstance(cut, Utterance) and cut.is_final:
                self._final_settings[cut] = self.unit, self.settings
                await self._queue(cut)
            elif isinstance(cut, Utterance) and self._has_time_for(cut):
                self._partials[cut] = self._start(self._write_partial(cut, self.unit, self.settings))

    async def _queue(self, item: Utterance | TurnWritten) -> None:
        def has_room() -> bool:
            size = sum(len(each.sound) for each in self._waiting if isinstance(each, Utterance))
            return size < _MAX_WAITING_BYTES and len(self._waiting) < _MAX_WAITING

        async with self._changed:
            await self._changed.wait_for(has_room)
            self._waiting.append(item)
            self._changed.notify_all()

    def _has_time_for(self, utterance: Utterance) -> bool:
        """A settled one may become the final text. Others take at most half the time, and none comes with `redact`."""
        if self._waiting or not load_of(self.unit).has_room:
            return False
        self._partials = {each: task for each, task in self._partials.items() if not task.done()}
        if utterance.is_settled:
            return len(self._partials) < (1 if self._is_limited else 2)
        return _shows_partials(self.settings) and not self._partials and time.monotonic() > self._rested_at

    async def _write_partial(
        self, utterance: Utterance, unit: str, settings: LiveSettings
    ) -> Transcript | None:
        began = time.monotonic()
        try:
            result = await self._transcribe(utterance, unit, settings)
        except FleetError:
            return None  # The final job will say why.
        self._rested_at = 2 * time.monotonic() - began
        if _shows_partials(settings) and utterance.end > self._told_until:
            self._told_until = utterance.end
            with suppress(Exception):  # The caller has gone, which `run` learns too.
                await self._tell(Heard(utterance, result))
        return result

    async def _write(self) -> None:
        while True:
            async with self._changed:
                await self._changed.wait_for(lambda: self._waiting)
            if isinstance(item := self._waiting[0], TurnWritten):
                await self._tell(item)
            elif item in self._final_settings:
                heard = await self._final(item)
                if self._final_settings.pop(item, None):
                    await self._tell(heard)
            async with self._changed:
                del self._waiting[0]
                self._changed.notify_all()

    async def _final(self, utterance: Utterance) -> Heard:
        unit, settings = self._final_settings[utterance]
        early = self._partials.get(replace(utterance, is_final=False))
        try:
            if early:
                await asyncio.wait([early])
            result = early.result() if early and not early.cancelled() else None
            while not result and self._is_limited and self._tasks:
                await asyncio.wait(self._tasks)
            result = result or await self._transcribe(utterance, unit, settings)
            await off_loop(partial(self._client.blocking.count_utterance, unit, utterance.seconds))
        except FleetError as error:
            return Heard(utterance, error)
        finally:
            self._drop_partials()
        if result.text and utterance.end - utterance.start >= _LANGUAGE_SECONDS:
            self._language = self._language or result.language
        return Heard(utterance, result)

    async def _transcribe(self, utterance: Utterance, unit: str, settings: LiveSettings) -> Transcript:
        wav = joiner_for("wav", settings.rate).head(len(utterance.sound) // 2) + utterance.sound
        fields = {**settings.fields, "language": settings.request.language or self._language}
        options = replace(
            settings.options, is_metered=False, admission_timeout=None if utterance.is_final else 0
        )
        with load_of(unit).job():
            job: AsyncJob[Transcript] = await self._client.submit(TranscribeRequest, fields, options, wav)
            is_kept = False
            try:
                result, is_kept = await job.result(), utterance.is_final
            finally:
                if not is_kept:
                    self._start(_erase(job))
        _shift(result, utterance.start)
        return result

    def _start(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self._tasks.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(self._tasks.discard)
        return task

    def _drop_partials(self) -> None:
        for task in self._partials.values():
            task.cancel()
        self._partials = {}

    async def _let_go(self) -> None:
        if hold := self._hold:
            self._hold = None
            await off_loop(hold.release)


def _shift(result: Transcript, seconds: float) -> None:
    timed: list[Segment | Word] = [*result.segments]
    timed += [word for segment in result.segments for word in segment.words or ()]
    for each in timed:
        each.start, each.end = round(each.start + seconds, 3), round(each.end + seconds, 3)


def _shows_partials(settings: LiveSettings) -> bool:
    return settings.wants_partials and not settings.request.redact


async def _erase(job: AsyncJob[Transcript]) -> None:
    with suppress(FleetError):
        await job.delete()
