"""The right to run a part of a job. Every write by its holder is fenced by its token."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel

from speechfleet.contract.requests import REQUESTS
from speechfleet.contract.results import Segment
from speechfleet.contract.status import JobError, Stages, Timings
from speechfleet.store import keys
from speechfleet.store.connection import Redis, run_script
from speechfleet.store.records import FORMAT, SEGMENTS, Record

LEASE_SECONDS = 8
MAX_TRIES = 3
_RESEND_SECONDS = 60
_CRASHED = JobError(
    code="crashed", message=f"The job's worker died each of the {MAX_TRIES} times that it ran."
)

Commit = Literal["committed", "had ended", "lost"]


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


class Leases:
    def __init__(self, redis: Redis, worker_name: str = "") -> None:
        self._redis = redis
        terms = {"seconds": LEASE_SECONDS, "tries": MAX_TRIES, "crashed": _CRASHED.model_dump_json()}
        riding = {"format": FORMAT, "tasks": dict.fromkeys(REQUESTS, True)}
        self._terms = json.dumps(terms | riding | {"worker": worker_name})

    def claim(self, lease: Lease, delivery_tag: str = "") -> Claim | None:
        """Take the lease. None if the job is gone, is published, or is another's."""
        return _read_claim(self._run("claim_part", lease, self._terms, delivery_tag))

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
        self, lease: Lease, seconds: float = 0, *, refund: bool = True, strike: bool = False, **fields: str
    ) -> None:
        """Queue the job again after `seconds`. `refund` takes back its try, and `strike` counts against it."""
        changes = (each for change in fields.items() for each in change)
        self._run("hand_back", lease, seconds, int(refund), int(strike), *changes)

    def announce(self, lease: Lease, activity: str, progress: float | None) -> None:
        self._run("announce_activity", lease, activity, "" if progress is None else progress)

    def report(
        self,
        lease: Lease,
        progress: float,
        first: int,
        pieces: Sequence[Sequence[Segment]],
        *,
        last: bool = False,
    ) -> bool:
        """Log pieces from number `first` on. False if the job was cancelled or the lease lost."""
        entries = [SEGMENTS.dump_json(list(segments)).decode() if segments else "" for segments in pieces]
        return bool(self._run("report_progress", lease, round(progress, 4), int(last), first, *entries))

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

    def release(self, published: Sequence[tuple[Lease, str | None]], keep_seconds: int) -> None:
        """Each record, and the upload beside its lease if there is one, go after `keep_seconds`."""
        args = (each for lease, upload in published for each in (lease.model_dump_json(), upload or ""))
        run_script(self._redis, "release_jobs", [], keep_seconds, *args)

    def reap(self) -> int:
        """Send again, ahead of the backlog, each part whose lease ran out. Gives their number."""
        return int(run_script(self._redis, "reap_leases", [], _RESEND_SECONDS))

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
    return Claim(claimed.lease, Record(claimed.lease.job_id, claimed.fields))
