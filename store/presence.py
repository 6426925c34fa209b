"""Who is working: each worker's presence, which lasts only while it is renewed."""

import time

from pydantic import BaseModel

from speechfleet.contract.status import ResidentUnit, WorkerStatus
from speechfleet.store import keys
from speechfleet.store.connection import Redis, run_script

PRESENCE_SECONDS = 8


class Identity(BaseModel):
    """A worker, as its parent process publishes it. The id is new with every start."""

    id: str
    name: str
    device: str
    units: list[str]
    #: Its name in Celery.
    hostname: str


class Residents(BaseModel):
    """What a worker's child holds."""

    pid: int
    device: str
    units: list[ResidentUnit] = []
    at: float = 0


class Presence:
    def __init__(self, redis: Redis) -> None:
        self._redis = redis

    def publish(self, worker: Identity) -> None:
        script_keys = [keys.WORKERS, keys.presence(worker.id)]
        run_script(
            self._redis,
            "publish_presence",
            script_keys,
            worker.id,
            PRESENCE_SECONDS,
            worker.model_dump_json(),
        )

    def publish_residents(self, worker_id: str, residents: Residents) -> None:
        key = keys.presence(worker_id)
        self._redis.pipeline().hset(key, "residents", residents.model_dump_json()).expire(
            key, PRESENCE_SECONDS
        ).execute()

    def withdraw(self, worker_id: str) -> None:
        self._redis.pipeline().zrem(keys.WORKERS, worker_id).delete(keys.presence(worker_id)).execute()

    def workers(self) -> list[WorkerStatus]:
        batch = self._redis.pipeline(transaction=False)
        for worker_id in self._redis.zrange(keys.WORKERS, 0, -1):
            batch.hgetall(keys.presence(worker_id))
        found = []
        for fields in batch.execute():
            if "worker" in fields:
                worker = Identity.model_validate_json(fields["worker"])
                status = WorkerStatus(name=worker.name, device=worker.device, units=worker.units)
                if "residents" in fields:
                    residents = Residents.model_validate_json(fields["residents"])
                    status.device = residents.device
                    age = time.time() - residents.at
                    status.resident = [
                        each.model_copy(update={"idle_for": each.idle_for + age}) for each in residents.units
                    ]
                found.append(status)
        return sorted(found, key=lambda status: status.name)
