"""Looking up the voices that a job names."""

from speechfleet.contract.voices import not_enrolled
from speechfleet.store.jobs.leases import TOO_NEW
from speechfleet.store.jobs.spec import JobSpec
from speechfleet.store.redis.client import Redis
from speechfleet.store.voices.records import VOICE_FORMAT, VoiceRecords
from speechfleet.worker.audio.speaker import Speaker
from speechfleet.worker.jobs.postponed import Postponed


def find_speaker(redis: Redis, name: str | None, spec: JobSpec) -> Speaker:
    """The voice of this name: a reference sent with the job, or else one that the job's key has enrolled."""
    references = spec.references or {}
    if name and references.get(name):
        return Speaker(name, 0, references[name])
    voice = None if name is None else VoiceRecords(redis, spec.owner).get(name)
    if voice is None:
        raise not_enrolled(name)
    if voice.format > VOICE_FORMAT:
        raise Postponed(1, TOO_NEW)
    return Speaker(voice.name, voice.generation, voice)
