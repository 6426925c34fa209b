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
#: A removed voice that is enrolled again within this time continues from its last generation.
_REMEMBER_GENERATION_SECONDS = 365 * 86_400


class Voice(BaseModel, frozen=True):
    """One generation of an enrolled voice. Each enrolment under the same name makes a new generation."""

    format: int = VOICE_FORMAT
    #: The id is new with every upload, so it tells generations apart even if Redis has lost count.
    id: str
    name: str
    generation: int = 0
    #: The URL of the reference recording, which is stored as it was uploaded.
    reference: str
    sha256: str
    seconds: float
    created: float = 0
    #: The name of the key that enrolled the voice. A voice with no owner is for all to use.
    owner: str | None = None

    @property
    def folded(self) -> str:
        """The voice's name in Lua scripts: its folded name, after its owner and a line break if it has an owner."""
        name = fold_voice(self.name)
        return f"{self.owner}\n{name}" if self.owner else name

    def read_reference(self) -> bytes:
        """Read the reference recording. Raises `input_missing` if storage has lost or damaged it."""
        data = read_whole(self.reference, self.sha256, MAX_REFERENCE_BYTES)
        if data is None:
            message = f"The reference of {self.name} is damaged or missing in storage. Add the voice again."
            raise FleetError("input_missing", message)
        return data


class VoiceRecords:
    """The voices in Redis. `add` and `remove` return the files that became due, so the caller can delete them now."""

    def __init__(self, redis: Redis, owner: str | None = None) -> None:
        """`owner`'s voices are visible, and so are unowned ones unless `owner` has a voice of the same name."""
        self._redis = redis
        self._owners = list(dict.fromkeys([owner, None]))

    def get(self, name: str) -> Voice | None:
        texts = (self._redis.hget(keys.voices(owner), fold_voice(name)) for owner in self._owners)
        return next((_read(text) for text in texts if text), None)

    def all(self) -> list[Voice]:
        texts: dict[str, str] = {}
        for owner in reversed(self._owners):
            texts.update(self._redis.hscan_iter(keys.voices(owner)))
        return [_read(text) for _, text in sorted(texts.items())]

    def stale(self, voices: list[Voice]) -> list[Voice]:
        """The voices in this list that have been replaced or removed, whoever owns them."""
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
                "storage_failed", "The reference's copy expired while Redis was down. Add the voice again."
            )
        return _read(reply[0]), reply[1:]

    def remove(self, voice: Voice) -> list[str]:
        return list(
            run_script(
                self._redis,
                "remove_voice",
                [_generation_key(voice)],
                voice.folded,
                _REMEMBER_GENERATION_SECONDS,
            )
        )


_read = Voice.model_validate_json


def _generation_key(voice: Voice) -> str:
    """The Redis key for a removed voice's last generation. It has a digest of the name, so no name is left behind."""
    return keys.generation(hashlib.sha256(voice.folded.encode()).hexdigest())
