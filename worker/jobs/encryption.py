"""Encrypting what a job with `redact` saves in Redis before its transcript is whole.

A credit card number may span two parts on different workers, so nothing can be redacted until all parts are done.
The encryption key is a hash of the recording and is never stored, so reading the text takes the recording itself.
"""

import base64
import hashlib
import io
import json
from typing import Any

from cryptography.fernet import Fernet, InvalidToken

from speechfleet.worker.audio.source import Source
from speechfleet.worker.jobs.errors import refusal_error

#: The encryption key is a hash of this many evenly spaced chunks of the recording, or of all of it up to 32 MiB.
_HASHED_CHUNKS = 128
_CHUNK_BYTES = 2**18


class RecordingCipher:
    def __init__(self, source: Source, job_id: str) -> None:
        digest = hashlib.sha256(job_id.encode())
        with source.open() as file:
            size = file.seek(0, io.SEEK_END)
            for start in range(0, size, max(_CHUNK_BYTES, size // _HASHED_CHUNKS)):
                file.seek(start)
                digest.update(file.read(_CHUNK_BYTES))
        self._fernet = Fernet(base64.urlsafe_b64encode(digest.digest()))

    def encrypt(self, value: Any) -> str:
        return self._fernet.encrypt(json.dumps(value).encode()).decode()

    def decrypt(self, encrypted: str) -> Any:
        try:
            return json.loads(self._fernet.decrypt(encrypted))
        except InvalidToken:
            raise refusal_error("changed") from None
