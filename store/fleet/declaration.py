"""Publishing a worker's settings: its units, and the settings that the whole fleet must agree on."""

import hashlib
import json
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

from speechfleet.contract.kinds import describe_units
from speechfleet.contract.settings import Settings
from speechfleet.contract.urls import without_secrets
from speechfleet.host.settings_loader import config_path
from speechfleet.store import keys
from speechfleet.store.fleet.presence import Identity
from speechfleet.store.redis.client import Redis, run_script

#: The published settings outlast the workers, since jobs are accepted while none runs.
_KEEP_SECONDS = 90 * 86_400
_REPUBLISH_UNITS_SECONDS = 30
_SHARED_SETTINGS = {
    keys.STORAGE_URL: "storage_url",
    keys.ADMISSION: "admission",
    keys.INPUT_ROOTS: "input_roots",
}


def shared_settings(settings: Settings) -> dict[str, str]:
    """The settings that all workers should agree on, in a form that is safe to show."""
    return {
        "storage_url": without_secrets(settings.storage),
        "admission": settings.admission.model_dump_json(exclude_defaults=True),
        "input_roots": json.dumps(list(map(without_secrets, settings.input_roots))),
    }


def describe_disagreement(setting: str, workers: Sequence[Identity]) -> str | None:
    """If workers disagree on a shared setting, a sentence that lists each value and the workers that have it."""
    by_value: dict[str, list[str]] = {}
    for worker in workers:
        if setting in worker.shared:
            by_value.setdefault(worker.shared[setting], []).append(worker.name)
    listed = "; ".join(f"{value} on {', '.join(names)}" for value, names in by_value.items())
    return f"Workers disagree on {setting}: {listed}." if len(by_value) > 1 else None


class Declaration:
    """One worker's settings, ready to publish."""

    def __init__(self, redis: Redis, settings: Settings, worker: Identity | None = None) -> None:
        """Leave out `worker` to publish for a worker that has not started yet."""
        self._redis = redis
        self._worker_id = worker.id if worker else ""
        units = settings.units
        self._hashes: Mapping[str, Mapping[Any, str]] = {
            keys.UNIT_INFO: {name: info.model_dump_json() for name, info in describe_units(units).items()},
            keys.UNIT_VOICES: {name: " ".join(unit.built_in_voices) for name, unit in units.items()},
        }
        # Marks name the units and identify this worker, so that declare_settings.lua can unpublish removed units.
        marks = [f"unit {name}" for name in sorted(units)]
        digest = hashlib.sha256(json.dumps(marks).encode()).hexdigest()[:16]
        if worker:
            marks += [f"worker {worker.name}", *(f"serves {unit} {config_path()}" for unit in worker.units)]
        # A root that holds a secret is not published.
        roots = [root for root in settings.input_roots if root == without_secrets(root)]
        values = (settings.storage, settings.admission.model_dump_json(), json.dumps(roots))
        self._args = (digest, json.dumps(marks), _KEEP_SECONDS, *values)
        self._units_published_at = -math.inf
        #: Whether any worker had declared the same units just before the last `publish`.
        self.was_fresh = False

    def publish(self) -> dict[str, str]:
        """Publish the settings. Returns each setting that another worker disputes, with that worker's id."""
        is_new, was_fresh, *rivals = run_script(
            self._redis, "declare_settings", [*self._hashes, *_SHARED_SETTINGS], self._worker_id, *self._args
        )
        self.was_fresh = bool(was_fresh)
        if is_new or time.monotonic() > self._units_published_at + _REPUBLISH_UNITS_SECONDS:
            with self._redis.pipeline() as batch:
                for key, fields in self._hashes.items():
                    batch.hset(key, mapping=fields).expire(key, _KEEP_SECONDS)
                batch.expire(keys.TOTALS, _KEEP_SECONDS).execute()
            self._units_published_at = time.monotonic()
        return {_SHARED_SETTINGS[key]: worker_id for key, worker_id in rivals}

    def replace_all(self) -> None:
        """Publish these settings as the whole fleet's, so that any other units are gone."""
        self._redis.delete(keys.DECLARATIONS, *self._hashes, *map(keys.supporters, _SHARED_SETTINGS))
        self.publish()
