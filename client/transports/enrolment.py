"""The voices that one caller sees: listing, enrolling and removing them, and checking those that a request names."""

import hashlib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import PurePath
from typing import IO

from speechfleet.client.audio import reference_counter
from speechfleet.client.transports.uploads import copying, storage_of
from speechfleet.client.voice_files import pack_voice
from speechfleet.contract.errors import FleetError
from speechfleet.contract.keys import Caller
from speechfleet.contract.names import find_unit, suggest
from speechfleet.contract.requests import Request, SpeakersRequest, SpeakRequest
from speechfleet.contract.steps import planned_steps
from speechfleet.contract.units import UnitInfo
from speechfleet.contract.voices import (
    VoiceInfo,
    choose_built_in,
    find_built_in,
    find_voice,
    not_enrolled,
    refuse_unoffered,
)
from speechfleet.scheduler.app import FleetApp
from speechfleet.scheduler.voice_check import VoiceCheck, check_voice
from speechfleet.store.files.storage import Uploads
from speechfleet.store.fleet.config import read_built_in_voices, read_config
from speechfleet.store.redis.client import Redis
from speechfleet.store.voices.records import Voice, VoiceRecords
from speechfleet.store.voices.speaker_cache import derived_from

_CLONE_UNIT = "clone"


class Enrolment:
    """Its methods raise Redis's own errors."""

    def __init__(self, app: FleetApp, redis: Redis, caller: Caller) -> None:
        self._app, self._redis, self._caller = app, redis, caller
        self._records, self._uploads = VoiceRecords(redis, caller.name), Uploads(redis)

    def describe_all(self) -> list[VoiceInfo]:
        built_in = [
            VoiceInfo(name=name, generation=0, unit=unit)
            for unit, names in self._built_in().items()
            for name in names
        ]
        return built_in + self._describe(self._records.all())

    def remove(self, name: str) -> None:
        self._erase(self._records.remove(self._own(name, "remove")))

    def export(self, name: str) -> bytes:
        voice = self._own(name, "export")
        storage_of(read_config(self._redis, self._app.settings))
        return pack_voice(voice, voice.read_reference())

    def with_unit(self, request: Request, references: Collection[str] = ()) -> Request:
        """Check the voices that a request names and doesn't bring. A speech request's voice may decide its unit."""
        if planned := planned_steps(request):
            fleet = read_config(self._redis, self._app.settings)
            units = [fleet.unit_for(self.with_unit(step, references)) for step in planned]
            steps = [step | {"unit": unit} for step, unit in zip(request.then, units, strict=True)]
            request = request.model_copy(update={"then": steps})
        if isinstance(request, SpeakRequest):
            return request.model_copy(update={"unit": self._unit_for(request)})
        for name in request.voices if isinstance(request, SpeakersRequest) else ():
            if name not in references:
                self._enrolled(name)
        return request

    def _unit_for(self, request: SpeakRequest) -> str | None:
        """Check a request's voices. With no unit named, the first of them picks its own."""
        built_in, units = self._built_in(), read_config(self._redis, self._app.settings).units
        names, named = request.named_voices, request.unit
        if named is None and (first := next(filter(None, names), None)):
            named = self._unit_of(first, built_in, units)
        unit = find_unit(named or request.default_unit, units) or ""
        for name in names:
            if unit in built_in:
                choose_built_in(name, unit, built_in[unit], blends=units[unit].blends)
            elif (
                unit in units and request.task in units[unit].tasks and not (name and self._records.get(name))
            ):
                raise not_enrolled(name, [each.name for each in self._records.all()])
        return named

    def _unit_of(
        self, name: str, built_in: Mapping[str, list[str]], units: Mapping[str, UnitInfo]
    ) -> str | None:
        """An enrolled voice goes before that of any unit but the default, since it may be older than the unit."""
        default = find_unit(SpeakRequest.default_unit, built_in)
        having = [unit for unit in built_in if find_built_in(name, built_in[unit], blends=units[unit].blends)]
        if default in having:
            return default
        if self._records.get(name):
            return _CLONE_UNIT if default else None
        if having or not default:
            return next(iter(having), None)
        refuse_unoffered(name)
        known = [each.name for each in self.describe_all()]
        hint = suggest(name, known, 0.6) or f". It has {', '.join(known[:10])}. See: speechfleet voices list"
        raise FleetError("unknown_voice", f"The fleet has no voice {name!r}{hint}")

    def add(self, name: str, file: IO[bytes], shown: str, nonce: str) -> VoiceInfo:
        if not self._records.get(name):
            self._refuse_built_in(name)
        storage = storage_of(read_config(self._redis, self._app.settings))
        # A format with no header is known by its extension. The rest of the file's name may be the speaker's.
        suffix = PurePath(shown).suffix
        suffix = suffix.lower() if re.fullmatch(r"\.[A-Za-z0-9]{1,8}", suffix) else ""
        url = self._uploads.place(storage, f"reference{suffix}", "voices")
        digest = hashlib.sha256()
        with copying(self._redis, url, file, shown, [reference_counter(shown), digest.update]):
            try:
                check = VoiceCheck(url=url, name=shown.encode(errors="replace").decode(), storage_url=storage)
                seconds = check_voice(self._app, self._redis, check)
            except BaseException:
                self._uploads.delete(url)
                raise
            # The id names what is derived from the voice, so no caller may be able to choose another's.
            made_of = json.dumps([self._caller.name, name, nonce, sha256 := digest.hexdigest()])
            voice, old = self._records.add(
                Voice(
                    id=hashlib.sha256(made_of.encode()).hexdigest()[:32],
                    name=name,
                    owner=self._caller.name,
                    reference=url,
                    sha256=sha256,
                    seconds=seconds,
                )
            )
        self._erase(old)
        return self._describe([voice])[0]

    def _enrolled(self, name: str) -> Voice:
        if (voice := self._records.get(name)) is None:
            self._refuse_built_in(name)
            raise not_enrolled(name, [each.name for each in self._records.all()])
        return voice

    def _own(self, name: str, action: str) -> Voice:
        if (voice := self._enrolled(name)).owner is None and not self._caller.is_admin:
            raise FleetError(
                "forbidden", f"{voice.name} is for every key to use, so only an admin may {action} it."
            )
        return voice

    def _refuse_built_in(self, name: str) -> None:
        for unit, names in self._built_in().items():
            if voice := find_voice(name, names):
                raise FleetError("invalid_request", f"{voice} is built in. The settings of {unit} list it.")

    def _built_in(self) -> dict[str, list[str]]:
        return read_built_in_voices(self._redis, self._app.settings)

    def _describe(self, voices: Sequence[Voice]) -> list[VoiceInfo]:
        return [
            VoiceInfo(
                derived=derived,
                **voice.model_dump(include={"name", "generation", "owner", "seconds", "created"}),
            )
            for voice, derived in zip(voices, derived_from(self._redis, voices), strict=True)
        ]

    def _erase(self, urls: Sequence[str]) -> None:
        for url in urls:
            self._uploads.delete_if_reachable(url)
