"""The enrolled voices. Redis says which generation each name has, and storage holds its reference."""

import hashlib

from pydantic import BaseModel

from speechfleet.contract.errors import FleetError
from speechfleet.contract.limits import MAX_REFERENCE_BYTES
from speechfleet.contract.voices import fold_voice
from speechfleet.store import keys
from speechfleet.store.files.storage import read_whole
from speechfleet.store.redis.client import Redis, run_script

#: The version of a voice's record, and of an exported voice.
VOICE_FORMAT = 1
#: A name that comes back within this time goes on from its last generation.
_REMEMBER_SECONDS = 365 * 86_400


class Voice(BaseModel, frozen=True):
    """One generation of an enrolled voice."""

    format: int = VOICE_FORMAT
    #: New with every upload, so it tells generations apart even if Redis has lost count.
    id: str
    name: str
    generation: int = 0
    #: Its URL. The file is as it was uploaded.
    reference: str
    sha256: str
    seconds: float
    created: float = 0

    @property
    def folded(self) -> str:
        return fold_voice(self.name)

    def read_reference(self) -> bytes:
        """Raises `input_missing` if storage has lost or damaged it."""
        data = read_whole(self.reference, self.sha256, MAX_REFERENCE_BYTES)
        if data is None:
            message = f"The reference of {self.name} is damaged or missing in storage. Add the voice again."
            raise FleetError("input_missing", message)
        return data


class VoiceRecords:
    """The voices in Redis. `add` and `remove` return the files that became due, so the caller can delete them now."""

    def __init__(self, redis: Redis) -> None:
        self._redis = redis

    def get(self, name: str) -> Voice | None:
        text = self._redis.hget(keys.VOICES, fold_voice(name))
        return _read(text) if text else None

    def all(self) -> list[Voice]:
        return [_read(text) for _, text in sorted(dict(self._redis.hscan_iter(keys.VOICES)).items())]

    def stale(self, voices: list[Voice]) -> list[Voice]:
        """Those of `voices` that have been replaced or removed."""
        texts = self._redis.hmget(keys.VOICES, [each.folded for each in voices]) if voices else []
        return [
            each for each, text in zip(voices, texts, strict=True) if not text or _read(text).id != each.id
        ]

    def add(self, voice: Voice) -> tuple[Voice, list[str]]:
        args = (voice.folded, voice.model_dump_json())
        reply = run_script(
            self._redis, "add_voice", [_generation_key(voice.name)], *args, despite_full_memory=False
        )
        if reply is None:
            raise FleetError(
                "storage_failed", "The reference's copy ran out while Redis was away. Add it again."
            )
        return _read(reply[0]), reply[1:]

    def remove(self, name: str) -> list[str]:
        args = (fold_voice(name), _REMEMBER_SECONDS)
        return list(run_script(self._redis, "remove_voice", [_generation_key(name)], *args))


_read = Voice.model_validate_json


def _generation_key(name: str) -> str:
    """By a digest, so that a removed voice leaves no name behind."""
    return keys.generation(hashlib.sha256(fold_voice(name).encode()).hexdigest())
