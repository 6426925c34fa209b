"""The shared state behind residency: holds, orders' leases, cards' leases, learned sizes, and beat's pulse."""

import hashlib
from typing import Literal

from pydantic import BaseModel

from speechfleet.contract.names import fold
from speechfleet.contract.units import UnitSettings
from speechfleet.store import keys
from speechfleet.store.connection import Redis, run_script
from speechfleet.store.replies import send_reply, wait_for_reply

HOLD_SECONDS = 8
_SIZE_SECONDS = 30 * 86_400
_BEAT_SECONDS = 6
_MAX_BACKOFF_SECONDS = 600
#: A size that bars its unit is never measured again while it is remembered, and may have been a fluke.
_BARRING_SIZE_SECONDS = 600


class WorkerOrder(BaseModel):
    """An order to one worker. It counts only while its lease holds its token, so a late or repeated one doesn't."""

    #: `idle` and `squeezed` evict if that is still so, `warm` loads ahead, and `evict` is an operator's.
    #: `hollow` replaces a child that holds nothing but what failed loads left behind.
    action: Literal["idle", "squeezed", "warm", "evict", "hollow"]
    worker_id: str
    #: None, for `evict`, is every unit.
    unit: str | None
    token: str
    #: For `idle`, the copies that must stay in the fleet.
    keep: int = 0
    #: For `evict`, how long the worker then loads nothing.
    pause_seconds: float = 0

    @property
    def lease(self) -> str:
        return keys.order_lease(
            self.worker_id, self.token if self.action == "evict" else fold(self.unit or "")
        )


class Evicted(BaseModel):
    """A worker's answer to `evict`."""

    worker_id: str
    units: list[str]
    #: The child that is about to be replaced. Its memory is free once another has taken its place.
    leaving_pid: int | None


class Warmth:
    def __init__(self, redis: Redis) -> None:
        self._redis = redis

    def hold(self, unit: str, token: str) -> None:
        run_script(self._redis, "set_due", [keys.HOLDS], f"{fold(unit)}/{token}", HOLD_SECONDS)

    def end_hold(self, unit: str, token: str) -> None:
        self._redis.zrem(keys.HOLDS, f"{fold(unit)}/{token}")

    def held_units(self) -> set[str]:
        return {hold.partition("/")[0] for hold in run_script(self._redis, "read_holds", [keys.HOLDS])}

    def lease_order(self, order: WorkerOrder, seconds: int) -> bool:
        """False if the worker has another order for that unit."""
        return bool(self._redis.set(order.lease, order.token, nx=True, ex=seconds))

    def renew_order(self, order: WorkerOrder, seconds: int) -> None:
        self._redis.expire(order.lease, seconds)

    def is_current(self, order: WorkerOrder) -> bool:
        return bool(self._redis.get(order.lease) == order.token)

    def end_order(self, order: WorkerOrder) -> None:
        run_script(self._redis, "end_lease", [order.lease], order.token)

    def begin_eviction(self, order: WorkerOrder) -> bool:
        """Whether the order still counts, and the fleet can spare this copy."""
        script_keys = [order.lease, keys.presence(order.worker_id), keys.WORKERS, keys.HOLDS]
        args = (order.token, f",{fold(order.unit or '')},", order.keep, int(order.action == "idle"))
        return bool(run_script(self._redis, "begin_eviction", script_keys, *args))

    def back_off(self, worker_id: str, unit: str) -> None:
        """Note an attempt to load ahead as failed, before it is made: it may kill the child that makes it."""
        failures = self._redis.hincrby(keys.tally(worker_id), f"failures:{unit}")
        self._redis.set(
            keys.backoff(worker_id, unit), 1, ex=min(5 * 2 ** min(failures, 8), _MAX_BACKOFF_SECONDS)
        )

    def end_backoff(self, worker_id: str, unit: str) -> None:
        batch = self._redis.pipeline().hdel(keys.tally(worker_id), f"failures:{unit}")
        batch.delete(keys.backoff(worker_id, unit)).execute()

    def is_backing_off(self, worker_id: str, unit: str) -> bool:
        return bool(self._redis.exists(keys.backoff(worker_id, unit)))

    def reply(self, order: WorkerOrder, evicted: Evicted) -> None:
        send_reply(self._redis, order.token, evicted)

    def next_reply(self, token: str, seconds: float) -> Evicted | None:
        return wait_for_reply(self._redis, token, Evicted, seconds)

    def take_card(self, card: str, holder: str) -> bool:
        return bool(run_script(self._redis, "take_card", [keys.card(card)], holder))

    def release_card(self, card: str, holder: str) -> None:
        run_script(self._redis, "end_lease", [keys.card(card)], holder)

    def size(self, unit: UnitSettings, device: str) -> int | None:
        size = self._redis.get(_size_key(unit, device))
        return None if size is None else int(size)

    def learn_size(self, unit: UnitSettings, device: str, size: int, *, barring: bool) -> None:
        self._redis.set(_size_key(unit, device), size, ex=_BARRING_SIZE_SECONDS if barring else _SIZE_SECONDS)

    def note_beat(self) -> None:
        self._redis.set(keys.BEAT_ALIVE, 1, ex=_BEAT_SECONDS)

    def beat_is_alive(self) -> bool:
        return bool(self._redis.exists(keys.BEAT_ALIVE))


def _size_key(unit: UnitSettings, device: str) -> str:
    """A size holds for one model on one sort of device, whatever the unit is called."""
    what = unit.model_dump(include={"kind", "model", "revision", "engine", "loader", "options"})
    return keys.size(f"{hashlib.sha256(repr(what).encode()).hexdigest()[:24]}:{device.partition(':')[0]}")
