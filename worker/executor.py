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
from speechfleet.store.leases import MAX_TRIES, Claim, Lease, Leases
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
from speechfleet.worker.runner.work import Work
from speechfleet.worker.setbacks import STRIKE_WAITS
from speechfleet.worker.speakers.sharing import Speakers
from speechfleet.worker.steward import Steward, Unavailable
from speechfleet.worker.threads import usable_cores
from speechfleet.worker.units.base import AnyUnit

logger = logging.getLogger(__name__)

#: Where the parent notes, in a request, how long the job's queue had waited.
WAITED = "speechfleet_waited"
_FULL_WAIT_SECONDS = 3
_UNAVAILABLE_SECONDS = 1
_STRAY_SECONDS = 3


class Executor:
    def __init__(self, app: FleetApp, worker: Identity) -> None:
        self._app = app
        self._settings = app.settings
        self._worker = worker
        self._threads = app.settings.threads or usable_cores()
        # Work that is done is worth waiting out any outage for.
        self._redis = redis = connect(redis_url(app.settings), FOR_EVER)
        # On a connection of its own, which spares every job a visit to the pool.
        self._leases = Leases(redis.client(), worker.name)
        self._intake = Intake(app.settings, worker, Board(redis, worker.id))
        self._outcomes = Outcomes(app, worker.hostname, redis, self._leases)
        speakers = Speakers(app.settings, redis, worker.id)
        self._opener = Opener(app.settings, redis, speakers, self._threads)
        self._post = Post(
            app.settings, worker, redis, self._leases, self._intake, self._outcomes, self._opener, self.sweep
        )
        self._batch_sizes: dict[str, BatchSize] = {}
        self.steward = Steward(app.settings, worker, redis, self._intake, speakers)
        self._hand: Hand | None = None
        threading.Thread(target=self._drop_stray_leases, daemon=True).start()

    def handle(self, task: str, message: Context) -> None:
        """Do what a message wakes us for, if that still needs doing and nobody else is at it."""
        message.id = str(message.id)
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
            for lease in self._own_leases(self._leases):
                self._leases.give_up(lease)
            if not isinstance(error, Exception):
                raise
            # Recovery sends the jobs again. Raised, this would make Celery publish a failure beside an outcome.
            logger.error("Job %s was interrupted by %s", message.id, job_error(message.id, error).code)
        finally:
            self._hand = None
            self._outcomes.flush()
            self.steward.publish()

    def sweep(self) -> None:
        """It may come in the middle of a run, whose jobs must not suffer from it."""
        try:
            sweep(self._app, self._redis)
            self._opener.tidy()
        except Exception as error:
            logger.warning("The sweep failed, and the next will try again: %r", error)

    def _own_leases(self, leases: Leases) -> list[Lease]:
        return [lease for lease in leases.held_by(self._worker.id) if lease.pid == os.getpid()]

    def _drop_stray_leases(self) -> None:
        """A Redis that has lost its last writes may say that this child holds a lease which it has ended."""
        leases = Leases(connect(redis_url(self._settings), retries=1))
        unknown: set[str] = set()
        while True:
            time.sleep(_STRAY_SECONDS)
            before, unknown = unknown, set()
            with suppress(RedisError):
                own, hand = self._own_leases(leases), self._hand
                known = (hand.tokens() if hand else set()) | self._outcomes.tokens()
                unknown = {lease.token for lease in own} - known
                # Twice, since a lease is in no hand for a moment as it is taken and as it is ended.
                for lease in own:
                    if lease.token in unknown & before:
                        leases.give_up(lease)

    def _adopt(self, task: str, message: Context) -> None:
        default = REQUESTS[task].default_unit or ""
        queue = read_queue_name(message.delivery_info.get("routing_key") or "") or (default, "normal")
        order = Order.from_request(task, queue, message.args, message.kwargs, vars(message))
        Records(self._redis).adopt(message.id, order, find_unit(order.unit, self._worker.units) or queue[0])

    def _run(self, lead: Claim, waited: float) -> None:
        record = lead.record
        name = find_unit(record.unit, self._worker.units) or ""
        self._hand = hand = Hand(self._post, name, size := self._batch_size(name))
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
        most, usual = unit.batch_size, unit.piece_weight
        self.steward.batch_sizes[name] = lambda: max(1, hand.batch_size.size(most, usual) // usual)
        try:
            runner.run(unit, works, hand, self._settings.arbiter, self._threads)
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
