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

_METADATA_FILE = "voice.json"
_MAX_METADATA_BYTES = 2**16


class _Metadata(BaseModel):
    format: int
    name: str
    #: The name of the reference recording inside the archive.
    reference: str


def pack_voice(voice: Voice, reference: bytes) -> bytes:
    metadata = _Metadata(format=VOICE_FORMAT, name=voice.name, reference=PurePosixPath(voice.reference).name)
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_METADATA_FILE, metadata.model_dump_json())
        archive.writestr(metadata.reference, reference)
    return file.getvalue()


def unpack_voice(file: IO[bytes], file_name: str) -> tuple[str, bytes, str]:
    """Returns the voice's name, its reference's bytes, and the reference's file name. Nothing is written to disk."""
    with _archive_errors(file_name), zipfile.ZipFile(file) as archive:
        with archive.open(_METADATA_FILE) as member:
            metadata = _Metadata.model_validate_json(member.read(_MAX_METADATA_BYTES))
        if metadata.format > VOICE_FORMAT:
            raise FleetError("invalid_request", f"{file_name} is from a newer release. Upgrade to import it.")
        with archive.open(metadata.reference) as member:
            reference = member.read(MAX_REFERENCE_BYTES + 1)
    check_reference_bytes(len(reference), file_name)
    return metadata.name, reference, metadata.reference


@contextmanager
def _archive_errors(file_name: str) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, OSError, RuntimeError, ValueError):
        message = f"{file_name} is damaged, or is no exported voice. To enrol a recording, use `voices add`."
        raise FleetError("invalid_request", message) from None
