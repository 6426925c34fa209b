"""From a claim to work for the runner. A bad request or bad audio is refused here, before a model is loaded for it."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from speechfleet.contract.errors import FleetError
from speechfleet.contract.names import find_unit, suggest
from speechfleet.contract.requests import REQUESTS, SpeakRequest, TranscribeRequest
from speechfleet.contract.settings import Settings
from speechfleet.contract.voices import choose_built_in
from speechfleet.store.connection import Redis
from speechfleet.store.leases import Claim
from speechfleet.store.outputs import Outputs
from speechfleet.store.parts import Parts
from speechfleet.worker.failures import needing_extra
from speechfleet.worker.inputs import open_input
from speechfleet.worker.setbacks import TooNew, error_for
from speechfleet.worker.speakers.sharing import Speakers
from speechfleet.worker.text.parts import TextPart
from speechfleet.worker.text.sentences import count_parts
from speechfleet.worker.work import Work

if TYPE_CHECKING:
    from speechfleet.worker.audio.parts import PartReader

#: A long recording stays open between its parts, since to open it again is to read it again from the start.
_MOST_IDLE = 3
_IDLE_SECONDS = 300


@dataclass
class _Open:
    reader: "PartReader"
    files: ExitStack
    users: int = 0
    idle_since: float = 0
    #: Its job may have more parts for this worker.
    wanted: bool = False


class Opener:
    def __init__(self, settings: Settings, redis: Redis, speakers: Speakers) -> None:
        self._settings = settings
        self._redis, self._parts, self._speakers = redis, Parts(redis), speakers
        self._open: dict[tuple[str, str], _Open] = {}
        self._lock = threading.RLock()

    def open(self, claim: Claim, unit: str, files: ExitStack, meanwhile: Callable[[], None]) -> Work:
        """`unit` is the one that would run it. Its input stays open until `files` is closed.

        `meanwhile` is called now and then while the sound before a part is passed over.
        """
        order, settings = claim.record.order, self._settings
        if order.garbled:
            raise FleetError("invalid_request", "The message's arguments are not plain JSON.")
        if order.checked and not order.fields.keys() <= REQUESTS[order.task].model_fields.keys():
            raise TooNew
        request = REQUESTS[order.task].parse(order.fields, order.previous)
        if not find_unit(order.unit, [unit]):
            hint = suggest(order.unit, settings.units)
            raise FleetError("unknown_unit", f"There is no unit {order.unit!r}{hint}")
        request.check_kind(unit, settings.units[unit].kind)
        if isinstance(request, SpeakRequest):
            return Work(request, self._text_part(claim, request, unit, files))
        if not isinstance(request, TranscribeRequest):
            return Work(request, None)
        with needing_extra():
            from speechfleet.worker.audio.parts import AudioPart

        reader = files.enter_context(self._reader(claim, request.audio))
        return Work(request, AudioPart(reader, claim.lease.part, meanwhile))

    def let_go(self, claim: Claim) -> None:
        """The job has ended, or has no part left to take."""
        with self._lock:
            if found := self._open.get(_key(claim)):
                found.wanted = False

    def tidy(self) -> None:
        with self._lock:
            idle = sorted((key for key, each in self._open.items() if not each.users), key=self._age)
            for key in idle:
                if not self._open[key].wanted or self._age(key) > _IDLE_SECONDS or key in idle[_MOST_IDLE:]:
                    self._open.pop(key).files.close()

    def _text_part(self, claim: Claim, request: SpeakRequest, unit: str, files: ExitStack) -> TextPart:
        built_in = self._settings.units[unit].voices
        voice = (
            choose_built_in(request.voice, unit, built_in) if built_in else self._speakers.find(request.voice)
        )
        if (outputs := Outputs.of(self._redis, claim, self._settings.storage)) is None:
            raise error_for("lost")
        files.callback(outputs.leave)
        part = TextPart(request.text, claim.lease.part, outputs, voice)
        if not claim.record.seconds and (expected := count_parts(request.text)) > 1:
            self._parts.plan(claim.lease, part.seconds, expected)
        return part

    def _age(self, key: tuple[str, str]) -> float:
        return time.monotonic() - self._open[key].idle_since

    @contextmanager
    def _reader(self, claim: Claim, location: str) -> Iterator["PartReader"]:
        with self._lock:
            if found := self._open.get(_key(claim)):
                found.users += 1
        if found is None:
            found = self._open_anew(claim, location)
            with self._lock:
                self._open[_key(claim)] = found
        try:
            yield found.reader
        finally:
            with self._lock:
                found.users, found.idle_since = found.users - 1, time.monotonic()
                self.tidy()

    def _open_anew(self, claim: Claim, location: str) -> _Open:
        from speechfleet.worker.audio.length import measure
        from speechfleet.worker.audio.parts import PartReader, expected_parts

        with ExitStack() as files:
            source = files.enter_context(
                open_input(location, [*self._settings.input_roots, self._settings.storage])
            )
            seconds = claim.record.seconds or measure(source)
            if not claim.record.seconds and (expected := expected_parts(seconds)) > 1:
                self._parts.plan(claim.lease, seconds, expected)
            reader = PartReader(
                replace(source, seconds=seconds), partial(self._parts.agree_seam, claim.lease.job_id)
            )
            files.callback(reader.close)
            return _Open(reader, files.pop_all(), users=1, wanted=True)


def _key(claim: Claim) -> tuple[str, str]:
    """An idempotency key may bring an id back for another job, and a retry may follow the mending of a file."""
    fields = claim.record.fields
    return claim.lease.job_id, fields.get("retried") or fields["created"]
