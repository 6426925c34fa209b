"""What a batch remembers of each file that it wrote, by which it knows one that a person has edited since."""

import hashlib
import json
import logging
import os
import zlib
from pathlib import Path
from typing import Any, NamedTuple

logger = logging.getLogger(__name__)

_CHUNK_BYTES = 2**20
_sorted_json = json.JSONEncoder(sort_keys=True).encode


class WrittenFile(NamedTuple):
    """Stored as a JSON list. With the defaults, it reserves a name whose content the batch may replace."""

    #: A digest of the options that the file was rendered with, or None if the file is out of date.
    render_digest: str | None = None
    #: The file's size in bytes, or `NO_FILE`.
    size: int = 0
    #: The content's CRC-32. Format version 1 stored none, so there only the size can show an edit.
    checksum: int | None = None

    def is_edited(self, path: str) -> bool:
        if self.checksum is None and not self.size:
            return False
        size = size_on_disk(path)
        if size <= 0:  # Replacing a file that is gone or empty loses nothing.
            return False
        return size != self.size or self.checksum not in (None, _checksum(path))


#: By extension
WrittenFiles = dict[str, WrittenFile]
#: The size of an output that doesn't exist, such as the audio of a step that was skipped.
NO_FILE = -1
REDACTED_AUDIO_EXTENSION = ".redacted.wav"


def parse_written(text: str | None) -> WrittenFiles:
    return {extension: WrittenFile(*fields) for extension, fields in json.loads(text or "{}").items()}


def digest(value: Any) -> str:
    return hashlib.sha256(_sorted_json(value).encode()).hexdigest()[:32]


def render_digest(options: Any) -> str:
    return digest(options)[:12]


def size_on_disk(path: str) -> int:
    try:
        return os.path.getsize(path)  # noqa: PTH202  (faster than pathlib)
    except OSError:
        return NO_FILE


def warn_of_edit(name: str) -> None:
    logger.warning("%s was edited, so it is kept as it is. --redo would replace it.", name)


def _checksum(path: str) -> int | None:
    checksum = 0
    try:
        with Path(path).open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                checksum = zlib.crc32(chunk, checksum)
    except OSError:
        return None
    return checksum
