"""The shared state behind admission: the counts of jobs, and the queue of waiting producers."""

import json
from collections.abc import Mapping

from speechfleet.contract.errors import FleetUnreachable
from speechfleet.contract.keys import UNNAMED, Caller
from speechfleet.contract.status import JobCounts
from speechfleet.store import keys
from speechfleet.store.jobs.records import new_record
from speechfleet.store.jobs.spec import JobSpec
from speechfleet.store.jobs.usage import QUOTA_REPLIES, job_quotas, quota_error
from speechfleet.store.redis.client import Redis, run_script
from speechfleet.store.redis.waits import Wait

#: A waiting producer that hasn't polled for this long is skipped. It gets its place back if it returns.
KEEP_PLACE_SECONDS = 2


class AdmissionCounts(JobCounts):
    """The counts of jobs, and one producer's place in the queue."""

    #: The number of producers ahead of this one.
    producers: int
    #: When this producer joined the queue, which is ordered by that time.
    arrival: str = ""


class AdmissionQueue:
    def __init__(self, redis: Redis, caller: Caller = UNNAMED) -> None:
        self._redis, self._caller = redis, caller

    def counts(self) -> AdmissionCounts:
        """The counts of jobs, with the number of all waiting producers."""
        return AdmissionCounts.model_validate_json(run_script(self._redis, "count_jobs", []))

    def enter(
        self, jobs: Mapping[str, JobSpec], limits: Mapping[str, int], arrival: str = ""
    ) -> int | AdmissionCounts:
        """Accept jobs in order and send their messages, until one is held back. Returns how many were accepted.

        If a limit holds back the first job, that job keeps its place in the queue, and the counts are returned.
        """
        caller = self._caller
        args: list[str | int] = [json.dumps(limits), arrival, KEEP_PLACE_SECONDS, caller.name or ""]
        for job_id, spec in jobs.items():
            record = new_record(spec, spec.first_unit)
            quotas = ""
            if caller.name:
                quotas = job_quotas(caller, has_audio=spec.has_audio, is_live=not spec.is_metered)
            args += (job_id, spec.upload or "", spec.folder or "", quotas, len(record), *record)
        reply = run_script(self._redis, "admit_jobs", [], *args, despite_full_memory=False)
        if isinstance(reply, int):
            return reply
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
        if reply in QUOTA_REPLIES:
            raise quota_error(self._caller, reply)
        return AdmissionCounts.model_validate_json(reply)

    def wait(self, job_id: str, seconds: float) -> Wait:
        """A wait that ends early if this producer is first in the queue and a job ends."""
        return Wait(seconds, lambda redis: redis.blpop([keys.admission_signal(job_id)], max(seconds, 0.01)))

    def leave(self, job_id: str) -> None:
        run_script(self._redis, "leave_admission", [], job_id)
