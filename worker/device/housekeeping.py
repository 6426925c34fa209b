"""The device process's chores, each on a thread of its own."""

import logging
import os
import threading
import time

from redis import RedisError

from speechfleet.store.fleet.presence import Presence
from speechfleet.store.jobs.leases import Leases
from speechfleet.store.redis.client import connect, redis_url
from speechfleet.worker.device.dispatcher import Dispatcher
from speechfleet.worker.device.services import ChildServices

logger = logging.getLogger(__name__)

#: Stages change with every piece, and are published at most this often.
_SHOW_SECONDS = 0.1
_TIDY_SECONDS = 3


def start_housekeeping(services: ChildServices, dispatcher: Dispatcher) -> None:
    for chore in (_show_stages, _tidy):
        threading.Thread(target=chore, args=(services, dispatcher), daemon=True).start()


def _show_stages(services: ChildServices, dispatcher: Dispatcher) -> None:
    presence, shown = Presence(services.redis), None
    dispatcher.has_news.set()
    while dispatcher.has_news.wait():
        dispatcher.has_news.clear()
        try:
            if (stages := dispatcher.stages()) != shown:
                presence.show_stages(services.worker.id, stages)
                shown = stages
        except RedisError as error:
            logger.warning("The stages can't be published: %r", error)
        time.sleep(_SHOW_SECONDS)


def _tidy(services: ChildServices, dispatcher: Dispatcher) -> None:
    """Also gives up the leases that only Redis still shows, as after a failover that lost the last writes."""
    leases = Leases(connect(redis_url(services.settings), retries=1))
    unknown: set[str] = set()
    while True:
        time.sleep(_TIDY_SECONDS)
        before, unknown = unknown, set()
        try:
            dispatcher.tidy()
            unknown = leases.tokens_of(services.worker.id) - dispatcher.tokens()
            # A lease must be unknown in two rounds, since each is unknown for a moment when it is taken or ended.
            if strays := unknown & before:
                held = leases.of_worker(services.worker.id)
                leases.give_up(*(each for each in held if each.token in strays and each.pid == os.getpid()))
        except Exception as error:
            logger.debug("Tidying failed, and will be tried again: %r", error)
