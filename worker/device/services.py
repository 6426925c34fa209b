"""The connections and caches that the device process keeps from one job to the next."""

import logging

from speechfleet.host.cpus import usable_cores
from speechfleet.scheduler.app import FleetApp
from speechfleet.scheduler.sweep import sweep
from speechfleet.store.fleet.demand import DemandReader
from speechfleet.store.fleet.presence import Identity
from speechfleet.store.jobs.leases import Leases
from speechfleet.store.redis.client import RETRY_FOR_EVER, connect, redis_url
from speechfleet.worker.device.selector import JobSelector
from speechfleet.worker.device.speaker_cache.shared import FleetSpeakerCache

logger = logging.getLogger(__name__)


class DeviceServices:
    def __init__(self, app: FleetApp, worker: Identity) -> None:
        self.app, self.settings, self.worker = app, app.settings, worker
        self.threads = app.settings.threads or usable_cores()
        # The Redis client retries for ever, so that an outage loses no finished work.
        self.redis = redis = connect(redis_url(app.settings), RETRY_FOR_EVER)
        self.leases = Leases(redis, worker.name)
        self.selector = JobSelector(app.settings, worker, DemandReader(redis, worker.id))
        self.speakers = FleetSpeakerCache(app.settings, redis, worker.id)

    def sweep(self) -> None:
        """Run the fleet's eviction sweep. A failure is only logged, so that it can't end a run that is under way."""
        try:
            sweep(self.app, self.redis)
        except Exception as error:
            logger.warning("The sweep failed, and the next will try again: %r", error)
