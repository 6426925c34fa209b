"""An exported voice: a ZIP file with `voice.json`, and the reference as it was uploaded."""

import io
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import IO

from pydantic import BaseModel

from speechfleet.contract.errors import FleetError
from speechfleet.contract.limits import MAX_REFERENCE_BYTES, check_reference_bytes
from speechfleet.store.voices.records import VOICE_FORMAT, Voice

_LABEL, _MAX_LABEL_BYTES = "voice.json", 2**16


class _Label(BaseModel):
    format: int
    name: str
    #: The other file's name.
    reference: str


def pack_voice(voice: Voice, reference: bytes) -> bytes:
    label = _Label(format=VOICE_FORMAT, name=voice.name, reference=PurePosixPath(voice.reference).name)
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(_LABEL, label.model_dump_json())
        archive.writestr(label.reference, reference)
    return file.getvalue()


def read_voice(file: IO[bytes], shown: str) -> tuple[str, bytes, str]:
    """The voice's name, its reference, and that file's name. Nothing is unpacked to disk."""
    with _refusing(shown), zipfile.ZipFile(file) as archive:
        with archive.open(_LABEL) as member:
            label = _Label.model_validate_json(member.read(_MAX_LABEL_BYTES))
        if label.format > VOICE_FORMAT:
            raise FleetError("invalid_request", f"{shown} is from a newer release. Upgrade to import it.")
        with archive.open(label.reference) as member:
            reference = member.read(MAX_REFERENCE_BYTES + 1)
    check_reference_bytes(len(reference), shown)
    return label.name, reference, label.reference


@contextmanager
def _refusing(shown: str) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, OSError, RuntimeError, ValueError):
        message = f"{shown} is damaged, or is no exported voice. To enrol a recording, use `voices add`."
        raise FleetError("invalid_request", message) from None
