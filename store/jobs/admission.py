"""The shared state behind admission: the counts of jobs, and the queue of waiting producers."""

import json
from collections.abc import Mapping

from speechfleet.contract.errors import FleetUnreachable
from speechfleet.contract.keys import UNNAMED, Caller, Quotas
from speechfleet.contract.status import JobCounts
from speechfleet.store import keys
from speechfleet.store.jobs.records import new_record
from speechfleet.store.jobs.spec import JobSpec
from speechfleet.store.jobs.usage import job_quotas, quota_error
from speechfleet.store.redis.client import Redis, run_script
from speechfleet.store.redis.waits import Wait

#: A producer that hasn't asked again for this long is skipped. It gets its place back if it returns.
PLACE_SECONDS = 2


class AdmissionCounts(JobCounts):
    """The counts of jobs, and one producer's place in the queue."""

    #: The producers who wait before it.
    producers: int
    #: When it joined the queue, which orders the queue.
    arrival: str = ""


class AdmissionQueue:
    def __init__(self, redis: Redis, caller: Caller = UNNAMED) -> None:
        self._redis, self._caller = redis, caller

    def counts(self) -> AdmissionCounts:
        """The counts, with all the waiting producers."""
        return AdmissionCounts.model_validate_json(run_script(self._redis, "count_jobs", []))

    def enter(
        self, job_id: str, spec: JobSpec, limits: Mapping[str, int], arrival: str = ""
    ) -> AdmissionCounts | None:
        """Accept the job and send its message. If a limit is reached, keep its place and return the counts."""
        quotas = job_quotas(self._caller, has_audio=spec.has_audio)
        args = (
            job_id,
            json.dumps(limits),
            arrival,
            PLACE_SECONDS,
            spec.upload or "",
            spec.owner or "",
            quotas,
        )
        reply = run_script(
            self._redis, "admit_job", [], *args, *new_record(spec, spec.first_unit), despite_full_memory=False
        )
        if reply == "upload lost":
            raise FleetUnreachable(
                "storage_failed",
                "The copy of the audio was deleted, because this producer stalled or lost Redis while it was "
                "made. Send the job again.",
            )
        if reply == "full":
            raise FleetUnreachable(
                "redis_full",
                "Redis has used nine tenths of its maxmemory, and keeps the rest for the jobs that it has. "
                "Send the job later, or give Redis more memory.",
            )
        if reply in Quotas.model_fields:
            raise quota_error(self._caller, reply)
        return None if reply == "accepted" else AdmissionCounts.model_validate_json(reply)

    def wait(self, job_id: str, seconds: float) -> Wait:
        """The wait ends early if the producer is first in the queue and a job has ended."""
        return Wait(seconds, lambda redis: redis.blpop([keys.admission_signal(job_id)], max(seconds, 0.01)))

    def leave(self, job_id: str) -> bool:
        """Leave the queue. Returns True if the job was accepted after all."""
        return bool(run_script(self._redis, "leave_admission", [], job_id))
