"""The shared state behind admission: the counts of jobs, and the line of producers who wait."""

import json
from collections.abc import Mapping

from speechfleet.contract.errors import FleetUnreachable
from speechfleet.contract.status import JobCounts
from speechfleet.store import keys
from speechfleet.store.connection import Redis, run_script
from speechfleet.store.orders import Order
from speechfleet.store.records import new_record

#: A producer that hasn't asked again for this long is passed over. If it lives, it gets its place back.
PLACE_SECONDS = 2


class Standing(JobCounts):
    """The counts, as one producer meets them."""

    #: The producers who wait before it.
    producers: int
    #: Its place in line, once it has one.
    arrival: str = ""


class Line:
    def __init__(self, redis: Redis) -> None:
        self._redis = redis

    def standing(self) -> Standing:
        """What a producer would meet who came now."""
        return Standing.model_validate_json(run_script(self._redis, "count_jobs", []))

    def enter(
        self, job_id: str, order: Order, limits: Mapping[str, int], arrival: str = ""
    ) -> Standing | None:
        """Accept the job and send its message, or else keep its place in line and say where it stands."""
        args = (job_id, json.dumps(limits), arrival, PLACE_SECONDS, order.upload or "")
        reply = run_script(
            self._redis, "admit_job", [], *args, *new_record(order, order.first_unit), insist=False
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
        return None if reply == "accepted" else Standing.model_validate_json(reply)

    def wait(self, job_id: str, seconds: float) -> None:
        """Return early if the producer is first in line and something has changed."""
        self._redis.blpop([keys.bell(job_id)], max(seconds, 0.01))

    def leave(self, job_id: str) -> bool:
        """True if the job has been accepted after all."""
        return bool(run_script(self._redis, "leave_line", [], job_id))
