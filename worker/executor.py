"""What a worker's child does with a message: lease its job, borrow its unit, and run it with its riders."""

import logging
import os
import threading
import time
from contextlib import suppress
from functools import partial

from celery.app.task import Context
from redis import RedisError

from speechfleet.contract.names import find_unit
from speechfleet.contract.requests import REQUESTS
from speechfleet.scheduler.app import FleetApp
from speechfleet.scheduler.batching import BatchSize
from speechfleet.scheduler.routing import PRIORITIES, read_queue_name
from speechfleet.scheduler.sweep import sweep
from speechfleet.store import keys
from speechfleet.store.board import Board
from speechfleet.store.connection import FOR_EVER, connect, redis_url
from speechfleet.store.leases import MAX_TRIES, Claim, Leases
from speechfleet.store.orders import Order
from speechfleet.store.presence import Identity, Presence
from speechfleet.store.records import Records
from speechfleet.worker import runner
from speechfleet.worker.failures import job_error
from speechfleet.worker.hand import Hand
from speechfleet.worker.intake import Intake
from speechfleet.worker.opening import Opener
from speechfleet.worker.outcomes import Outcomes
from speechfleet.worker.post import Post
from speechfleet.worker.residency import DeviceFault, LoadFailed, NoRoom
from speechfleet.worker.setbacks import STRIKE_WAITS
from speechfleet.worker.speakers.sharing import Speakers
from speechfleet.worker.steward import Steward, Unavailable
from speechfleet.worker.units.base import AnyUnit
from speechfleet.worker.work import Work

logger = logging.getLogger(__name__)

#: Where the parent notes, in a request, how long the job's queue had waited.
WAITED = "speechfleet_waited"
_FULL_WAIT_SECONDS = 3
_UNAVAILABLE_SECONDS = 1
_STRAY_SECONDS = 4


class Executor:
    def __init__(self, app: FleetApp, worker: Identity) -> None:
        self._app = app
        self._settings = app.settings
        self._worker = worker
        # Work that is done is worth waiting out any outage for.
        self._redis = redis = connect(redis_url(app.settings), FOR_EVER)
        # On a connection of its own, which spares every job a visit to the pool.
        self._leases = Leases(redis.client(), worker.name)
        self._intake = Intake(app.settings, worker, Board(redis, worker.id))
        self._outcomes = Outcomes(app, worker.hostname, redis, self._leases)
        speakers = Speakers(app.settings, redis, worker.id)
        self._opener = Opener(app.settings, redis, speakers)
        self._post = Post(
            app.settings, worker, redis, self._leases, self._intake, self._outcomes, self._opener
        )
        self._batch_sizes: dict[str, BatchSize] = {}
        self.steward = Steward(app.settings, worker, redis, self._intake, speakers)
        self._busy = threading.Lock()
        threading.Thread(target=self._drop_stray_leases, daemon=True).start()

    def handle(self, task: str, message: Context) -> None:
        """Do what a message wakes us for, if that still needs doing and nobody else is at it."""
        message.id = str(message.id)
        with self._busy:
            self._handle(task, message)

    def sweep(self) -> None:
        sweep(self._app, self._redis)
        self._opener.tidy()

    def _handle(self, task: str, message: Context) -> None:
        part = (message.headers or {}).get(keys.PART_HEADER)
        if part is None:
            self._adopt(task, message)
        queue = read_queue_name(message.delivery_info.get("routing_key") or "")
        unit = self._settings.units.get(find_unit(queue[0], self._worker.units) or "") if queue else None
        lease = self._post.new_lease(message.id, part or 0, (unit and unit.load_limit_seconds) or None)
        if (claim := self._leases.claim(lease, message.properties.get("delivery_tag", ""))) is None:
            return
        try:
            self._run(claim, message.get(WAITED, 0))
        except BaseException as error:
            self._outcomes.flush()
            self._give_up_all(self._leases)
            if not isinstance(error, Exception):
                raise
            # Recovery sends the jobs again. Raised, this would make Celery publish a failure beside an outcome.
            logger.error("Job %s was interrupted by %s", message.id, job_error(message.id, error).code)
        finally:
            self._outcomes.flush()
            self.steward.publish()

    def _give_up_all(self, leases: Leases) -> None:
        for lease in leases.held_by(self._worker.id):
            if lease.pid == os.getpid():
                leases.give_up(lease)

    def _drop_stray_leases(self) -> None:
        """Between tasks this child holds none. A Redis that has lost its last writes may say otherwise."""
        leases = Leases(connect(redis_url(self._settings), retries=1))
        while True:
            time.sleep(_STRAY_SECONDS)
            with self._busy, suppress(RedisError):
                self._give_up_all(leases)

    def _adopt(self, task: str, message: Context) -> None:
        default = REQUESTS[task].default_unit or ""
        queue = read_queue_name(message.delivery_info.get("routing_key") or "") or (default, "normal")
        order = Order.from_request(task, queue, message.args, message.kwargs, vars(message))
        Records(self._redis).adopt(message.id, order, find_unit(order.unit, self._worker.units) or queue[0])

    def _run(self, lead: Claim, waited: float) -> None:
        record = lead.record
        name = find_unit(record.unit, self._worker.units) or ""
        hand = Hand(self._post, name, size := self._batch_size(name))
        if (work := hand.add(lead, owed=True)) is None:
            return
        waited = max(waited, record.queue_seconds)
        if not self._intake.begin(name, PRIORITIES.index(record.order.priority), self.steward.warm(), waited):
            hand.hand_back(work)
            return
        try:
            self.steward.call(
                name, partial(self._leases.announce, lead.lease), partial(self._drive, name, hand)
            )
        except (Unavailable, NoRoom, LoadFailed, DeviceFault) as error:
            for work in [work for work in hand.jobs if work.suspect] or list(hand.jobs):
                job_id = hand.jobs[work].claim.lease.job_id
                if self._hand_back(name, hand, work, error):
                    logger.info("Job %s on %s is handed back: %s", job_id, name, type(error).__name__)
                else:
                    hand.end(work, error)
        finally:
            self._batch_sizes[name] = hand.batch_size
        if hand.batch_size.ceiling != size.ceiling:
            Presence(self._redis).keep_batch_ceiling(self._worker.id, name, hand.batch_size.ceiling)
        hand.put_back_all()

    def _batch_size(self, name: str) -> BatchSize:
        if name not in self._batch_sizes:
            self._batch_sizes[name] = BatchSize(Presence(self._redis).batch_ceiling(self._worker.id, name))
        return self._batch_sizes[name]

    def _drive(self, name: str, hand: Hand, unit: AnyUnit) -> None:
        works = hand.begin(unit, self._intake.ready(self.steward.warm()))
        most = unit.batch_size
        self.steward.batch_sizes[name] = lambda: hand.batch_size.size(most)
        try:
            runner.run(unit, works, hand, self._settings.arbiter)
        finally:
            hand.finish()

    def _hand_back(self, name: str, hand: Hand, work: Work, error: Exception) -> bool:
        """Queue the job again, if a later try or another worker may do better."""
        claim = hand.jobs[work].claim
        if isinstance(error, Unavailable):
            self._intake.bar(name, _UNAVAILABLE_SECONDS)
            hand.hand_back(work, 0, f"waiting: {error.message}")
        elif isinstance(error, DeviceFault) and claim.tries < MAX_TRIES:
            # The job may be what broke the device, so this try counts.
            hand.hand_back(work, 0, "waiting: its worker's device failed.", refund=False)
        elif isinstance(error, NoRoom) and not error.hopeless:
            strike = error.ran_out and not self.steward.is_crowded(name)
            if self._settings.units[name].when_full == "fail" or (
                strike and claim.strikes >= len(STRIKE_WAITS)
            ):
                return False
            seconds = STRIKE_WAITS[claim.strikes] if strike else _FULL_WAIT_SECONDS
            self._intake.bar(name, 0 if strike else seconds)
            hand.hand_back(work, seconds, f"waiting for memory for {name}", strike=strike)
        else:
            return False
        return True
