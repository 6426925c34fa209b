"""What a worker's child keeps from one job to the next."""

import logging
import os
import time

from speechfleet.scheduler.app import FleetApp
from speechfleet.scheduler.sweep import sweep
from speechfleet.store.fleet.demand import DemandReader
from speechfleet.store.fleet.presence import Identity
from speechfleet.store.jobs.leases import Lease, Leases
from speechfleet.store.redis.client import FOR_EVER, connect, redis_url
from speechfleet.worker.devices.cpu import usable_cores
from speechfleet.worker.jobs.background import Background
from speechfleet.worker.jobs.opener import Opener
from speechfleet.worker.jobs.outcomes import Outcomes
from speechfleet.worker.jobs.selector import JobSelector
from speechfleet.worker.speakers.sharing import Speakers

logger = logging.getLogger(__name__)


class ChildServices:
    def __init__(self, app: FleetApp, worker: Identity) -> None:
        self._app, self.settings, self.worker = app, app.settings, worker
        self.threads = app.settings.threads or usable_cores()
        # This client retries for ever, so that an outage loses no finished work.
        self.redis = redis = connect(redis_url(app.settings), FOR_EVER)
        # Leases have a connection of their own, which saves a checkout from the pool for every job.
        self.leases = Leases(redis.client(), worker.name)
        self.selector = JobSelector(app.settings, worker, DemandReader(redis, worker.id))
        self.outcomes = Outcomes(app, worker.hostname, redis, self.leases)
        self.background = Background(self.leases, self.outcomes)
        self.speakers = Speakers(app.settings, redis, worker.id)
        self.opener = Opener(app.settings, redis, self.speakers, self.threads)

    def new_lease(self, job_id: str = "", part: int = 0, time_limit: float | None = None) -> Lease:
        return Lease(
            job_id=job_id,
            part=part,
            token=os.urandom(16).hex(),
            worker_id=self.worker.id,
            pid=os.getpid(),
            deadline=time_limit and time.monotonic() + time_limit,
            time_limit=time_limit,
        )

    def sweep(self) -> None:
        """Run the fleet's eviction sweep. That may happen between two jobs of a run, which must not suffer from it."""
        try:
            sweep(self._app, self.redis)
            self.opener.drop_stale()
        except Exception as error:
            logger.warning("The sweep failed, and the next will try again: %r", error)
