"""The right to run a part of a job. Every write by its holder is fenced by its token."""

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
#: The long jobs whose requests a worker remembers, since only a claim of part 0 comes with one.
_KEPT_REQUESTS = 4
_REQUEST_FIELDS = ("order", "message")
TOO_NEW = "waiting for a worker of a newer release"
_CRASHED = JobError(
    code="crashed", message=f"The job's worker died each of the {MAX_TRIES} times that it ran."
)

Commit = Literal["committed", "had ended", "elsewhere", "lost"]
#: Why a part's progress is refused. `behind`: Redis has lost its earlier pieces. `changed`: its input has changed.
Refusal = Literal["ended", "lost", "behind", "changed"]


class Lease(BaseModel):
    job_id: str
    part: int
    token: str
    worker_id: str
    #: The worker's child. Its parent renews the lease for as long as it lives.
    pid: int
    #: When the parent must kill that process, on the machine's monotonic clock, and the limit behind that time.
    deadline: float | None = None
    time_limit: float | None = None

    @classmethod
    def new(cls, worker_id: str, pid: int, time_limit: float | None, job_id: str = "", part: int = 0) -> Self:
        """With a new token, and a time limit that starts now."""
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
    lease: Lease
    #: The job may have ended already. It then needs only to be published.
    record: Record
    #: What the part had decoded when it was last cut off or put back.
    values: Sequence[Any] = ()

    @property
    def tries(self) -> int:
        return self.record.tries(self.lease.part)

    @property
    def backoffs(self) -> int:
        return self.record.backoffs(self.lease.part)


@dataclass(frozen=True)
class Costs:
    """What a part has taken, since it was claimed."""

    spent: Timings | None = None
    #: Its own share of its batches' time.
    device_seconds: float = 0

    @property
    def args(self) -> tuple[str, str | float]:
        return _json(self.spent), self.device_seconds or ""


@dataclass(frozen=True)
class Outcome:
    """How a job ends."""

    lease: Lease
    #: The result as JSON, or the error.
    ending: str | JobError
    costs: Costs = Costs()
    #: What counts as its key's usage.
    used: Mapping[str, float] | None = None
    #: What a client that streams the job has not been given yet.
    streamed: Sequence[BaseModel] = ()


@dataclass(frozen=True)
class PutBack:
    """How a part goes back to its queue."""

    lease: Lease
    #: The delay, and what the job says that it waits for.
    seconds: float = 0
    activity: str = ""
    #: Whether it gets its try back, and whether a transient fault is counted.
    refund: bool = True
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
        terms = {"seconds": LEASE_SECONDS, "tries": MAX_TRIES, "crashed": _CRASHED.model_dump_json()}
        riding = {"too_new": TOO_NEW, "tasks": dict.fromkeys(REQUESTS, True)}
        self._terms = json.dumps(terms | riding | {"worker": worker_name})
        self._request_of = lru_cache(_KEPT_REQUESTS)(self._read_request)

    def claim(self, lease: Lease, delivery_tag: str = "") -> Claim | None:
        """Take the lease. Returns None if the job is gone or published, or if another worker has the part."""
        reply = self._run("claim_part", lease, self._terms, delivery_tag, CANCELLED)
        return next(iter(self._read_claims(f"[{reply or ''}]")), None)

    def claim_next(self, blank: Lease, count: int, *, helpers_wanted: bool) -> list[Claim]:
        """Up to `count` more parts of a long job. `blank` names the job, and `NEXT_PART`."""
        return self._read_claims(
            self._run("claim_next_parts", blank, self._terms, count, int(helpers_wanted))
        )

    def take_riders(self, blank: Lease, count: int, unit: str, queues: Sequence[str]) -> list[Claim]:
        """Up to `count` of the jobs that wait in a unit's queues. `blank` has no job id yet."""
        args = (blank.model_dump_json(), self._terms, count, unit)
        return self._read_claims(run_script(self._redis, "take_riders", queues, *args))

    def claim_unpublished(self, blank: Lease) -> list[Claim]:
        """Some ended jobs that wait to be published. `blank` has no job id yet."""
        return self._read_claims(f"[{','.join(self._run('claim_unpublished', blank, self._terms))}]")

    def limit(self, worker_id: str, tokens: Sequence[str], seconds: float | None) -> None:
        """Start a new time limit from now, or lift it."""
        if tokens:
            limit = json.dumps([seconds and time.monotonic() + seconds, seconds])
            run_script(self._redis, "limit_leases", [], worker_id, limit, *tokens)

    def of_worker(self, worker_id: str) -> list[Lease]:
        return [Lease.model_validate_json(each) for each in self._redis.hvals(keys.worker_leases(worker_id))]

    def tokens_of(self, worker_id: str) -> set[str]:
        return set(self._redis.hkeys(keys.worker_leases(worker_id)))

    def renew(self, *leases: Lease, seconds: float = LEASE_SECONDS) -> int:
        """Returns how many are still held."""
        args = (lease.model_dump_json() for lease in leases)
        return int(run_script(self._redis, "renew_leases", [], seconds, *args)) if leases else 0

    def give_up(self, *leases: Lease) -> None:
        self.renew(*leases, seconds=0)

    def put_back(self, *parts: PutBack) -> None:
        """Queue parts again, ahead of all that waits. Of those with no delay, the first will be fetched first."""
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
        last: bool = False,
    ) -> Refusal | None:
        """Save the values of the pieces from number `first` on, and log what is streamed."""
        kept = json.dumps(values)[1:-1]
        reply = self._run(
            "report_progress", lease, share, int(last), first, len(values), kept, _json_list(streamed), model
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
        result: BaseModel,
        progress: float,
        costs: Costs,
        next_task: str = "",
        used: Mapping[str, float] | None = None,
    ) -> bool:
        """Pass the job to its next unit. False if it has ended or the lease is lost.

        With `next_task`, the result is a step's, which has `used` so much. Otherwise it is the diarizer's.
        """
        text = json.dumps(result.model_dump(mode="json"))
        args = (text, progress, *costs.args, next_task, json.dumps(used or {}))
        return bool(self._run("advance_job", lease, unit, *args))

    def release(self, published: Sequence[tuple[Lease, str | None]], retention: str) -> list[str]:
        """Release published jobs' leases and start their retention. Returns the ids of those that were lost."""
        args = (each for lease, upload in published for each in (lease.model_dump_json(), upload or ""))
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
        """`created` tells jobs with the same id apart in the cache."""
        texts = self._redis.hmget(keys.record(job_id), _REQUEST_FIELDS)
        return {name: text for name, text in zip(_REQUEST_FIELDS, texts, strict=True) if text}

    def _run(self, script: str, lease: Lease, *args: str | float) -> Any:
        return run_script(self._redis, script, [], lease.model_dump_json(), *args)


def _json(model: BaseModel | None) -> str:
    return model.model_dump_json() if model else ""


def _json_list(models: Sequence[BaseModel]) -> str:
    return f"[{','.join(map(_json, models))}]" if models else ""
