"""`fleet.voices`: the built-in voices, and the enrolled ones."""

import builtins
import io
import os
import uuid

from speechfleet.client.audio import Audio, open_audio, reference_size_guard
from speechfleet.client.saving import atomic_write
from speechfleet.client.transports.base import Transport
from speechfleet.client.voice_files import unpack_voice
from speechfleet.contract.errors import FleetError
from speechfleet.contract.limits import check_reference_bytes
from speechfleet.contract.voices import VoiceInfo, voice_name
from speechfleet.store.files.transfer import copy_audio


class Voices:
    """A fleet's voices. Voice names ignore case, and leading and trailing spaces."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def list(self) -> builtins.list[VoiceInfo]:
        """The built-in voices, and then the enrolled ones by name."""
        return self._transport.list_voices()

    def add(self, name: str, audio: Audio) -> VoiceInfo:
        """Enrol a voice from a path, a URL, bytes or a binary file. A voice that already has the name is replaced."""
        name = check_voice_name(name)
        with open_audio(audio, check_reference_bytes) as (file, file_name):
            return self._transport.add_voice(name, file, file_name, str(uuid.uuid4()))

    def remove(self, name: str) -> None:
        """Delete a voice's reference, and all that was derived from it."""
        self._transport.remove_voice(check_voice_name(name))

    def export(self, name: str, path: str | os.PathLike[str]) -> None:
        """Write an enrolled voice to a file, for `import_` to read in any fleet."""
        packed = self._transport.export_voice(check_voice_name(name))
        with atomic_write(path) as file:
            file.write(packed)

    def import_(self, file: Audio, name: str | None = None) -> VoiceInfo:
        """Enrol an exported voice, under `name` or else the name that it was exported with."""
        archive = io.BytesIO()
        with open_audio(file) as (opened, file_name):
            copy_audio(
                opened, file_name, archive.write, reference_size_guard(file_name, overhead_bytes=2**20)
            )
        exported_name, reference, reference_name = unpack_voice(archive, file_name)
        name = check_voice_name(exported_name if name is None else name)
        return self._transport.add_voice(name, io.BytesIO(reference), reference_name, str(uuid.uuid4()))


def check_voice_name(name: str) -> str:
    try:
        return voice_name(name)
    except ValueError as error:
        raise FleetError("invalid_request", f"{str(error).capitalize()}.") from None
