"""The right to run a part of a job. Every write by its holder is fenced by its token."""

import json
from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel

from speechfleet.contract.results import Result, Segment
from speechfleet.contract.status import JobError, State
from speechfleet.store import keys
from speechfleet.store.connection import Redis, run_script
from speechfleet.store.records import SEGMENTS, Record

LEASE_SECONDS = 8
MAX_TRIES = 3
_RESEND_SECONDS = 60
_CRASHED = JobError(
    code="crashed", message=f"The job's worker died each of the {MAX_TRIES} times that it ran."
)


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

    @property
    def name(self) -> str:
        return f"{self.job_id}/{self.part}"


class Leases:
    def __init__(self, redis: Redis) -> None:
        self._redis = redis

    def claim(self, lease: Lease, worker_name: str) -> Record | Literal["missing", "taken"]:
        """Take the lease. The record that comes back may have ended, and then needs only publishing."""
        reply = run_script(
            self._redis,
            "claim_part",
            [keys.record(lease.job_id), keys.log(lease.job_id), keys.LEASES, keys.held(lease.worker_id)],
            *(lease.name, lease.part, lease.token, LEASE_SECONDS, lease.model_dump_json()),
            *(worker_name, MAX_TRIES, _CRASHED.model_dump_json()),
        )
        if isinstance(reply, str):
            return "missing" if reply == "missing" else "taken"
        return Record.read(lease.job_id, dict(zip(reply[::2], reply[1::2], strict=True)))

    def update(self, lease: Lease) -> None:
        """Tell the parent of a new deadline."""
        self._redis.hset(keys.held(lease.worker_id), lease.token, lease.model_dump_json())

    def held_by(self, worker_id: str) -> list[Lease]:
        return [Lease.model_validate_json(each) for each in self._redis.hvals(keys.held(worker_id))]

    def renew(self, lease: Lease, seconds: float = LEASE_SECONDS) -> bool:
        script_keys = [keys.record(lease.job_id), keys.LEASES, keys.held(lease.worker_id)]
        return bool(
            run_script(self._redis, "renew_lease", script_keys, lease.name, lease.part, lease.token, seconds)
        )

    def give_up(self, lease: Lease) -> None:
        self.renew(lease, 0)

    def hand_back(
        self, lease: Lease, seconds: float, reason: str, *, refund: bool, strike: bool = False
    ) -> None:
        """Queue the job again after `seconds`. `refund` takes back its try, and `strike` counts against it."""
        script_keys = [keys.record(lease.job_id), keys.LEASES, keys.held(lease.worker_id)]
        args = (lease.name, lease.part, lease.token, seconds, reason, int(refund), int(strike))
        run_script(self._redis, "hand_back", script_keys, *args)

    def announce(self, lease: Lease, activity: str, progress: float | None) -> None:
        args = (lease.part, lease.token, activity, "" if progress is None else progress)
        run_script(self._redis, "announce_activity", [keys.record(lease.job_id)], *args)

    def report(self, lease: Lease, progress: float, first: int, pieces: Sequence[Sequence[Segment]]) -> bool:
        """Log pieces from number `first` on. False if the job was cancelled or the lease lost."""
        entries = [SEGMENTS.dump_json(list(segments)).decode() if segments else "" for segments in pieces]
        script_keys = [keys.record(lease.job_id), keys.log(lease.job_id)]
        args = (lease.part, lease.token, round(progress, 4), first)
        return bool(run_script(self._redis, "report_progress", script_keys, *args, *entries))

    def commit(self, lease: Lease, outcome: Result | JobError) -> State | None:
        """End the job. Gives its state, which is another if it had ended already, or None if the lease is lost."""
        ending = ("failed", "error") if isinstance(outcome, JobError) else ("succeeded", "result")
        script_keys = [keys.record(lease.job_id), keys.log(lease.job_id)]
        args = (lease.part, lease.token, *ending, json.dumps(outcome.model_dump(mode="json")))
        state: State | None = run_script(self._redis, "commit_outcome", script_keys, *args)
        return state

    def release(self, lease: Lease, keep_seconds: int, upload: str | None) -> None:
        """Note that the outcome is published. The record, and `upload` if given, go after `keep_seconds`."""
        job = lease.job_id
        script_keys = [keys.record(job), keys.log(job), keys.LEASES, keys.held(lease.worker_id), keys.UPLOADS]
        args = (lease.name, lease.part, lease.token, keep_seconds, upload or "")
        run_script(self._redis, "release_job", script_keys, *args)

    def reap(self) -> list[tuple[str, int]]:
        """The job and part of each lease that ran out. Each goes to one caller, who must send its message."""
        names = run_script(self._redis, "reap_leases", [keys.LEASES], _RESEND_SECONDS)
        return [(job_id, int(part)) for job_id, _, part in (name.rpartition("/") for name in names)]

    def forget(self, job_id: str, part: int) -> None:
        """Drop a lease whose record is gone."""
        self._redis.zrem(keys.LEASES, f"{job_id}/{part}")
