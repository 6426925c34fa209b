"""What a worker's child does with a job's message: claim the job, borrow its unit, and run it with its riders."""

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
from speechfleet.scheduler.routing import WAITED, read_queue_name
from speechfleet.store import keys
from speechfleet.store.fleet.presence import Identity, Presence
from speechfleet.store.jobs.leases import MAX_TRIES, Claim, Lease, Leases
from speechfleet.store.jobs.records import Records
from speechfleet.store.jobs.spec import JobSpec
from speechfleet.store.redis.client import connect, redis_url
from speechfleet.worker import runner
from speechfleet.worker.agent.agent import ResidencyAgent, Unavailable
from speechfleet.worker.agent.commands import CommandHandler
from speechfleet.worker.jobs.active import ActiveJobs
from speechfleet.worker.jobs.errors import about, job_error
from speechfleet.worker.jobs.retry_policy import BACKOFF_SECONDS
from speechfleet.worker.jobs.riders import rank_of
from speechfleet.worker.jobs.services import ChildServices
from speechfleet.worker.jobs.time_limits import load_limit
from speechfleet.worker.residency import DeviceFault, LoadFailed, NoRoom
from speechfleet.worker.runner.work import Work
from speechfleet.worker.units.base import AnyUnit

logger = logging.getLogger(__name__)

_FULL_WAIT_SECONDS = 3
_UNAVAILABLE_SECONDS = 1
_STRAY_SECONDS = 3


class Executor:
    def __init__(self, app: FleetApp, worker: Identity) -> None:
        self._settings, self._worker = app.settings, worker
        self.services = services = ChildServices(app, worker)
        self._leases, self._selector, self._outcomes = services.leases, services.selector, services.outcomes
        self._presence = Presence(services.redis)
        self.agent = ResidencyAgent(services)
        self.commands = CommandHandler(services, self.agent)
        self._batch_sizes: dict[str, BatchSize] = {}
        self._active: ActiveJobs | None = None
        threading.Thread(target=self._drop_stray_leases, daemon=True).start()

    def handle(self, task: str, message: Context) -> None:
        """A message only wakes the worker. The record says whether its job still needs doing."""
        message.id = str(message.id)
        queue = read_queue_name(message.delivery_info.get("routing_key") or "")
        if (part := (message.headers or {}).get(keys.PART_HEADER)) is None:
            # A bare Celery producer sent it, so the job has no record yet.
            sent_to = queue or (REQUESTS[task].default_unit or "", "normal")
            spec = JobSpec.from_request(task, sent_to, message.args, message.kwargs, vars(message))
            Records(self.services.redis).adopt(
                message.id, spec, find_unit(spec.unit, self._worker.units) or sent_to[0]
            )
        unit = self._settings.units.get(find_unit(queue[0], self._worker.units) or "") if queue else None
        lease = self.services.new_lease(message.id, part or 0, load_limit(unit))
        if (claim := self._leases.claim(lease, message.properties.get("delivery_tag", ""))) is None:
            return
        try:
            self._run(claim, message.get(WAITED, 0))
        except BaseException as error:
            self._outcomes.flush()
            for lease in self._own_leases(self._leases):
                if lease.token not in self.services.background.tokens():
                    self._leases.give_up(lease)
            if not isinstance(error, Exception):
                raise
            # Recovery sends the jobs again. Raised, this would make Celery publish a failure beside an outcome.
            logger.error(
                "Job %s was interrupted by %s", message.id, job_error(claim, error).code, extra=about(claim)
            )
        finally:
            self._active = None
            self._outcomes.flush()
            self.agent.reporter.publish()

    def _run(self, first: Claim, waited: float) -> None:
        name = find_unit(first.record.unit, self._worker.units) or ""
        size = self._batch_sizes.get(name) or BatchSize(self._presence.batch_ceiling(self._worker.id, name))
        self._batch_sizes[name] = size
        self._active = active = ActiveJobs(self.services, name, size)
        if (work := active.add(first)) is None:
            return
        if not self._selector.begin(
            name, rank_of(first), self.agent.warm(), max(waited, first.record.queue_seconds)
        ):
            active.put_back(work)
            return
        try:
            self.agent.call(
                name, partial(self._leases.announce, first.lease), partial(self._run_unit, name, active)
            )
        except (Unavailable, NoRoom, LoadFailed, DeviceFault) as error:
            for work in [work for work in active.parts if work.suspect] or list(active.parts):
                claim = active.parts[work].claim
                if self._put_back(name, active, work, error):
                    logger.info(
                        "Job %s on %s is put back: %s",
                        claim.lease.job_id,
                        name,
                        type(error).__name__,
                        extra=about(claim),
                    )
                else:
                    active.end(work, error)
        finally:
            self._batch_sizes[name] = active.batch_size
        if active.batch_size.ceiling != size.ceiling:
            self._presence.keep_batch_ceiling(self._worker.id, name, active.batch_size.ceiling)
        active.put_back_all()

    def _run_unit(self, name: str, active: ActiveJobs, unit: AnyUnit) -> None:
        works = active.begin(unit, self._selector.ready(self.agent.warm()))
        most, usual = unit.batch_size, unit.piece_weight
        self.agent.reporter.batch_sizes[name] = lambda: max(1, active.batch_size.size(most, usual) // usual)
        try:
            runner.run(unit, works, active, self._settings.arbiter, self.services.threads)
        finally:
            active.release_unit()

    def _put_back(self, name: str, active: ActiveJobs, work: Work, error: Exception) -> bool:
        """Queue the job again, if a later try or another worker may do better."""
        claim = active.parts[work].claim
        if isinstance(error, Unavailable):
            self._selector.bar(name, _UNAVAILABLE_SECONDS)
            active.put_back(work, 0, f"waiting: {error.message}")
        elif isinstance(error, DeviceFault) and claim.tries < MAX_TRIES:
            # The job may be what broke the device, so this try counts.
            active.put_back(work, 0, "waiting: its worker's device failed.", refund=False)
        elif isinstance(error, NoRoom) and not error.hopeless:
            backoff = error.ran_out and not self.agent.is_crowded(name)
            if self._settings.units[name].when_full == "fail" or (
                backoff and claim.backoffs >= len(BACKOFF_SECONDS)
            ):
                return False
            seconds = BACKOFF_SECONDS[claim.backoffs] if backoff else _FULL_WAIT_SECONDS
            self._selector.bar(name, 0 if backoff else seconds)
            active.put_back(work, seconds, f"waiting for memory for {name}", backoff=backoff)
        else:
            return False
        return True

    def _own_leases(self, leases: Leases) -> list[Lease]:
        return [lease for lease in leases.of_worker(self._worker.id) if lease.pid == os.getpid()]

    def _drop_stray_leases(self) -> None:
        """Give up leases that this child has ended but Redis still shows, as after a failover that lost the last
        writes.
        """
        leases = Leases(connect(redis_url(self._settings), retries=1))
        unknown: set[str] = set()
        while True:
            time.sleep(_STRAY_SECONDS)
            before, unknown = unknown, set()
            with suppress(RedisError):
                own, active = self._own_leases(leases), self._active
                known = (active.tokens() if active else set()) | self.services.background.tokens()
                known |= self._outcomes.tokens()
                unknown = {lease.token for lease in own} - known
                # A lease must be unknown in two rounds, since each is unknown for a moment when it is taken or ended.
                for lease in own:
                    if lease.token in unknown & before:
                        leases.give_up(lease)
