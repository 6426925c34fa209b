"""Publishing a worker's settings: its units, and the settings that the whole fleet must agree on."""

import hashlib
import json
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

from speechfleet.contract.kinds import describe_units
from speechfleet.contract.settings import Settings
from speechfleet.host.settings_loader import config_path
from speechfleet.store import keys
from speechfleet.store.fleet.presence import Identity
from speechfleet.store.redis.client import Redis, run_script, without_secrets

#: The published settings outlast the workers, since jobs are accepted while none runs.
_KEEP_SECONDS = 90 * 86_400
_UNITS_SECONDS = 30
_SHARED = {keys.STORAGE_URL: "storage_url", keys.ADMISSION: "admission", keys.INPUT_ROOTS: "input_roots"}


def shared_settings(settings: Settings) -> dict[str, str]:
    """What the workers should agree on, as messages show it."""
    return {
        "storage_url": without_secrets(settings.storage),
        "admission": settings.admission.model_dump_json(exclude_defaults=True),
        "input_roots": json.dumps(list(map(without_secrets, settings.input_roots))),
    }


def describe_disagreement(setting: str, workers: Sequence[Identity]) -> str | None:
    """Each value of a shared setting with the workers that have it, if there are several."""
    sides: dict[str, list[str]] = {}
    for worker in workers:
        if setting in worker.shared:
            sides.setdefault(worker.shared[setting], []).append(worker.name)
    listed = "; ".join(f"{value} on {', '.join(names)}" for value, names in sides.items())
    return f"Workers disagree on {setting}: {listed}." if len(sides) > 1 else None


class Declaration:
    def __init__(self, redis: Redis, settings: Settings, worker: Identity | None = None) -> None:
        """With no `worker`, it is for one that is about to start."""
        self._redis, self._worker_id, units = redis, worker.id if worker else "", settings.units
        self._hashes: Mapping[str, Mapping[Any, str]] = {
            keys.UNIT_INFO: {name: info.model_dump_json() for name, info in describe_units(units).items()},
            keys.UNIT_VOICES: {name: " ".join(unit.built_in_voices) for name, unit in units.items()},
        }
        marks = [f"unit {name}" for name in sorted(units)]
        digest = hashlib.sha256(json.dumps(marks).encode()).hexdigest()[:16]
        if worker:
            marks += [f"worker {worker.name}", *(f"serves {unit} {config_path()}" for unit in worker.units)]
        roots = [root for root in settings.input_roots if root == without_secrets(root)]
        values = (settings.storage, settings.admission.model_dump_json(), json.dumps(roots))
        self._args = (digest, json.dumps(marks), _KEEP_SECONDS, *values)
        self._units_at = -math.inf

    def publish(self) -> dict[str, str]:
        """Returns each shared setting that keeps another value, with the id of a worker that has that value."""
        is_new, *rivals = run_script(
            self._redis, "declare_settings", [*self._hashes, *_SHARED], self._worker_id, *self._args
        )
        if is_new or time.monotonic() > self._units_at + _UNITS_SECONDS:
            with self._redis.pipeline() as batch:
                for key, fields in self._hashes.items():
                    batch.hset(key, mapping=fields).expire(key, _KEEP_SECONDS)
                batch.expire(keys.TOTALS, _KEEP_SECONDS).execute()
            self._units_at = time.monotonic()
        return {_SHARED[key]: worker_id for key, worker_id in rivals}

    def replace_all(self) -> None:
        """Publish these settings as the whole fleet's, so that any other units are gone."""
        self._redis.delete(keys.DECLARATIONS, *self._hashes, *map(keys.supporters, _SHARED))
        self.publish()
