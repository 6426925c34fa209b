"""Job records. The record is the truth about a job; a message only wakes a worker to look at it."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

from kombu.utils import json as celery_json
from pydantic import BaseModel, TypeAdapter

from speechfleet.contract.errors import FleetError
from speechfleet.contract.limits import MAX_METADATA_BYTES
from speechfleet.contract.requests import Priority, check_json
from speechfleet.contract.results import Segment
from speechfleet.contract.status import JobError, JobInfo, State
from speechfleet.store import keys
from speechfleet.store.connection import Redis, run_script

FORMAT = 1
SEGMENTS = TypeAdapter(list[Segment])
LOG_START = "0"

_CANCELLED = JobError(code="cancelled", message="The job was cancelled.")


class Order(BaseModel):
    """What a producer asked for, as it came. The worker that runs the job checks it."""

    task: str
    unit: str
    priority: Priority
    fields: dict[str, Any] = {}
    #: The task's positional arguments: the result before it in a chain.
    previous: list[Any] = []
    #: The message's callbacks, chain and chord, by the names that Celery's request gives them.
    envelope: dict[str, Any] = {}
    #: The client's copy of the audio, which the job owns.
    upload: str | None = None


class Record(BaseModel):
    order: Order
    info: JobInfo
    parts: int
    #: How often it ran out of memory with nobody else to blame.
    strikes: int

    @classmethod
    def read(cls, job_id: str, fields: Mapping[str, str]) -> Self:
        order = Order.model_validate(celery_json.loads(fields["order"]))
        plain = ("state", "progress", "activity", "activity_progress", "created", "started", "ended")
        info = JobInfo.model_validate(
            {name: fields[name] for name in plain if fields.get(name)}
            | {name: json.loads(fields[name]) for name in ("result", "error", "metadata") if name in fields}
            | order.model_dump(include={"task", "unit", "priority"})
            | {"id": job_id}
            | {"worker": fields.get("part:0:worker"), "tries": fields.get("part:0:tries", 0)}
        )
        return cls(order=order, info=info, parts=int(fields["parts"]), strikes=int(fields.get("strikes", 0)))


class Records:
    def __init__(self, redis: Redis) -> None:
        self._redis = redis

    def create(self, job_id: str, order: Order) -> None:
        """Accept a job, unless it has a record already."""
        fields = ["format", str(FORMAT), "parts", "1", "order", celery_json.dumps(dict(order))]
        # Metadata that fails this check also fails the job, with the reason.
        with suppress(ValueError, FleetError):
            check_json(metadata := order.fields.get("metadata"), "metadata", MAX_METADATA_BYTES)
            fields += ["metadata", json.dumps(metadata)]
        run_script(
            self._redis, "create_job", [keys.record(job_id), keys.UPLOADS], order.upload or "", *fields
        )

    def withdraw(self, job_id: str) -> None:
        """Forget a job whose producer was never told that it was accepted."""
        self._redis.delete(keys.record(job_id), keys.log(job_id))

    def get(self, job_id: str) -> Record | None:
        fields = self._redis.hgetall(keys.record(job_id))
        return Record.read(job_id, fields) if fields else None

    def state(self, job_id: str) -> State | None:
        state: State | None = self._redis.hget(keys.record(job_id), "state")
        return state

    def cancel(self, job_id: str) -> bool:
        """False if the job had ended. A worker publishes the outcome when it next looks at the job."""
        script_keys = [keys.record(job_id), keys.log(job_id)]
        return bool(run_script(self._redis, "cancel_job", script_keys, _CANCELLED.model_dump_json()))

    def abandon(self, job_id: str, keep_seconds: int) -> None:
        """Cancel a job that no worker will look at again."""
        if record := self.get(job_id):
            script_keys = [keys.record(job_id), keys.log(job_id), keys.LEASES, keys.UPLOADS]
            args = (_CANCELLED.model_dump_json(), f"{job_id}/0", keep_seconds, record.order.upload or "")
            run_script(self._redis, "abandon_job", script_keys, *args)

    def read_log(self, job_id: str, after: str, wait: float) -> tuple[str, list[Segment]]:
        """The segments after a place in the job's log, and the new place. The job's end also ends the wait."""
        block = max(1, round(wait * 1000)) if wait > 0 else None
        segments: list[Segment] = []
        for _, entries in self._redis.xread({keys.log(job_id): after}, block=block):
            for after, entry in entries:  # noqa: B007
                segments += SEGMENTS.validate_json(entry.get("segments", "[]"))
        return after, segments
