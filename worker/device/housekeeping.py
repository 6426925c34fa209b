"""The device process's background threads: one publishes its stage counts, and one cleans up."""

import logging
import os
import threading
import time

from redis import RedisError

from speechfleet.store.fleet.presence import Presence
from speechfleet.store.jobs.leases import Leases
from speechfleet.store.redis.client import connect, redis_url
from speechfleet.worker.device.dispatcher import Dispatcher
from speechfleet.worker.device.services import DeviceServices

logger = logging.getLogger(__name__)

#: The counts of parts in each stage change with every piece, so they are published at most this often.
_PUBLISH_SECONDS = 0.1
_TIDY_SECONDS = 3


def start_housekeeping(services: DeviceServices, dispatcher: Dispatcher) -> None:
    for target in (_publish_stages, _tidy):
        threading.Thread(target=target, args=(services, dispatcher), daemon=True).start()


def _publish_stages(services: DeviceServices, dispatcher: Dispatcher) -> None:
    presence = Presence(services.redis)
    published = None
    dispatcher.stages_changed.set()
    while dispatcher.stages_changed.wait():
        dispatcher.stages_changed.clear()
        try:
            stages = dispatcher.stages()
            if stages != published:
                presence.publish_stages(services.worker.id, stages)
                published = stages
        except RedisError as error:
            logger.warning("The stages can't be published: %r", error)
        time.sleep(_PUBLISH_SECONDS)


def _tidy(services: DeviceServices, dispatcher: Dispatcher) -> None:
    """Close idle inputs, and give up any lease that Redis lists for this process but the dispatcher doesn't track.

    A Redis failover that loses a lease's release leaves such an orphan.
    """
    leases = Leases(connect(redis_url(services.settings), retries=1))
    unknown: set[str] = set()
    while True:
        time.sleep(_TIDY_SECONDS)
        unknown_before, unknown = unknown, set()
        try:
            dispatcher.tidy()
            unknown = leases.tokens_of(services.worker.id) - dispatcher.lease_tokens()
            # The dispatcher briefly doesn't track a lease that is being claimed or ended, so give up only the leases
            # that were untracked at two checks in a row.
            if orphans := unknown & unknown_before:
                held = leases.of_worker(services.worker.id)
                leases.give_up(*(each for each in held if each.token in orphans and each.pid == os.getpid()))
        except Exception as error:
            logger.debug("Tidying failed, and will be tried again: %r", error)
