"""Which workers are running, and what each has loaded. A presence expires unless the worker's parent renews it."""

import json
from dataclasses import dataclass, field
from typing import Literal

from pydantic import BaseModel

from speechfleet.contract.names import fold, spellings
from speechfleet.contract.settings import ResidencySettings
from speechfleet.contract.status import (
    MemoryStatus,
    ResidentUnit,
    SpeakerCacheStatus,
    Stages,
    UnitModel,
    WorkerStatus,
)
from speechfleet.store import keys
from speechfleet.store.redis.client import Redis, run_script

PRESENCE_SECONDS = 8
_BEAT_SECONDS = 6


class Identity(BaseModel):
    """A worker, as its parent process publishes it. The id is new with every start."""

    id: str
    name: str
    #: The worker's node name in Celery.
    hostname: str
    device: str
    units: list[str]
    policy: ResidencySettings
    min_warm: dict[str, int]
    models: dict[str, UnitModel] = {}
    #: The settings that all workers should agree on.
    shared: dict[str, str] = {}


@dataclass(frozen=True, slots=True)
class LastLoad:
    """The unit that a worker loaded last, and when the load began and ended on that machine's monotonic clock."""

    unit: str
    #: The priority rank of the job that the unit was loaded for.
    rank: int
    began: float
    loaded: float


@dataclass(frozen=True, slots=True)
class ArbiterState:
    """What the queue arbiter remembers of one worker's choices. The field names are published, so they can't change."""

    #: How many jobs high, normal and low have each had in the current round of the weighted round robin.
    spent: tuple[int, int, int] = (0, 0, 0)
    #: The worker's last load, which earns its unit a grace period.
    turn: LastLoad | None = None
    #: The units that the worker couldn't load, by folded name, and when it may try each again.
    barred: dict[str, float] = field(default_factory=dict)


class Report(BaseModel):
    """What a worker's child publishes."""

    pid: int
    device: str
    resident: list[ResidentUnit] = []
    loading: str | None = None
    memory: MemoryStatus | None = None
    fault: str | None = None
    #: The units that should be warm, but that this worker can't load ahead just now.
    cannot_warm: list[str] = []
    #: Units that must be evicted to restore `min_free_bytes`.
    must_evict: list[str] = []
    #: The child has no unit and has been idle since a failed load, so replacing it would free memory.
    needs_new_child: bool = False
    speaker_cache: SpeakerCacheStatus = SpeakerCacheStatus()
    arbiter_state: ArbiterState = ArbiterState()
    queue_reason: str | None = None


@dataclass(frozen=True)
class Worker:
    identity: Identity
    #: None until the worker's first child has started. Idle times are updated to the moment of reading.
    report: Report | None
    paused_for: float = 0
    loads: int = 0
    evictions: int = 0
    stages: Stages = field(default_factory=Stages)

    def status(self) -> WorkerStatus:
        identity = self.identity
        report = self.report or Report(pid=0, device=identity.device)
        return WorkerStatus(
            name=identity.name,
            units=identity.units,
            models=identity.models,
            policy=identity.policy,
            healthy=report.fault is None,
            paused_for=self.paused_for,
            loads=self.loads,
            evictions=self.evictions,
            stages=self.stages,
            queue_reason=report.queue_reason,
            speaker_cache=report.speaker_cache,
            device=report.device,
            resident=report.resident,
            loading=report.loading,
            memory=report.memory,
            fault=report.fault,
        )


class Presence:
    def __init__(self, redis: Redis) -> None:
        self._redis = redis

    def note_beat(self) -> None:
        self._redis.set(keys.BEAT_ALIVE, 1, ex=_BEAT_SECONDS)

    def beat_is_alive(self) -> bool:
        return bool(self._redis.exists(keys.BEAT_ALIVE))

    def publish(self, worker: Identity) -> int:
        """Renew the worker's presence. Returns the number of workers, as `report` does."""
        script_keys = [
            keys.WORKERS,
            keys.presence(worker.id),
            keys.worker_state(worker.id),
            keys.commands(worker.id),
        ]
        serves = json.dumps({fold(unit): spellings(unit) for unit in worker.units}, sort_keys=True)
        args = (worker.id, PRESENCE_SECONDS, worker.model_dump_json(), serves)
        return int(run_script(self._redis, "publish_presence", script_keys, *args))

    def report(self, worker_id: str, report: Report) -> int:
        warm = "," + "".join(f"{fold(each.unit)}," for each in report.resident)
        loading = fold(report.loading or "")
        if f",{loading}," in warm:
            loading = ""
        args = (PRESENCE_SECONDS, report.model_dump_json(), report.pid, warm, loading)
        return int(run_script(self._redis, "publish_child", [keys.presence(worker_id)], *args))

    def publish_stages(self, worker_id: str, stages: Stages) -> None:
        run_script(self._redis, "amend_presence", [], worker_id, "stages", stages.model_dump_json())

    def begin_closing(self, worker_id: str) -> None:
        """Note that the worker is shutting down, so that its child takes no more riders."""
        run_script(self._redis, "amend_presence", [], worker_id, "closing", 1)

    def note_message_due(self, worker_id: str, *, is_due: bool) -> None:
        """Note that the parent has a message for the child, which takes no more riders meanwhile."""
        run_script(self._redis, "amend_presence", [], worker_id, "message_due", int(is_due))

    def batch_ceiling(self, worker_id: str, unit: str) -> int | None:
        return int(self._redis.hget(keys.worker_state(worker_id), f"batch:{unit}") or 0) or None

    def save_batch_ceiling(self, worker_id: str, unit: str, ceiling: int | None) -> None:
        self._redis.hset(keys.worker_state(worker_id), f"batch:{unit}", ceiling or 0)

    def count(self, worker_id: str, action: Literal["load", "evict"]) -> None:
        self._redis.hincrby(keys.worker_state(worker_id), action)

    def note_delay(self, worker_id: str, cause: str, seconds: float) -> None:
        """Record time that the worker spent away from jobs, so that the jobs which waited meanwhile can say why."""
        run_script(self._redis, "note_delay", [], worker_id, cause, seconds)

    def pin_device(self, worker_id: str, device: str) -> str:
        """Return the device that the worker's first child found, so that a later child can't fall back to the CPU."""
        key = keys.worker_state(worker_id)
        batch = self._redis.pipeline().hsetnx(key, "device", device).expire(key, 600).hget(key, "device")
        return str(batch.execute()[-1])

    def pause(self, worker_id: str, seconds: float) -> None:
        self._redis.set(keys.pause(worker_id), 1, px=max(1, round(seconds * 1000)))

    def paused_for(self, worker_id: str) -> float:
        return max(0, int(self._redis.pttl(keys.pause(worker_id)))) / 1000

    def withdraw(self, worker_id: str) -> None:
        own = [key(worker_id) for key in (keys.presence, keys.worker_state, keys.pause, keys.commands)]
        self._redis.pipeline().zrem(keys.WORKERS, worker_id).delete(*own).execute()

    def workers(self, ids: list[str] | None = None) -> list[Worker]:
        """The running workers among `ids`, or all running workers."""
        batch = self._redis.pipeline(transaction=False)
        for each in self._redis.zrange(keys.WORKERS, 0, -1) if ids is None else ids:
            batch.hgetall(keys.presence(each)).hgetall(keys.worker_state(each)).pttl(keys.pause(each))
        *replies, (seconds, microseconds) = batch.time().execute()
        found = []
        for fields, worker_state, pause in zip(replies[::3], replies[1::3], replies[2::3], strict=True):
            if "worker" not in fields:
                continue
            report = None
            if "child" in fields:
                report = Report.model_validate_json(fields["child"])
                age = seconds + microseconds / 1e6 - float(fields["at"])
                for unit in report.resident:
                    unit.idle_for = 0 if unit.busy else round(unit.idle_for + max(0, age), 3)
            counts = int(worker_state.get("load", 0)), int(worker_state.get("evict", 0))
            # A newer worker may publish settings that this release doesn't know.
            identity = Identity.model_validate_json(fields["worker"], extra="ignore")
            stages = Stages.model_validate_json(fields.get("stages", "{}"))
            found.append(Worker(identity, report, max(0, pause) / 1000, *counts, stages))
        return sorted(found, key=lambda worker: (worker.identity.name, worker.identity.id))
