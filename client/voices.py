"""`fleet.voices`: the built-in voices, and the enrolled ones."""

import builtins
import hashlib
import io
import os
import re
import uuid
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import PurePath
from typing import IO

from speechfleet.client.audio import Audio, open_audio
from speechfleet.client.uploads import copying, storage_of
from speechfleet.client.voice_files import read_voice, write_voice
from speechfleet.contract.errors import FleetError
from speechfleet.contract.limits import check_reference_bytes
from speechfleet.contract.names import find_unit, suggest
from speechfleet.contract.requests import SpeakRequest
from speechfleet.contract.voices import VoiceInfo, choose_built_in, find_voice, not_enrolled, voice_name
from speechfleet.scheduler.app import FleetApp
from speechfleet.scheduler.voice_check import VoiceCheck, check_voice
from speechfleet.store.files.storage import Uploads
from speechfleet.store.files.transfer import copy_audio
from speechfleet.store.fleet.config import read_built_in_voices, read_config
from speechfleet.store.redis.client import Redis
from speechfleet.store.voices.records import Voice, VoiceRecords
from speechfleet.store.voices.speaker_cache import derived_from

_CLONE_UNIT = "clone"


class Voices:
    """Names ignore case and outer spaces."""

    def __init__(
        self, app: FleetApp, redis: Redis, redis_errors: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._app, self._redis, self._redis_errors = app, redis, redis_errors
        self._records, self._uploads = VoiceRecords(redis), Uploads(redis)

    def list(self) -> builtins.list[VoiceInfo]:
        """The built-in voices, and then the enrolled ones by name."""
        with self._redis_errors():
            built_in = [
                VoiceInfo(name=name, generation=0, unit=unit)
                for unit, names in self._built_in().items()
                for name in names
            ]
            return built_in + self._describe(self._records.all())

    def add(self, name: str, audio: Audio) -> VoiceInfo:
        """Enrol a voice from a path, a URL, bytes or a binary file. A name that is in use gets a new generation."""
        name = _checked(name)
        with self._redis_errors(), open_audio(audio, check_reference_bytes) as (file, shown):
            return self._enrol(name, file, shown, PurePath(shown).suffix)

    def remove(self, name: str) -> None:
        """Delete a voice's reference, and all that was derived from it."""
        with self._redis_errors():
            self._erase(self._records.remove(self._enrolled(name).name))

    def export(self, name: str, path: str | os.PathLike[str]) -> None:
        """Write an enrolled voice to a file, for `import_` to read in any fleet."""
        with self._redis_errors():
            voice = self._enrolled(name)
            storage_of(read_config(self._redis, self._app.settings))
        write_voice(path, voice, voice.read_reference())

    def import_(self, file: Audio, name: str | None = None) -> VoiceInfo:
        """Enrol an exported voice, under its own name or this one."""
        whole = io.BytesIO()
        with open_audio(file) as (opened, shown):
            copy_audio(opened, shown, whole.write, _counter(shown, beside=2**20))
        own, reference, inner = read_voice(whole, shown)
        with self._redis_errors():
            name = _checked(own if name is None else name)
            return self._enrol(name, io.BytesIO(reference), inner, PurePath(inner).suffix)

    def _unit_for(self, request: SpeakRequest) -> str | None:
        """Check a request's voice. With no unit named, the voice picks its own."""
        built_in, name = self._built_in(), request.voice
        default = find_unit(request.default_unit, built_in)
        if request.unit is None and name is not None:
            for unit in sorted(built_in, key=lambda each: each != default):
                if find_voice(name, built_in[unit]):
                    return unit
        units = read_config(self._redis, self._app.settings).units
        unit = find_unit(request.unit or request.default_unit, units) or ""
        is_enrolled = name is not None and self._records.get(name) is not None
        needs_enrolled = unit in units and request.task in units[unit].tasks and unit not in built_in
        if needs_enrolled and not is_enrolled:
            raise not_enrolled(name, [each.name for each in self._records.all()])
        if unit in built_in and request.unit is None and name is not None:
            if is_enrolled:
                return _CLONE_UNIT
            known = [each.name for each in self.list()]
            hint = (
                suggest(name, known, 0.6) or f". It has {', '.join(known[:10])}. See: speechfleet voices list"
            )
            raise FleetError("unknown_voice", f"The fleet has no voice {name!r}{hint}")
        if unit in built_in:
            choose_built_in(name, unit, built_in[unit])
        return request.unit

    def _enrol(self, name: str, file: IO[bytes], shown: str, suffix: str) -> VoiceInfo:
        self._refuse_built_in(name)
        storage = storage_of(read_config(self._redis, self._app.settings))
        # A format with no header is known by its extension. The rest of the file's name may be the speaker's.
        suffix = suffix.lower() if re.fullmatch(r"\.[A-Za-z0-9]{1,8}", suffix) else ""
        url = self._uploads.place(storage, f"reference{suffix}", "voices")
        digest = hashlib.sha256()
        with copying(self._redis, url, file, shown, [_counter(shown), digest.update]):
            try:
                check = VoiceCheck(url=url, name=shown.encode(errors="replace").decode(), storage_url=storage)
                seconds = check_voice(self._app, self._redis, check)
            except BaseException:
                self._uploads.delete(url)
                raise
            voice, old = self._records.add(
                Voice(
                    id=uuid.uuid4().hex, name=name, reference=url, sha256=digest.hexdigest(), seconds=seconds
                )
            )
        self._erase(old)
        return self._describe([voice])[0]

    def _enrolled(self, name: str) -> Voice:
        if (voice := self._records.get(name := _checked(name))) is None:
            self._refuse_built_in(name)
            raise not_enrolled(name, [each.name for each in self._records.all()])
        return voice

    def _refuse_built_in(self, name: str) -> None:
        for unit, names in self._built_in().items():
            if voice := find_voice(name, names):
                raise FleetError("invalid_request", f"{voice} is built in. The settings of {unit} list it.")

    def _built_in(self) -> dict[str, builtins.list[str]]:
        return read_built_in_voices(self._redis, self._app.settings)

    def _describe(self, voices: Sequence[Voice]) -> builtins.list[VoiceInfo]:
        return [
            VoiceInfo(
                derived=derived, **voice.model_dump(include={"name", "generation", "seconds", "created"})
            )
            for voice, derived in zip(voices, derived_from(self._redis, voices), strict=True)
        ]

    def _erase(self, urls: Sequence[str]) -> None:
        for url in urls:
            self._uploads.delete_if_reachable(url)


def _checked(name: str) -> str:
    try:
        return voice_name(name)
    except ValueError as error:
        raise FleetError("invalid_request", f"{str(error).capitalize()}.") from None


def _counter(shown: str, beside: int = 0) -> Callable[[bytes], None]:
    """Refuses a stream as it passes the limit."""
    size = -beside

    def count(chunk: bytes) -> None:
        nonlocal size
        check_reference_bytes(size := size + len(chunk), shown)

    return count
