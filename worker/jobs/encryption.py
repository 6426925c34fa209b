"""Encrypting what a job with `redact` saves in Redis before its transcript is whole.

A card's number may lie across two parts, which different workers decode, so nothing can be redacted until all are
done. The key is made from the recording's bytes and is stored nowhere. So only who has the recording can read the text.
"""

import base64
import hashlib
import io
import json
from typing import Any

from cryptography.fernet import Fernet, InvalidToken

from speechfleet.worker.audio.source import Source
from speechfleet.worker.jobs.errors import error_for

#: A recording is read whole up to their product, and a larger one in this many places.
_BLOCKS, _BLOCK_BYTES = 128, 2**18


class RecordingCipher:
    def __init__(self, source: Source, job_id: str) -> None:
        digest = hashlib.sha256(job_id.encode())
        with source.open() as file:
            size = file.seek(0, io.SEEK_END)
            for start in range(0, size, max(_BLOCK_BYTES, size // _BLOCKS)):
                file.seek(start)
                digest.update(file.read(_BLOCK_BYTES))
        self._fernet = Fernet(base64.urlsafe_b64encode(digest.digest()))

    def encrypt(self, value: Any) -> str:
        return self._fernet.encrypt(json.dumps(value).encode()).decode()

    def decrypt(self, encrypted: str) -> Any:
        try:
            return json.loads(self._fernet.decrypt(encrypted))
        except InvalidToken:
            raise error_for("changed") from None
