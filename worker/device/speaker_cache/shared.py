"""Getting a model's embedding of a voice: from this worker's cache, from storage, or by extracting it for the fleet."""

import hashlib
import io
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from speechfleet.contract.errors import FleetError
from speechfleet.contract.settings import Settings
from speechfleet.store.files.storage import Uploads, open_stored, read_whole, write_stored
from speechfleet.store.files.transfer import input_errors
from speechfleet.store.jobs.leases import LEASE_SECONDS
from speechfleet.store.redis.client import Redis
from speechfleet.store.voices.records import Voice, VoiceRecords
from speechfleet.store.voices.speaker_cache import Derivation, SpeakerFile, holder_name
from speechfleet.worker.audio.source import Source
from speechfleet.worker.audio.speaker import Arrays, Extract, Speaker
from speechfleet.worker.device.speaker_cache.local import LocalSpeakerCache, SpeakerKey
from speechfleet.worker.jobs.postponed import Postponed

#: How often to check whether another worker has finished extracting.
_POLL_SECONDS = 0.05


class FleetSpeakerCache:
    """The speaker cache. A replaced voice is never served stale, since entries are keyed by the voice's upload."""

    def __init__(self, settings: Settings, redis: Redis, worker_id: str) -> None:
        self.cache = LocalSpeakerCache(settings.speaker_cache.max_bytes)
        self._storage = settings.storage
        self._redis, self._voices, self._uploads = redis, VoiceRecords(redis), Uploads(redis)
        self._holder = holder_name(worker_id, os.getpid())
        #: The entries that Redis has been told this worker holds.
        self._held: dict[SpeakerKey, Derivation] = {}
        self._lock = threading.Lock()

    def derive(self, speaker: Speaker, model: str, extract: Extract) -> Arrays:
        """The arrays that `extract` gives for a speaker. `model` is a cache key, and must change with the weights."""
        if isinstance(speaker.origin, Voice):
            return self._derive_enrolled(speaker.origin, model, extract)
        # A job's own reference is used once, so it skips the cache.
        with input_errors(speaker.origin), open_stored(speaker.origin) as file:
            data = file.read()
        return extract(Source(f"The reference of {speaker.name}", partial(io.BytesIO, data)))

    def cached(self, model: str, voice: str, derive: Callable[[], Arrays]) -> Arrays:
        """Cache a built-in voice's arrays on this worker only, since deriving them is quicker than fetching them."""
        key = SpeakerKey(model, voice)
        arrays: Arrays | None = self.cache.get(key)
        if arrays is None:
            arrays = derive()
            self.cache.put(key, arrays)
        return arrays

    def drop_stale(self) -> None:
        """Drop the entries of replaced or removed voices, and tell Redis which entries this worker no longer holds."""
        with self._lock:
            for voice in self._voices.stale([each.voice for each in self._held.values()]):
                self.cache.clear(voice.folded)
            for key in [key for key in self._held if key not in self.cache]:
                self._held.pop(key).note(self._holder, holds=False, used=False)

    def _derive_enrolled(self, voice: Voice, model: str, extract: Extract) -> Arrays:
        key = SpeakerKey(model, voice.folded, voice.generation, voice.id)
        shared = Derivation(self._redis, voice, model)
        arrays: Arrays | None = self.cache.get(key)
        is_miss = arrays is None
        if arrays is None:
            # Drop the voice's old upload first. Dropping goes by name, so doing it later would drop the new entry too.
            self.drop_stale()
            arrays = self._fetch_or_extract(shared, extract)
        with self._lock:
            holds = self.cache.put(key, arrays) if is_miss else key in self.cache
            if holds:
                self._held[key] = shared
            shared.note(self._holder, holds=holds, used=True)
        return arrays

    def _fetch_or_extract(self, shared: Derivation, extract: Extract) -> Arrays:
        """Read the fleet's stored copy, or else take the lease to extract it. Other workers wait for that result."""
        token = uuid.uuid4().hex
        damaged_url = ""
        while (found := shared.find_or_lease(token, damaged_url)) != "yours":
            if found == "gone":
                raise Postponed  # The voice was replaced or removed. The part restarts, and looks its name up again.
            if not isinstance(found, SpeakerFile):
                time.sleep(_POLL_SECONDS)
                continue
            arrays = _read(found)
            if arrays is not None:
                return arrays
            damaged_url = found.url
        with _renewing(shared, token):
            arrays = self._extract(shared.voice, extract)
            self._publish(shared, token, arrays)
        return arrays

    def _extract(self, voice: Voice, extract: Extract) -> Arrays:
        try:
            data = voice.read_reference()
        except FleetError:
            if self._voices.stale([voice]):
                raise Postponed from None
            raise
        return extract(Source(voice.reference.rpartition("/")[2], partial(io.BytesIO, data)))

    def _publish(self, shared: Derivation, token: str, arrays: Arrays) -> None:
        from safetensors.numpy import save

        data = save({name: each.copy(order="C") for name, each in arrays.items()})
        url = self._uploads.new_url(self._storage, "speaker.safetensors", "speakers")
        digest = hashlib.sha256(data).hexdigest()
        with self._uploads.keeping(url):
            write_stored(url, [data])
        entry = SpeakerFile(generation=shared.voice.generation, bytes=len(data), url=url, sha256=digest)
        if not shared.keep(token, entry):
            self._uploads.delete(url)


def _read(entry: SpeakerFile) -> Arrays | None:
    from safetensors.numpy import load

    data = read_whole(entry.url, entry.sha256, entry.bytes)
    return None if data is None else load(data)


@contextmanager
def _renewing(shared: Derivation, token: str) -> Iterator[None]:
    """Keep renewing the extraction's lease during the block, and release it afterwards."""
    done = threading.Event()

    def renew() -> None:
        while not done.wait(LEASE_SECONDS / 4):
            shared.find_or_lease(token)

    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        done.set()
        renewer.join()
        shared.release(token)
