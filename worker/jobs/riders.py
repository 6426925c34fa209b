"""Claiming more work for a unit that is already running: a waiting job, or the next part of a long one."""

from collections.abc import Sequence

from speechfleet.contract.status import Stages
from speechfleet.scheduler.routing import PRIORITIES, queues_of
from speechfleet.store.jobs.leases import NEXT_PART, Claim, RiderRequest
from speechfleet.worker.jobs.services import ChildServices
from speechfleet.worker.jobs.time_limits import load_limit, time_limit
from speechfleet.worker.runner.serial import DECODING_ONE


def rank_of(claim: Claim) -> int:
    """Its priority, from 0 for `high`."""
    return PRIORITIES.index(claim.record.spec.priority)


class Riders:
    """Not thread-safe. In each method, `ranks` are those of the worker's active jobs, and `ahead` says that the device
    is busy, so that the job would be prefetched.
    """

    def __init__(self, services: ChildServices, unit: str) -> None:
        self._services, self._selector = services, services.selector
        self._unit, self._settings = unit, services.settings.units.get(unit)
        #: False once a job must run alone.
        self.are_allowed = True
        #: Claimed early, in the same step as the last commit or just before the last part closed.
        self.claimed: Claim | None = None
        #: A part of each job that may have more, by the job's id, the oldest first.
        self.long_jobs: dict[str, Claim] = {}

    def take(self, ranks: Sequence[int], *, ahead: bool, is_serial: bool) -> Claim | None:
        if self.claimed is None and self._selector.takes_sweep():
            self._services.sweep()
        claim, self.claimed = self.claimed, None
        claim = claim or self.next_part(ranks, ahead=ahead)
        if claim is None and (request := self.request(ranks, ahead=ahead, is_serial=is_serial)):
            claim = self._services.leases.take_rider(request)
        return claim

    def next_part(self, ranks: Sequence[int], *, ahead: bool) -> Claim | None:
        for job_id, earlier in sorted(self.long_jobs.items(), key=lambda each: rank_of(each[1])):
            if not (self.are_allowed and self._selector.goes_on(rank_of(earlier), ranks, ahead=ahead)):
                continue
            lease = self._services.new_lease(job_id, NEXT_PART, load_limit(self._settings))
            if claim := self._services.leases.claim_next(
                lease, helpers_wanted=self._selector.has_idle_peer()
            ):
                return claim
            del self.long_jobs[job_id]
            self._services.opener.close_input(earlier)
        return None

    def request(self, ranks: Sequence[int], *, ahead: bool, is_serial: bool) -> RiderRequest | None:
        """The queues that the arbiter allows a rider from, if there are any."""
        if not (picks := self._selector.riders_from(ranks, ahead=ahead) if self.are_allowed else []):
            return None
        queues = [queue for pick in picks for queue in queues_of(self._unit, PRIORITIES[pick.rank])]
        # A serial unit's job starts at once. Any other gets its own limit once its input is open.
        limit = time_limit(self._settings) if is_serial and self._settings else load_limit(self._settings)
        stages: Stages | None = DECODING_ONE if is_serial else None
        return RiderRequest(self._unit, queues, self._services.new_lease(time_limit=limit), stages)
