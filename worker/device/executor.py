"""What a worker's child does with a job's message: claim the job, borrow its unit, and run it with its riders."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from celery.app.task import Context

from speechfleet.contract.errors import FleetError
from speechfleet.contract.names import find_unit
from speechfleet.contract.requests import REQUESTS
from speechfleet.scheduler.app import FleetApp
from speechfleet.scheduler.logs import with_fields
from speechfleet.scheduler.policy.batch_size import BatchSize
from speechfleet.scheduler.routing import WAITED, read_queue_name
from speechfleet.store import keys
from speechfleet.store.fleet.presence import Identity, Presence
from speechfleet.store.jobs.leases import MAX_TRIES, Claim, Lease
from speechfleet.store.jobs.records import Records
from speechfleet.store.jobs.spec import JobSpec
from speechfleet.worker.device.dispatcher import Dispatcher
from speechfleet.worker.device.housekeeping import start_housekeeping
from speechfleet.worker.device.loading.commands import CommandHandler
from speechfleet.worker.device.loading.loader import ResidencyAgent, Unavailable
from speechfleet.worker.device.services import ChildServices
from speechfleet.worker.jobs.errors import Fault
from speechfleet.worker.jobs.messages import PartInfo
from speechfleet.worker.jobs.postponed import Postponed
from speechfleet.worker.jobs.retry_policy import BACKOFF_SECONDS
from speechfleet.worker.jobs.time_limits import load_limit
from speechfleet.worker.models.base import AnyModel
from speechfleet.worker.residency import DeviceFault, LoadFailed, NoRoom

logger = logging.getLogger(__name__)

_FULL_WAIT_SECONDS = 3
_UNAVAILABLE_SECONDS = 1


class Executor:
    def __init__(self, app: FleetApp, worker: Identity) -> None:
        self._settings, self._worker = app.settings, worker
        self.services = services = ChildServices(app, worker)
        self._leases, self._selector, self._presence = (
            services.leases,
            services.selector,
            Presence(services.redis),
        )
        self.dispatcher = Dispatcher(services)
        self.agent = ResidencyAgent(services, self.dispatcher)
        self.commands = CommandHandler(services, self.agent, self.dispatcher)
        self._batch_sizes: dict[str, BatchSize] = {}
        start_housekeeping(services, self.dispatcher)

    def handle(self, task: str, message: Context) -> None:
        """A message only wakes the worker. The record says whether its job still needs doing."""
        if claim := self._claim(task, message):
            unit = find_unit(claim.record.unit, self._worker.units) or ""
            with self._attending():
                if self.dispatcher.start(unit, claim):
                    self._run(unit, max(message.get(WAITED, 0), claim.record.queue_seconds), claim)

    def resume(self) -> None:
        """Run the parts that were away when their run ended, and now want their units."""
        with self._attending():
            for unit in dict.fromkeys(part.unit for part in self.dispatcher.parked()):
                self._run(unit, 0, None)

    @contextmanager
    def _attending(self) -> Iterator[None]:
        self.dispatcher.attend()
        try:
            yield
        except BaseException as error:
            logger.error("A run was interrupted by %s", type(error).__name__)
            self.dispatcher.stop([(part, Postponed(1, refund=False)) for part in self.dispatcher.parked()])
            # Any other error would make Celery publish a failure beside an outcome.
            if not isinstance(error, Exception):
                raise
        finally:
            self.dispatcher.rest()
            self.agent.reporter.publish()

    def _claim(self, task: str, message: Context) -> Claim | None:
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
        lease = Lease.new(self._worker.id, os.getpid(), load_limit(unit), message.id, part or 0)
        return self._leases.claim(lease, message.properties.get("delivery_tag", ""))

    def _run(self, unit: str, waited: float, first: Claim | None) -> None:
        """Serve the unit's parked parts. `first` is the one that Celery brought, which a peer may take instead."""
        if not (parts := self.dispatcher.parked(unit)):
            return
        rank = min(part.info.rank for part in parts)
        if not self._selector.begin(unit, rank, self.agent.warm(), waited, may_leave=first is not None):
            self.dispatcher.stop([(part, Postponed()) for part in parts])
            return
        if unit not in self._batch_sizes:
            self._batch_sizes[unit] = BatchSize(self._presence.batch_ceiling(self._worker.id, unit))
        ceiling = self._batch_sizes[unit].ceiling
        announce = partial(self._leases.announce, first.lease) if first else lambda *_: None
        try:
            if first is None:
                self._limit_to_load(unit)
            self.agent.call(unit, announce, partial(self._serve, unit))
        except (Unavailable, NoRoom, LoadFailed, DeviceFault) as error:
            parts = self.dispatcher.parked(unit)
            blamed = [part for part in parts if part.is_suspect] or parts
            ends = {part: self._after_failure(unit, part.info, error) for part in blamed}
            self.dispatcher.stop([(part, ends.get(part, Postponed())) for part in parts])
        if (learned := self._batch_sizes[unit].ceiling) != ceiling:
            self._presence.keep_batch_ceiling(self._worker.id, unit, learned)

    def _serve(self, unit: str, model: AnyModel) -> None:
        load_seconds = self._selector.ready(self.agent.warm())
        most, usual = model.batch_size, model.piece_weight
        self.agent.reporter.batch_sizes[unit] = lambda: max(
            1, self._batch_sizes[unit].size(most, usual) // usual
        )
        try:
            self.dispatcher.serve(unit, model, self.agent.device_of(unit), self._batch_sizes, load_seconds)
        except Exception:
            self._limit_to_load(unit)  # The unit may now be evicted, and loaded again.
            raise

    def _limit_to_load(self, unit: str) -> None:
        tokens = [part.info.token for part in self.dispatcher.parked(unit)]
        self._leases.limit(self._worker.id, tokens, load_limit(self._settings.units[unit]))

    def _after_failure(self, unit: str, part: PartInfo, error: FleetError) -> Exception:
        """What a part ends with when its unit can't run."""
        if not (postponed := self._postponement(unit, part, error)):
            return Fault.of(error)
        extra = with_fields(job_id=part.job_id, unit=unit)
        logger.info("Job %s on %s is put back: %s", part.job_id, unit, type(error).__name__, extra=extra)
        return postponed

    def _postponement(self, unit: str, part: PartInfo, error: FleetError) -> Postponed | None:
        """If a later try or another worker may do better."""
        if isinstance(error, Unavailable):
            self._selector.bar(unit, _UNAVAILABLE_SECONDS)
            return Postponed(0, f"waiting: {error.message}")
        if isinstance(error, DeviceFault) and part.tries < MAX_TRIES:
            # The job may be what broke the device, so this try counts.
            return Postponed(0, "waiting: its worker's device failed.", refund=False)
        if not isinstance(error, NoRoom) or error.hopeless or self._settings.units[unit].when_full == "fail":
            return None
        backoff = error.ran_out and not self.agent.is_crowded(unit)
        if backoff and part.backoffs >= len(BACKOFF_SECONDS):
            return None
        seconds = BACKOFF_SECONDS[part.backoffs] if backoff else _FULL_WAIT_SECONDS
        self._selector.bar(unit, 0 if backoff else seconds)
        return Postponed(seconds, f"waiting for memory for {unit}", backoff=backoff)
