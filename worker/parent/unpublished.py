"""Publishing the outcomes that no child will: of jobs that were cancelled in a queue, or whose worker has died."""

from speechfleet.scheduler.app import FleetApp
from speechfleet.store.fleet.presence import Identity
from speechfleet.store.jobs.leases import Lease, Leases
from speechfleet.store.redis.client import Redis
from speechfleet.worker.jobs.publisher import Ending, Publisher


class Unpublished:
    """Any worker does this for any unit, so it takes no device's time and needs no worker that serves the unit."""

    def __init__(self, app: FleetApp, worker: Identity, redis: Redis) -> None:
        self._worker_id, self._leases = worker.id, Leases(redis, worker.name)
        self._publisher = Publisher(app, worker.hostname, redis, self._leases)

    def publish_some(self) -> bool:
        """Returns whether there were any. The leases aren't renewed, so after a failure recovery brings them back."""
        blank = Lease.new(self._worker_id, pid=0, time_limit=None)
        claims = self._leases.claim_unpublished(blank)
        if claims:
            self._publisher.publish([], [Ending.stored(claim, claim.record) for claim in claims])
        return bool(claims)
