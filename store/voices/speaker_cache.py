"""The speaker cache's shared metadata: what each model has extracted from a voice, and the lease to extract it."""

from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel

from speechfleet.contract.voices import SpeakerEntry
from speechfleet.store import keys
from speechfleet.store.fleet.presence import Presence
from speechfleet.store.jobs.leases import LEASE_SECONDS
from speechfleet.store.redis.client import Redis, run_script
from speechfleet.store.voices.records import Voice

#: An entry that is unused for this long is deleted, such as that of a model which was replaced.
KEEP_SECONDS = 30 * 86_400


class SpeakerFile(BaseModel):
    """The file in storage that holds one model's speaker data for a voice."""

    generation: int
    bytes: int
    url: str
    sha256: str
    #: The processes that have the entry in memory, each named by `holder_name`.
    holders: dict[str, bool] = {}
    last_used: float = 0


def holder_name(worker_id: str, pid: int) -> str:
    return f"{worker_id}/{pid}"


class Derivation:
    """Access to one speaker cache entry: what one model extracts from one generation of a voice."""

    def __init__(self, redis: Redis, voice: Voice, model: str) -> None:
        self.voice, self.model = voice, model
        self._redis = redis
        self._lease = [keys.extraction(voice.id, model)]
        self._subject = (voice.folded, voice.id, model)

    def find_or_lease(self, token: str, damaged: str = "") -> SpeakerFile | Literal["yours", "taken", "gone"]:
        """Find the entry, or else take or renew the lease to extract it, which gives `yours`.

        An entry whose file is the URL `damaged` is dropped first.
        """
        reply = run_script(
            self._redis, "find_speaker", self._lease, *self._subject, token, LEASE_SECONDS, damaged
        )
        return reply if reply in ("yours", "taken", "gone") else SpeakerFile.model_validate_json(reply)

    def keep(self, token: str, entry: SpeakerFile) -> bool:
        """Publish an extracted entry. Returns False if the lease was lost or the voice has changed."""
        args = (token, entry.model_dump_json(), KEEP_SECONDS)
        return bool(run_script(self._redis, "save_speaker", self._lease, *self._subject, *args))

    def release(self, token: str) -> None:
        run_script(self._redis, "end_lease", self._lease, token)

    def note(self, holder: str, *, holds: bool, used: bool) -> None:
        """Record whether `holder` has the entry in memory, and whether it has just used it."""
        args = (self.voice.id, self.model, holder, int(holds), int(used), KEEP_SECONDS)
        run_script(self._redis, "note_speaker_use", [], *args)


def list_speaker_entries(redis: Redis, voices: Sequence[Voice]) -> list[list[SpeakerEntry]]:
    """Each voice's speaker cache entries, as users see them."""
    workers = Presence(redis).workers()
    names = {
        holder_name(each.identity.id, each.report.pid): each.identity.name for each in workers if each.report
    }

    def shown(model: str, text: str) -> SpeakerEntry:
        entry = SpeakerFile.model_validate_json(text)
        holders = sorted(names[each] for each in entry.holders if each in names)
        return SpeakerEntry(model=model, holders=holders, **entry.model_dump(exclude={"holders", "sha256"}))

    batch = redis.pipeline(transaction=False)
    for voice in voices:
        batch.hgetall(keys.speakers(voice.id))
    return [[shown(*each) for each in sorted(entries.items())] for entries in batch.execute()]
