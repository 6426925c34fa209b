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
    #: The name of the key that enrolled it. With none, it is for all to use.
    owner: str | None = None

    @property
    def folded(self) -> str:
        """What the scripts know it by."""
        return _folded(self.name, self.owner)

    def read_reference(self) -> bytes:
        """Raises `input_missing` if storage has lost or damaged it."""
        data = read_whole(self.reference, self.sha256, MAX_REFERENCE_BYTES)
        if data is None:
            message = f"The reference of {self.name} is damaged or missing in storage. Add the voice again."
            raise FleetError("input_missing", message)
        return data


class VoiceRecords:
    """The voices in Redis. `add` and `remove` return the files that became due, so the caller can delete them now."""

    def __init__(self, redis: Redis, owner: str | None = None) -> None:
        """It sees this key's voices, and those with no owner. The key's own hide others of the same name."""
        self._redis, self._owners = redis, list(dict.fromkeys([owner, None]))

    def get(self, name: str) -> Voice | None:
        texts = (self._redis.hget(keys.voices(owner), fold_voice(name)) for owner in self._owners)
        return next((_read(text) for text in texts if text), None)

    def all(self) -> list[Voice]:
        texts = {
            name: text
            for owner in self._owners[::-1]
            for name, text in self._redis.hscan_iter(keys.voices(owner))
        }
        return [_read(text) for _, text in sorted(texts.items())]

    def stale(self, voices: list[Voice]) -> list[Voice]:
        """Those of `voices`, whoever owns them, that have been replaced or removed."""
        batch = self._redis.pipeline(transaction=False)
        for each in voices:
            batch.hget(keys.voices(each.owner), fold_voice(each.name))
        return [
            each
            for each, text in zip(voices, batch.execute(), strict=True)
            if not text or _read(text).id != each.id
        ]

    def add(self, voice: Voice) -> tuple[Voice, list[str]]:
        args = (voice.folded, voice.model_dump_json(exclude_none=True))
        reply = run_script(
            self._redis, "add_voice", [_generation_key(voice)], *args, despite_full_memory=False
        )
        if reply is None:
            raise FleetError(
                "storage_failed", "The reference's copy ran out while Redis was away. Add it again."
            )
        return _read(reply[0]), reply[1:]

    def remove(self, voice: Voice) -> list[str]:
        return list(
            run_script(self._redis, "remove_voice", [_generation_key(voice)], voice.folded, _REMEMBER_SECONDS)
        )


_read = Voice.model_validate_json


def _folded(name: str, owner: str | None) -> str:
    return f"{owner}\n{fold_voice(name)}" if owner else fold_voice(name)


def _generation_key(voice: Voice) -> str:
    """By a digest, so that a removed voice leaves no name behind."""
    return keys.generation(hashlib.sha256(voice.folded.encode()).hexdigest())
