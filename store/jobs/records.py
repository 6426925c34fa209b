"""Job records. The record is the truth about a job, and a message only wakes a worker to look at it.

fields.py lists a record's fields.
"""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from speechfleet.contract.chains import chained_metadata
from speechfleet.contract.errors import FleetError
from speechfleet.contract.json_values import check_json
from speechfleet.contract.limits import MAX_METADATA_BYTES
from speechfleet.contract.names import fold
from speechfleet.contract.requests import CallRequest
from speechfleet.contract.settings import Settings
from speechfleet.contract.status import JobError, JobInfo, PartTimings, State, Timings
from speechfleet.store import keys
from speechfleet.store.jobs.messages import read_message
from speechfleet.store.jobs.spec import JobSpec
from speechfleet.store.redis.client import Redis, run_script

#: The error of a cancelled job, as JSON.
CANCELLED = JobError(code="cancelled", message="The job was cancelled.").model_dump_json()
_WAITING_FOR_CANCELLED_CALL = "waiting for its cancelled call to end"
#: A read of many outcomes stops once its reply is this large.
_MAX_OUTCOMES_BYTES = 2**20


class JobOutcome(NamedTuple):
    """The fields of `JobInfo` that say how a job has ended."""

    task: str
    state: State
    result: dict[str, Any] | None
    error: JobError | None


@dataclass
class Record:
    """A job's hash in Redis. Fields are parsed on demand, since a worker needs few of them."""

    job_id: str
    fields: Mapping[str, Any]

    @cached_property
    def spec(self) -> JobSpec:
        fields = self.fields
        if "order" in fields:
            return JobSpec.load(fields["order"])
        queue = fields.get("sent_to") or fields["unit"], fields["priority"]
        return JobSpec.from_message(read_message(fields["message"]), queue)

    @property
    def unit(self) -> str:
        """The unit that the job needs now, in the workers' spelling if they know it."""
        known: str = self.fields["unit"]
        if self.step or self.is_transcribed:
            return known
        wanted = self.spec.unit if self.has_advanced else self.spec.first_unit
        return known if fold(known) == fold(wanted) else wanted

    @property
    def has_advanced(self) -> bool:
        """Whether the diarizer is done with the transcript that the job is making."""
        return "advanced" in self.fields

    @property
    def is_transcribed(self) -> bool:
        """Whether the recogniser is done with the transcript, which now waits for the `pii` unit."""
        return "transcribed" in self.fields

    @property
    def step(self) -> int:
        """The number of the step of `then` that the job has reached, or 0 while it is at its own task."""
        return int(self.fields.get("step", 0))

    @property
    def step_task(self) -> str:
        return self.fields["step_task"] if self.step else self.spec.task

    @property
    def state(self) -> State:
        state: State = self.fields["state"]
        return state

    def tries(self, part: int) -> int:
        return int(self.fields.get(f"part:{part}:tries", 0))

    def backoffs(self, part: int) -> int:
        """How often the part has been put back for a transient fault."""
        return int(self.fields.get(f"part:{part}:strikes", 0))

    @property
    def seconds(self) -> float | None:
        """A long recording's length, as its first part measured it."""
        return float(self.fields["seconds"]) if "seconds" in self.fields else None

    @property
    def queue_seconds(self) -> float:
        return float(self.fields.get("queue_seconds", 0))

    @cached_property
    def info(self) -> JobInfo:
        fields, spec = self.fields, self.spec
        seconds = vars(PartTimings.model_validate_json(fields.get("spent", "{}")))
        busy_seconds = seconds.pop("busy")
        seconds["admission"] = float(fields.get("admission_seconds", 0))
        seconds["queue"] += self.queue_seconds
        shown_as_stored = ("owner", "worker", "activity", "activity_progress", "created", "started", "ended")
        return JobInfo(
            id=self.job_id,
            task=spec.task,
            unit=self.unit,
            priority=spec.priority,
            state=self.state,
            file=spec.file,
            steps=spec.step_tasks,
            step=self.step,
            progress=round(float(fields.get("progress", 0)), 4),
            tries=max(
                (int(count) for name, count in fields.items() if re.fullmatch(r"(part:\d+:)?tries", name)),
                default=0,
            ),
            metadata=_metadata(spec),
            timings=Timings(**{stage: round(each, 6) for stage, each in seconds.items()}),
            retried=fields.get("attempt"),
            edited=fields.get("edited"),
            busy_seconds=round(busy_seconds, 6),
            delays={cause: round(each, 3) for cause, each in json.loads(fields.get("delays", "{}")).items()},
            **{name: fields[name] for name in shown_as_stored if fields.get(name)},
            **{name: json.loads(fields[name]) for name in ("result", "error") if name in fields},
        )


def new_record(spec: JobSpec, unit: str) -> tuple[str, ...]:
    """The arguments of Lua's `begin_job` after the id. `unit` is the unit whose queue the job first waits in."""
    optional = {
        "webhook": spec.webhook and (urlsplit(spec.webhook).netloc or "1"),
        "owner": spec.owner,
        "outputs": spec.folder,
        "unmetered": "" if spec.is_metered else "1",
        "reserved": str(spec.reserved_seconds or ""),
    }
    args = [spec.task, unit, spec.priority, "order", spec.dump()]
    for name, value in optional.items():
        if value:
            args += (name, value)
    return tuple(args)


def retention_terms(settings: Settings) -> str:
    """The argument of Lua's `start_retention`: how long to keep a job, and which Redis has its Celery result."""
    results = "apart" if settings.result_url else "here"
    return json.dumps({"seconds": settings.retention.job_seconds, "results": results})


def _metadata(spec: JobSpec) -> Any:
    """The job's metadata, or None if it is invalid. The worker fails such a job, and gives the reason."""
    metadata = chained_metadata(spec.fields, spec.previous)
    with suppress(ValueError, FleetError):
        if metadata is not None:
            check_json(metadata, "metadata", MAX_METADATA_BYTES)
        return metadata
    return None


def _read_outcome(task: str, state: State, result: Any, error: Any) -> JobOutcome:
    return JobOutcome(task, state, result, JobError(**error) if error else None)


class Records:
    def __init__(self, redis: Redis) -> None:
        self._redis = redis

    def adopt(self, job_id: str, spec: JobSpec, unit: str) -> None:
        """Give a bare producer's job its record, unless it has one."""
        run_script(self._redis, "adopt_job", [], job_id, *new_record(spec, unit))

    def get(self, job_id: str) -> Record | None:
        fields = self._redis.hgetall(keys.record(job_id))
        return Record(job_id, fields) if fields else None

    def state(self, job_id: str) -> State | None:
        state: State | None = self._redis.hget(keys.record(job_id), "state")
        return state

    def is_visible(self, job_id: str, owner: str | None) -> bool:
        """Whether the job exists, and belongs to `owner` if one is given."""
        state, its_owner = self._redis.hmget(keys.record(job_id), "state", "owner")
        return state is not None and owner in (None, its_owner)

    def read_states(
        self, job_ids: Collection[str], owner: str | None = None
    ) -> list[tuple[State | None, float]]:
        """Each job's state and progress, in one round trip."""
        if not job_ids:
            return []
        found = json.loads(run_script(self._redis, "read_states", [], owner or "", *job_ids))
        return [(state, float(progress)) for state, progress in found]

    def outcomes(self, job_ids: Sequence[str]) -> list[JobOutcome | None]:
        """The outcomes of the first jobs, as many as fit in one reply. An unknown job gives None."""
        found = json.loads(run_script(self._redis, "read_outcomes", [], _MAX_OUTCOMES_BYTES, *job_ids))
        return [_read_outcome(*each) if each else None for each in found]

    def models(self, job_id: str) -> list[tuple[str, str]]:
        """Each unit and model that has saved outputs of the job."""
        names = (name.split(" ", 2) for name in self._redis.hkeys(keys.record(job_id)))
        return [(words[1], words[2]) for words in names if words[0] == "model"]

    def task(self, job_id: str) -> str | None:
        task: str | None = self._redis.hget(keys.record(job_id), "task")
        return task

    def cancel(self, job_id: str) -> bool:
        """Cancel a job. Returns False if it had already ended."""
        return bool(run_script(self._redis, "cancel_job", [], job_id, CANCELLED))

    def retry(self, record: Record, token: str, caller: str = "", quotas: str = "{}") -> str | None:
        """Retry a job. Returns "retried", or the state or quota that prevents it, or None if the job is gone."""
        # Cancelling can't interrupt a function unit's call, so a retry waits for that call. Otherwise both would run.
        wait_activity = _WAITING_FOR_CANCELLED_CALL if record.step_task == CallRequest.task else ""
        args = (record.job_id, token, record.spec.upload or "", wait_activity, caller, quotas)
        reply: str | None = run_script(self._redis, "retry_job", [], *args)
        return reply

    def delete(self, record: Record) -> None:
        """Erase the job, and make its files due for deletion."""
        # Publishing a success has already scheduled the deletion of the job's input.
        has_upload = record.state != "succeeded" or "published" not in record.fields
        upload = record.spec.upload if has_upload else None
        run_script(self._redis, "delete_job", [], record.job_id, upload or "", CANCELLED)

    def abandon(self, job_id: str, settings: Settings) -> None:
        """Cancel a job that no worker will look at again."""
        if record := self.get(job_id):
            args = (job_id, CANCELLED, retention_terms(settings), record.spec.upload or "")
            run_script(self._redis, "abandon_job", [], *args)

    def note_revoked(self, job_ids: Iterable[str], seconds: int) -> None:
        """Keep these jobs from being taken as riders, and have each cancelled when its message is fetched."""
        batch = self._redis.pipeline(transaction=False)
        for job_id in job_ids:
            batch.set(keys.revoked(job_id), 1, ex=seconds)
        batch.execute()
