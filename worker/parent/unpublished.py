"""Publishing the outcomes that no runner will: of jobs that were cancelled in a queue, or whose worker has died."""

from speechfleet.scheduler.app import FleetApp
from speechfleet.store.fleet.presence import Identity
from speechfleet.store.jobs.leases import Lease, Leases
from speechfleet.store.redis.client import Redis
from speechfleet.worker.jobs.publisher import EndedJob, Publisher


class OrphanPublisher:
    """Publishes the outcomes that no runner will. It needs no device, so any worker's parent does it for any unit."""

    def __init__(self, app: FleetApp, worker: Identity, redis: Redis) -> None:
        self._worker_id = worker.id
        self._leases = Leases(redis, worker.name)
        self._publisher = Publisher(app, worker.hostname, redis, self._leases)

    def publish_some(self) -> bool:
        """Publish a few outcomes, and return whether there were any. If that fails, their leases expire for a retry."""
        blank = Lease.new(self._worker_id, pid=0, time_limit=None)
        claims = self._leases.claim_unpublished(blank)
        if claims:
            self._publisher.publish([], [EndedJob.from_record(claim, claim.record) for claim in claims])
        return bool(claims)
