"""Leases: the right to run a part of a job. Every write by a lease's holder is fenced by the lease's token."""

import json
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, Self, cast

from pydantic import BaseModel, TypeAdapter

from speechfleet.contract.requests import REQUESTS
from speechfleet.contract.status import JobError, Timings
from speechfleet.store import keys
from speechfleet.store.jobs.records import CANCELLED, Record
from speechfleet.store.redis.client import Redis, run_script

LEASE_SECONDS = 7
MAX_TRIES = 3
#: A part number that stands for the job's next unclaimed part.
NEXT_PART = -1
#: How many long jobs' requests a worker caches. Only part 0's claim includes the request, so later parts must read it.
_MAX_CACHED_REQUESTS = 4
_REQUEST_FIELDS = ("order", "message")
#: The activity of a job whose format or task this worker doesn't know.
TOO_NEW = "waiting for a worker of a newer release"
_CRASHED = JobError(
    code="crashed", message=f"The job's worker died each of the {MAX_TRIES} times that it ran."
)

#: What came of a commit. `elsewhere` means that another part publishes the job's outcome.
Commit = Literal["committed", "had ended", "elsewhere", "lost"]
#: Why a part's progress is refused. `behind`: Redis has lost its earlier pieces. `changed`: its input has changed.
Refusal = Literal["ended", "lost", "behind", "changed"]


class Lease(BaseModel):
    job_id: str
    part: int
    token: str
    worker_id: str
    #: The process id of the worker's child. The parent renews the lease for as long as that process lives.
    pid: int
    #: When the parent must kill the child, on the machine's monotonic clock.
    deadline: float | None = None
    #: The limit in seconds from which the deadline was set.
    time_limit: float | None = None

    @classmethod
    def new(cls, worker_id: str, pid: int, time_limit: float | None, job_id: str = "", part: int = 0) -> Self:
        """A lease with a new token, and a time limit that starts now."""
        return cls(
            job_id=job_id,
            part=part,
            token=os.urandom(16).hex(),
            worker_id=worker_id,
            pid=pid,
            deadline=time_limit and time.monotonic() + time_limit,
            time_limit=time_limit,
        )


@dataclass(frozen=True)
class Claim:
    """A lease that was granted, with what its holder needs to run the part."""

    lease: Lease
    #: The job's record. If the job has ended already, the holder only has to publish its outcome.
    record: Record
    #: The values that the part had saved before it was last interrupted or put back.
    values: Sequence[Any] = ()

    @property
    def tries(self) -> int:
        return self.record.tries(self.lease.part)

    @property
    def backoffs(self) -> int:
        return self.record.backoffs(self.lease.part)


@dataclass(frozen=True)
class Costs:
    """The time that a part has taken since it was claimed."""

    spent: Timings | None = None
    #: The part's share of the time that its batches took on the device.
    device_seconds: float = 0

    @property
    def args(self) -> tuple[str, str | float]:
        """The timings and the device seconds as scripts take them, with '' for none."""
        return _json(self.spent), self.device_seconds or ""


@dataclass(frozen=True)
class Outcome:
    """How a job ends."""

    lease: Lease
    #: The result as JSON, or the error.
    ending: str | JobError
    costs: Costs = Costs()
    #: The amounts to add to the usage of the job's key.
    used: Mapping[str, float] | None = None
    #: The segments or sentences that are not yet in the job's output log.
    streamed: Sequence[BaseModel] = ()


@dataclass(frozen=True)
class PutBack:
    """How a part goes back to its queue."""

    lease: Lease
    #: The delay before the part is queued.
    seconds: float = 0
    #: What the job shows that it is waiting for.
    activity: str = ""
    #: Whether to give back the try that the claim counted, so that it doesn't count towards `MAX_TRIES`.
    refund: bool = True
    #: Whether the part is put back for a transient fault, which lengthens its next backoff.
    backoff: bool = False
    costs: Costs = Costs()
    #: Another unit to send the job to.
    unit: str = ""


class _Claimed(BaseModel):
    lease: Lease
    fields: dict[str, str]
    values: list[Any] = []


_CLAIMED = TypeAdapter(list[_Claimed])


class Leases:
    def __init__(self, redis: Redis, worker_name: str = "") -> None:
        self._redis = redis
        terms = {
            "seconds": LEASE_SECONDS,
            "worker": worker_name,
            # A part that has had this many tries fails its job, with this error.
            "tries": MAX_TRIES,
            "crashed": _CRASHED.model_dump_json(),
            # The tasks that this worker knows. A job of any other is left to a newer worker, and shows `too_new`.
            "tasks": dict.fromkeys(REQUESTS, True),
            "too_new": TOO_NEW,
        }
        self._terms = json.dumps(terms)
        self._request_of = lru_cache(_MAX_CACHED_REQUESTS)(self._read_request)

    def claim(self, lease: Lease, delivery_tag: str = "") -> Claim | None:
        """Take the lease. Returns None if the job is gone or published, or if another worker has the part."""
        reply = self._run("claim_part", lease, self._terms, delivery_tag, CANCELLED)
        return self._read_claims(f"[{reply}]")[0] if reply else None

    def claim_next(self, template: Lease, count: int, *, helpers_wanted: bool) -> list[Claim]:
        """Lease up to `count` more parts of a long job. `template` names the job, and has `NEXT_PART` as its part."""
        return self._read_claims(
            self._run("claim_next_parts", template, self._terms, count, int(helpers_wanted))
        )

    def take_riders(self, template: Lease, count: int, unit: str, queues: Sequence[str]) -> list[Claim]:
        """Lease up to `count` of the jobs that wait in a unit's queues. `template` has no job id."""
        args = (template.model_dump_json(), self._terms, count, unit)
        return self._read_claims(run_script(self._redis, "take_riders", queues, *args))

    def claim_unpublished(self, template: Lease) -> list[Claim]:
        """Lease some ended jobs that no worker is about to publish. `template` has no job id."""
        return self._read_claims(f"[{','.join(self._run('claim_unpublished', template, self._terms))}]")

    def limit(self, worker_id: str, tokens: Sequence[str], seconds: float | None) -> None:
        """Give a worker's leases a new time limit that starts now. None lifts their limit."""
        if tokens:
            limit = json.dumps([seconds and time.monotonic() + seconds, seconds])
            run_script(self._redis, "limit_leases", [], worker_id, limit, *tokens)

    def of_worker(self, worker_id: str) -> list[Lease]:
        return [Lease.model_validate_json(each) for each in self._redis.hvals(keys.worker_leases(worker_id))]

    def tokens_of(self, worker_id: str) -> set[str]:
        return set(self._redis.hkeys(keys.worker_leases(worker_id)))

    def renew(self, *leases: Lease, seconds: float = LEASE_SECONDS) -> int:
        """Extend leases, and return how many of them are still held."""
        if not leases:
            return 0
        args = (lease.model_dump_json() for lease in leases)
        return int(run_script(self._redis, "renew_leases", [], seconds, *args))

    def give_up(self, *leases: Lease) -> None:
        """Drop leases, so that recovery queues their parts again."""
        self.renew(*leases, seconds=0)

    def put_back(self, *parts: PutBack) -> None:
        """Queue parts again at the head of their queues. Parts with no delay are fetched in the order given."""
        args: list[str | float] = []
        for part in reversed(parts):
            spent, device_seconds = part.costs.args
            args += [part.lease.model_dump_json(), part.seconds, int(part.refund), int(part.backoff)]
            args += [part.activity, spent, part.unit, device_seconds]
        run_script(self._redis, "put_back", [], *args)

    def announce(self, lease: Lease, activity: str, progress: float | None) -> None:
        self._run("announce_activity", lease, activity, "" if progress is None else progress)

    def report(
        self,
        lease: Lease,
        share: float,
        first: int,
        values: Sequence[Any],
        streamed: Sequence[BaseModel],
        model: str = "",
        *,
        used: Mapping[str, float] | None = None,
        last: bool = False,
    ) -> Refusal | None:
        """Save the values of the pieces from number `first` on, and add `streamed` to the job's output log.

        `share` is the fraction of the job that this part has done, and `used` is the usage that these pieces add.
        `last` says that the job needs the device no more.
        """
        values_json = json.dumps(values)[1:-1]
        reply = self._run(
            "report_progress",
            lease,
            share,
            int(last),
            first,
            len(values),
            values_json,
            _json_list(streamed),
            model,
            json.dumps(used) if used else "",
        )
        return None if reply == "kept" else cast(Refusal, reply)

    def commit(self, *outcomes: Outcome) -> list[Commit]:
        """End jobs, each unless it has ended or its lease is lost."""
        args: list[str | float] = []
        for each in outcomes:
            failed = isinstance(each.ending, JobError)
            args += [each.lease.model_dump_json(exclude={"deadline"}), "failed" if failed else "succeeded"]
            args += [each.ending if isinstance(each.ending, str) else _json(each.ending), *each.costs.args]
            args += [json.dumps(each.used or {}), _json_list(each.streamed)]
        return list(run_script(self._redis, "commit_jobs", [], *args))

    def advance(
        self,
        lease: Lease,
        unit: str,
        result: str,
        progress: float,
        costs: Costs,
        next_task: str = "",
        used: Mapping[str, float] | None = None,
    ) -> bool:
        """Pass the job to its next unit. Returns False if the job has ended or the lease is lost.

        With `next_task`, the job moves on to a step of `then`. Without it, the same transcription continues. `used` is
        the task's usage, or None if `result` is the diarizer's, and the recogniser is still to come.
        """
        args = (result, progress, *costs.args, next_task, "" if used is None else json.dumps(used))
        return bool(self._run("advance_job", lease, unit, *args))

    def release(self, published: Sequence[tuple[Lease, str | None]], retention: str) -> list[str]:
        """Release published jobs' leases and start their retention. Returns the ids of any deleted or retried since."""
        args: list[str] = []
        for lease, upload in published:
            args += (lease.model_dump_json(), upload or "")
        return list(run_script(self._redis, "release_jobs", [], retention, *args))

    def _read_claims(self, reply: str) -> list[Claim]:
        claims = []
        for claimed in _CLAIMED.validate_json(reply):
            job_id, fields = claimed.lease.job_id, claimed.fields
            if fields.keys().isdisjoint(_REQUEST_FIELDS):
                fields |= self._request_of(job_id, fields["created"])
            claims.append(Claim(claimed.lease, Record(job_id, fields), claimed.values))
        return claims

    def _read_request(self, job_id: str, created: str) -> dict[str, str]:
        """Read a job's request. `created` only keys the cache, since a deleted job's id may be used again."""
        texts = self._redis.hmget(keys.record(job_id), _REQUEST_FIELDS)
        return {name: text for name, text in zip(_REQUEST_FIELDS, texts, strict=True) if text}

    def _run(self, script: str, lease: Lease, *args: str | float) -> Any:
        return run_script(self._redis, script, [], lease.model_dump_json(), *args)


def _json(model: BaseModel | None) -> str:
    return model.model_dump_json() if model else ""


def _json_list(models: Sequence[BaseModel]) -> str:
    return f"[{','.join(map(_json, models))}]" if models else ""
