"""What workers share about loading units: measured sizes, each GPU's load lock, and backoff after failures."""

import hashlib

from speechfleet.contract.units import UnitSettings
from speechfleet.store import keys
from speechfleet.store.redis.client import Redis, run_script

_KEEP_SIZE_SECONDS = 30 * 86_400
#: How long to keep a measured size that exceeds the memory budget. It is short, because a worker that pins the unit
#: can't start, and so can't measure it again, until the size expires.
_KEEP_TOO_LARGE_SECONDS = 600
_MAX_BACKOFF_SECONDS = 600


class Loads:
    def __init__(self, redis: Redis) -> None:
        self._redis = redis

    def size(self, unit: UnitSettings, device: str) -> int | None:
        size = self._redis.get(_size_key(unit, device))
        return None if size is None else int(size)

    def save_size(self, unit: UnitSettings, device: str, size: int, *, is_too_large: bool) -> None:
        seconds = _KEEP_TOO_LARGE_SECONDS if is_too_large else _KEEP_SIZE_SECONDS
        self._redis.set(_size_key(unit, device), size, ex=seconds)

    def take_gpu(self, gpu: str, holder: str) -> bool:
        """Take a GPU's load lock. Workers that share a GPU load one at a time, so each measures only its own unit."""
        return bool(run_script(self._redis, "take_gpu", [keys.gpu(gpu)], holder))

    def release_gpu(self, gpu: str, holder: str) -> None:
        run_script(self._redis, "end_lease", [keys.gpu(gpu)], holder)

    def back_off(self, worker_id: str, unit: str) -> None:
        """Start a backoff before a unit is loaded ahead, in case that kills the child. `end_backoff` undoes this."""
        failures = self._redis.hincrby(keys.worker_state(worker_id), f"failures:{unit}")
        seconds = min(5 * 2 ** min(failures, 8), _MAX_BACKOFF_SECONDS)
        self._redis.set(keys.backoff(worker_id, unit), 1, ex=seconds)

    def end_backoff(self, worker_id: str, unit: str) -> None:
        batch = self._redis.pipeline().hdel(keys.worker_state(worker_id), f"failures:{unit}")
        batch.delete(keys.backoff(worker_id, unit)).execute()

    def is_backing_off(self, worker_id: str, unit: str) -> bool:
        return bool(self._redis.exists(keys.backoff(worker_id, unit)))


def _size_key(unit: UnitSettings, device: str) -> str:
    """A size is keyed by the model and the type of device, whatever the unit is called."""
    model = unit.model_dump(include={"kind", "model", "revision", "engine", "loader", "options"})
    return keys.size(f"{hashlib.sha256(repr(model).encode()).hexdigest()[:24]}:{device.partition(':')[0]}")
