"""The right to run a part of a job. Every write by its holder is fenced by its token."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, cast

from pydantic import BaseModel

from speechfleet.contract.requests import REQUESTS
from speechfleet.contract.status import JobError, Stages, Timings
from speechfleet.store import keys
from speechfleet.store.jobs.records import CANCELLED, Record
from speechfleet.store.redis.client import Redis, run_script

LEASE_SECONDS = 7
MAX_TRIES = 3
#: A part number that stands for the job's next unclaimed part.
NEXT_PART = -1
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
    #: The process that does the work. Its parent renews the lease for as long as it lives.
    pid: int
    #: When the parent must kill that process, on the machine's monotonic clock, and the limit behind that time.
    deadline: float | None = None
    time_limit: float | None = None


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
class RiderRequest:
    """Where to take a rider from."""

    unit: str
    queues: Sequence[str]
    #: The rider's lease, which has no job id yet.
    blank: Lease
    #: The worker's stage counts to publish if there is a rider.
    stages: Stages | None


class _Claimed(BaseModel):
    lease: Lease
    fields: dict[str, str]
    values: list[Any] = []


class Leases:
    def __init__(self, redis: Redis, worker_name: str = "") -> None:
        self._redis = redis
        terms = {"seconds": LEASE_SECONDS, "tries": MAX_TRIES, "crashed": _CRASHED.model_dump_json()}
        riding = {"too_new": TOO_NEW, "tasks": dict.fromkeys(REQUESTS, True)}
        self._terms = json.dumps(terms | riding | {"worker": worker_name})

    def claim(self, lease: Lease, delivery_tag: str = "") -> Claim | None:
        """Take the lease. Returns None if the job is gone or published, or if another worker has the part."""
        return _read_claim(self._run("claim_part", lease, self._terms, delivery_tag, CANCELLED))

    def claim_next(self, lease: Lease, *, helpers_wanted: bool) -> Claim | None:
        return _read_claim(self._run("claim_next_part", lease, self._terms, int(helpers_wanted)))

    def take_rider(self, request: RiderRequest) -> Claim | None:
        return _read_claim(run_script(self._redis, "take_rider", request.queues, *self._rider_args(request)))

    def claim_unpublished(self, blank: Lease) -> list[Claim]:
        """Some ended jobs that wait to be published. `blank` has no job id yet."""
        return list(filter(None, map(_read_claim, self._run("claim_unpublished", blank, self._terms))))

    def update(self, lease: Lease) -> None:
        """Tell the parent of a new deadline."""
        self._redis.hset(keys.worker_leases(lease.worker_id), lease.token, lease.model_dump_json())

    def of_worker(self, worker_id: str) -> list[Lease]:
        return [Lease.model_validate_json(each) for each in self._redis.hvals(keys.worker_leases(worker_id))]

    def renew(self, lease: Lease, seconds: float = LEASE_SECONDS) -> bool:
        return bool(self._run("renew_lease", lease, seconds))

    def give_up(self, lease: Lease) -> None:
        self.renew(lease, 0)

    def put_back(
        self,
        lease: Lease,
        seconds: float = 0,
        activity: str = "",
        *,
        refund: bool = True,
        backoff: bool = False,
        spent: Timings | None = None,
        unit: str = "",
        device_seconds: float = 0,
    ) -> None:
        """Queue the part again after `seconds`. `refund` takes back its try, and `backoff` counts a transient fault."""
        args = (seconds, int(refund), int(backoff), activity, _json(spent), unit, device_seconds or "")
        self._run("put_back", lease, *args)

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
        logged = f"[{','.join(map(_json, streamed))}]" if streamed else ""
        kept = json.dumps(values)[1:-1]
        reply = self._run("report_progress", lease, share, int(last), first, len(values), kept, logged, model)
        return None if reply == "kept" else cast(Refusal, reply)

    def commit(
        self,
        lease: Lease,
        outcome: dict[str, Any] | JobError,
        spent: Timings | None = None,
        device_seconds: float = 0,
        stages: Stages | None = None,
        then: RiderRequest | None = None,
        used: Mapping[str, float] | None = None,
    ) -> tuple[Commit, Claim | None]:
        """End the job, unless it has ended or the lease is lost. Also returns the rider that `then` asks for."""
        failed = isinstance(outcome, JobError)
        text = outcome.model_dump_json() if isinstance(outcome, JobError) else json.dumps(outcome)
        ending, *rider = run_script(
            self._redis,
            "commit_outcome",
            then.queues if then else [],
            lease.model_dump_json(exclude={"deadline"}),
            *("failed" if failed else "succeeded", text, _json(spent)),
            device_seconds or "",
            _json(stages),
            json.dumps(used or {}),
            *(self._rider_args(then) if then else ()),
        )
        return ending, _read_claim(rider[0]) if rider else None

    def advance(
        self,
        lease: Lease,
        unit: str,
        result: BaseModel,
        progress: float,
        spent: Timings,
        device_seconds: float,
        next_task: str = "",
        used: Mapping[str, float] | None = None,
    ) -> bool:
        """Pass the job to its next unit. False if it has ended or the lease is lost.

        With `next_task`, the result is a step's, which has `used` so much. Otherwise it is the diarizer's.
        """
        text = json.dumps(result.model_dump(mode="json"))
        args = (text, progress, _json(spent), device_seconds or "", next_task, json.dumps(used or {}))
        return bool(self._run("advance_job", lease, unit, *args))

    def release(self, published: Sequence[tuple[Lease, str | None]], retention: str) -> list[str]:
        """Release published jobs' leases and start their retention. Returns the ids of those that were lost."""
        args = (each for lease, upload in published for each in (lease.model_dump_json(), upload or ""))
        return list(run_script(self._redis, "release_jobs", [], retention, *args))

    def _rider_args(self, request: RiderRequest) -> tuple[str, ...]:
        return request.unit, request.blank.model_dump_json(), self._terms, _json(request.stages)

    def _run(self, script: str, lease: Lease, *args: str | float) -> Any:
        return run_script(self._redis, script, [], lease.model_dump_json(), *args)


def _json(model: BaseModel | None) -> str:
    return model.model_dump_json() if model else ""


def _read_claim(reply: str | None) -> Claim | None:
    if reply is None:
        return None
    claimed = _Claimed.model_validate_json(reply)
    return Claim(claimed.lease, Record(claimed.lease.job_id, claimed.fields), claimed.values)
