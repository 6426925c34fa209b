"""The voices that one caller sees: listing, enrolling and removing them, and checking those that a request names."""

import hashlib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import PurePath
from typing import IO

from speechfleet.client.audio import reference_size_guard
from speechfleet.client.transports.uploads import mounted_storage, uploading
from speechfleet.client.voice_files import pack_voice
from speechfleet.contract.errors import FleetError
from speechfleet.contract.keys import Caller
from speechfleet.contract.names import find_unit, suggest
from speechfleet.contract.requests import Request, SpeakersRequest, SpeakRequest
from speechfleet.contract.ssml import read_ssml
from speechfleet.contract.steps import planned_steps
from speechfleet.contract.units import UnitInfo
from speechfleet.contract.voices import (
    VoiceInfo,
    choose_built_in,
    find_built_in,
    find_voice,
    not_enrolled,
    refuse_unoffered,
    voices_for,
)
from speechfleet.scheduler.app import FleetApp
from speechfleet.scheduler.voice_check import VoiceCheck, check_voice
from speechfleet.store.files.storage import Uploads
from speechfleet.store.fleet.config import FleetConfig, read_built_in_voices, read_config
from speechfleet.store.redis.client import Redis
from speechfleet.store.voices.records import Voice, VoiceRecords
from speechfleet.store.voices.speaker_cache import list_speaker_entries

_CLONE_UNIT = "clone"


class VoiceRegistry:
    """Methods raise `RedisError`, which `DirectTransport` turns into `FleetError`."""

    def __init__(self, app: FleetApp, redis: Redis, caller: Caller) -> None:
        self._app = app
        self._redis = redis
        self._caller = caller
        self._records = VoiceRecords(redis, caller.name)
        self._uploads = Uploads(redis)

    def describe_all(self) -> list[VoiceInfo]:
        voices = []
        for unit, names in self._built_in().items():
            voices += [VoiceInfo(name=name, generation=0, unit=unit) for name in names]
        return voices + self._describe(self._records.all())

    def remove(self, name: str) -> None:
        self._erase(self._records.remove(self._manageable(name, "remove")))

    def export(self, name: str) -> bytes:
        voice = self._manageable(name, "export")
        mounted_storage(read_config(self._redis, self._app.settings))
        return pack_voice(voice, voice.read_reference())

    def resolve_units(
        self, request: Request, fleet: FleetConfig, references: Collection[str] = ()
    ) -> Request:
        """Check that a request's voices exist, and fill in the units of its speech and of its steps.

        `references` are the names of speakers whose recordings come with the job, and so need not be enrolled.
        """
        if planned := planned_steps(request):
            units = [fleet.unit_for(self.resolve_units(step, fleet, references)) for step in planned]
            steps = [step | {"unit": unit} for step, unit in zip(request.then, units, strict=True)]
            request = request.model_copy(update={"then": steps})
        if isinstance(request, SpeakRequest):
            return request.model_copy(update={"unit": self._speech_unit(request, fleet.units)})
        if isinstance(request, SpeakersRequest):
            for name in request.voices:
                if name not in references:
                    self._enrolled(name)
        return request

    def _speech_unit(self, request: SpeakRequest, units: Mapping[str, UnitInfo]) -> str | None:
        """Check a speech request's voices, and return its unit. If it names none, a voice or `xml:lang` decides."""
        built_in = self._built_in()
        names = request.named_voices
        chosen = request.unit
        if chosen is None and (first := next(filter(None, names), None)):
            chosen = self._unit_with_voice(first, built_in, units)
        elif chosen is None and request.markup == "ssml" and (locale := read_ssml(request.text).locale):
            speaking = [unit for unit in built_in if voices_for(locale, built_in[unit])]
            chosen = None if find_unit(request.default_unit, speaking) else next(iter(speaking), None)
        unit = find_unit(chosen or request.default_unit, units) or ""
        speaks = unit in units and request.task in units[unit].tasks
        for name in names:
            if unit in built_in:
                choose_built_in(name, unit, built_in[unit], blends=units[unit].blends)
            elif speaks and not (name and self._records.get(name)):
                raise not_enrolled(name, [each.name for each in self._records.all()])
        return chosen

    def _unit_with_voice(
        self, name: str, built_in: Mapping[str, list[str]], units: Mapping[str, UnitInfo]
    ) -> str | None:
        """The unit that speaks in the named voice.

        The name is looked up in the default unit's voices, then the enrolled voices, and then other units' voices. That
        order keeps a newly added unit from taking over the name of an enrolled voice.
        """
        default = find_unit(SpeakRequest.default_unit, built_in)
        offering = [
            unit for unit in built_in if find_built_in(name, built_in[unit], blends=units[unit].blends)
        ]
        if default in offering:
            return default
        if self._records.get(name):
            return _CLONE_UNIT if default else None
        if offering or not default:
            return next(iter(offering), None)
        refuse_unoffered(name)
        known = [each.name for each in self.describe_all()]
        hint = suggest(name, known, 0.6) or f". It has {', '.join(known[:10])}. See: speechfleet voices list"
        raise FleetError("unknown_voice", f"The fleet has no voice {name!r}{hint}")

    def add(self, name: str, file: IO[bytes], file_name: str, nonce: str) -> VoiceInfo:
        if not self._records.get(name):
            self._refuse_built_in(name)
        storage = mounted_storage(read_config(self._redis, self._app.settings))
        # Keep the extension, which identifies a headerless format. The rest of the name may identify the speaker.
        suffix = PurePath(file_name).suffix
        suffix = suffix.lower() if re.fullmatch(r"\.[A-Za-z0-9]{1,8}", suffix) else ""
        url = self._uploads.new_url(storage, f"reference{suffix}", "voices")
        digest = hashlib.sha256()
        with uploading(self._redis, url, file, file_name, [reference_size_guard(file_name), digest.update]):
            try:
                check = VoiceCheck(
                    url=url, name=file_name.encode(errors="replace").decode(), storage_url=storage
                )
                seconds = check_voice(self._app, self._redis, check)
            except BaseException:
                self._uploads.delete(url)
                raise
            sha256 = digest.hexdigest()
            # The id keys the speaker cache, so the owner is hashed in: no caller can choose another's voice id.
            id_source = json.dumps([self._caller.name, name, nonce, sha256])
            voice, replaced_urls = self._records.add(
                Voice(
                    id=hashlib.sha256(id_source.encode()).hexdigest()[:32],
                    name=name,
                    owner=self._caller.name,
                    reference=url,
                    sha256=sha256,
                    seconds=seconds,
                )
            )
        self._erase(replaced_urls)
        return self._describe([voice])[0]

    def _enrolled(self, name: str) -> Voice:
        if (voice := self._records.get(name)) is None:
            self._refuse_built_in(name)
            raise not_enrolled(name, [each.name for each in self._records.all()])
        return voice

    def _manageable(self, name: str, action: str) -> Voice:
        voice = self._enrolled(name)
        if voice.owner is None and not self._caller.is_admin:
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
            for voice, derived in zip(voices, list_speaker_entries(self._redis, voices), strict=True)
        ]

    def _erase(self, urls: Sequence[str]) -> None:
        for url in urls:
            self._uploads.delete_if_reachable(url)
