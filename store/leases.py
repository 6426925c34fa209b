"""The right to run a part of a job. Every write by its holder is fenced by its token."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, cast

from pydantic import BaseModel

from speechfleet.contract.requests import REQUESTS
from speechfleet.contract.status import JobError, Stages, Timings
from speechfleet.store import keys
from speechfleet.store.connection import Redis, run_script
from speechfleet.store.records import CANCELLED, Record

LEASE_SECONDS = 7
MAX_TRIES = 3
#: In place of a part's number: whichever comes next.
NEXT_PART = -1
TOO_NEW = "waiting for a worker of a newer release"
_CRASHED = JobError(
    code="crashed", message=f"The job's worker died each of the {MAX_TRIES} times that it ran."
)

Commit = Literal["committed", "had ended", "elsewhere", "lost"]
#: Why a part's work is not taken. `behind`: Redis has lost its earlier pieces. `changed`: its input has.
Refusal = Literal["ended", "lost", "behind", "changed"]


class Lease(BaseModel):
    job_id: str
    part: int
    token: str
    worker_id: str
    #: The process that does the work. Its parent renews the lease for as long as it lives.
    pid: int
    #: When the parent must end that process, on the machine's monotonic clock, and after how many seconds.
    deadline: float | None = None
    time_limit: float | None = None


@dataclass(frozen=True)
class Claim:
    lease: Lease
    #: Its job may have ended, and then needs only publishing.
    record: Record
    #: What the part had decoded when it was last cut off or handed back.
    values: Sequence[Any] = ()

    @property
    def tries(self) -> int:
        return self.record.tries(self.lease.part)

    @property
    def strikes(self) -> int:
        return self.record.strikes(self.lease.part)


@dataclass(frozen=True)
class Taking:
    """Where to take a rider from."""

    unit: str
    queues: Sequence[str]
    #: Its lease, with no job yet.
    blank: Lease
    #: Published if there is a rider.
    stages: Stages | None


class _Claimed(BaseModel):
    lease: Lease
    fields: dict[str, str]
    values: list[Any]


class Leases:
    def __init__(self, redis: Redis, worker_name: str = "") -> None:
        self._redis = redis
        terms = {"seconds": LEASE_SECONDS, "tries": MAX_TRIES, "crashed": _CRASHED.model_dump_json()}
        riding = {"too_new": TOO_NEW, "tasks": dict.fromkeys(REQUESTS, True)}
        self._terms = json.dumps(terms | riding | {"worker": worker_name})

    def claim(self, lease: Lease, delivery_tag: str = "") -> Claim | None:
        """Take the lease. None if the job is gone, is published, or is another's."""
        return _read_claim(self._run("claim_part", lease, self._terms, delivery_tag, CANCELLED))

    def claim_next(self, lease: Lease, *, helpers_wanted: bool) -> Claim | None:
        return _read_claim(self._run("claim_next_part", lease, self._terms, int(helpers_wanted)))

    def take_rider(self, taking: Taking) -> Claim | None:
        return _read_claim(run_script(self._redis, "take_rider", taking.queues, *self._rider_args(taking)))

    def update(self, lease: Lease) -> None:
        """Tell the parent of a new deadline."""
        self._redis.hset(keys.held(lease.worker_id), lease.token, lease.model_dump_json())

    def held_by(self, worker_id: str) -> list[Lease]:
        return [Lease.model_validate_json(each) for each in self._redis.hvals(keys.held(worker_id))]

    def renew(self, lease: Lease, seconds: float = LEASE_SECONDS) -> bool:
        return bool(self._run("renew_lease", lease, seconds))

    def give_up(self, lease: Lease) -> None:
        self.renew(lease, 0)

    def hand_back(
        self,
        lease: Lease,
        seconds: float = 0,
        activity: str = "",
        *,
        refund: bool = True,
        strike: bool = False,
        spent: Timings | None = None,
        unit: str = "",
    ) -> None:
        """Queue the part again after `seconds`. `refund` takes back its try, and `strike` counts against it."""
        self._run("hand_back", lease, seconds, int(refund), int(strike), activity, _json(spent), unit)

    def announce(self, lease: Lease, activity: str, progress: float | None) -> None:
        self._run("announce_activity", lease, activity, "" if progress is None else progress)

    def report(
        self,
        lease: Lease,
        share: float,
        first: int,
        values: Sequence[Any],
        streamed: Sequence[BaseModel],
        *,
        last: bool = False,
    ) -> Refusal | None:
        """Keep the values of the pieces from number `first` on."""
        logged = f"[{','.join(map(_json, streamed))}]" if streamed else ""
        kept = json.dumps(values)[1:-1]
        reply = self._run("report_progress", lease, share, int(last), first, len(values), kept, logged)
        return None if reply == "kept" else cast(Refusal, reply)

    def commit(
        self,
        lease: Lease,
        outcome: dict[str, Any] | JobError,
        spent: Timings | None = None,
        device_seconds: float = 0,
        stages: Stages | None = None,
        then: Taking | None = None,
    ) -> tuple[Commit, Claim | None]:
        """End the job, unless it has ended or the lease is lost. Also gives the rider that `then` asks for."""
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
    ) -> bool:
        """Hand the job to its second unit. False if it has ended or the lease is lost."""
        return bool(
            self._run("advance_job", lease, unit, _json(result), progress, _json(spent), device_seconds or "")
        )

    def release(self, published: Sequence[tuple[Lease, str | None]], retention: str) -> list[str]:
        """Start the retention of each record, and of the upload beside its lease. Gives the jobs that were deleted."""
        args = (each for lease, upload in published for each in (lease.model_dump_json(), upload or ""))
        return list(run_script(self._redis, "release_jobs", [], retention, *args))

    def _rider_args(self, taking: Taking) -> tuple[str, ...]:
        return taking.unit, taking.blank.model_dump_json(), self._terms, _json(taking.stages)

    def _run(self, script: str, lease: Lease, *args: str | float) -> Any:
        return run_script(self._redis, script, [], lease.model_dump_json(), *args)


def _json(model: BaseModel | None) -> str:
    return model.model_dump_json() if model else ""


def _read_claim(reply: str | None) -> Claim | None:
    if reply is None:
        return None
    claimed = _Claimed.model_validate_json(reply)
    return Claim(claimed.lease, Record(claimed.lease.job_id, claimed.fields), claimed.values)
