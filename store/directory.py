"""What workers publish about the fleet, so that a producer needs nothing but `redis_url`."""

import json
from dataclasses import dataclass
from pathlib import Path

from speechfleet.contract.names import find_unit
from speechfleet.contract.settings import AdmissionSettings, Settings
from speechfleet.store import keys
from speechfleet.store.connection import Redis, without_secrets

#: It outlasts the workers, since jobs are accepted while none runs.
_KEEP_SECONDS = 90 * 86_400


@dataclass(frozen=True)
class Directory:
    #: Each unit's kind.
    units: dict[str, str]
    storage_url: str
    published: bool
    admission: AdmissionSettings


def publish_directory(redis: Redis, settings: Settings, *, alone: bool = False) -> None:
    """`alone` says that these settings are the whole fleet's, so any other units are gone."""
    if settings.storage.startswith("/"):
        # A client takes a missing folder to mean that it is on another machine.
        Path(settings.storage).mkdir(parents=True, exist_ok=True)
    with redis.pipeline() as batch:
        if alone:
            batch.delete(keys.UNITS, keys.UNIT_VOICES)
        batch.hset(keys.UNITS, mapping={name: unit.kind for name, unit in settings.units.items()})
        batch.expire(keys.UNITS, _KEEP_SECONDS)
        batch.hset(
            keys.UNIT_VOICES, mapping={name: " ".join(unit.voices) for name, unit in settings.units.items()}
        )
        batch.expire(keys.UNIT_VOICES, _KEEP_SECONDS)
        batch.set(keys.STORAGE_URL, settings.storage, ex=_KEEP_SECONDS)
        roots = [root for root in settings.input_roots if root == without_secrets(root)]
        batch.set(keys.INPUT_ROOTS, json.dumps(roots), ex=_KEEP_SECONDS)
        batch.expire(keys.TOTALS, _KEEP_SECONDS)
        batch.set(keys.ADMISSION, settings.admission.model_dump_json(), ex=_KEEP_SECONDS)
        batch.execute()


def read_directory(redis: Redis, own: Settings) -> Directory:
    """What is published, and `own` settings where nothing is."""
    batch = redis.pipeline(transaction=False).hgetall(keys.UNITS).mget(keys.STORAGE_URL, keys.ADMISSION)
    units, (storage_url, limits) = batch.execute()
    # A newer worker may publish limits that this client doesn't know.
    admission = AdmissionSettings.model_validate_json(limits, extra="ignore") if limits else own.admission
    unpublished = {name: unit.kind for name, unit in own.units.items() if not find_unit(name, units)}
    return Directory(units | unpublished, storage_url or own.storage, storage_url is not None, admission)


def read_input_roots(redis: Redis, own: Settings) -> list[str]:
    """Storage is one of them."""
    roots, storage_url = redis.mget(keys.INPUT_ROOTS, keys.STORAGE_URL)
    return [*(json.loads(roots) if roots else own.input_roots), storage_url or own.storage]


def read_built_in_voices(redis: Redis, own: Settings) -> dict[str, list[str]]:
    """Those of each unit that has any."""
    published = {name: voices.split() for name, voices in redis.hgetall(keys.UNIT_VOICES).items()}
    unpublished = {name: unit.voices for name, unit in own.units.items() if not find_unit(name, published)}
    return {name: voices for name, voices in sorted((published | unpublished).items()) if voices}
