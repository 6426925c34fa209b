"""What the device process does with a job's message: claim the job, load its unit, and run it with its riders."""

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
from speechfleet.scheduler.routing import QUEUE_WAIT_KEY, read_queue_name
from speechfleet.store import keys
from speechfleet.store.fleet.presence import Identity, Presence
from speechfleet.store.jobs.leases import MAX_TRIES, Claim, Lease
from speechfleet.store.jobs.records import Records
from speechfleet.store.jobs.spec import JobSpec
from speechfleet.worker.device.dispatcher import Dispatcher
from speechfleet.worker.device.housekeeping import start_housekeeping
from speechfleet.worker.device.loading.commands import CommandHandler
from speechfleet.worker.device.loading.loader import Unavailable, UnitLoader
from speechfleet.worker.device.services import DeviceServices
from speechfleet.worker.jobs.errors import PartError
from speechfleet.worker.jobs.messages import PartInfo
from speechfleet.worker.jobs.postponed import Postponed
from speechfleet.worker.jobs.retry_policy import BACKOFF_SECONDS
from speechfleet.worker.jobs.time_limits import load_limit
from speechfleet.worker.models.base import AnyModel
from speechfleet.worker.residency import DeviceFault, LoadFailed, NoRoom

logger = logging.getLogger(__name__)

#: How long a job waits before its next try, when its unit has no room on the device.
_NO_ROOM_DELAY_SECONDS = 3
#: How long a worker that can't load a unit for now leaves that unit's jobs to other workers.
_UNAVAILABLE_SECONDS = 1


class TaskExecutor:
    """The device process's top-level object. Its Celery tasks call `run_job`, `resume` and `commands`."""

    def __init__(self, app: FleetApp, worker: Identity) -> None:
        self._settings, self._worker = app.settings, worker
        self.services = services = DeviceServices(app, worker)
        self._leases, self._selector = services.leases, services.selector
        self._presence = Presence(services.redis)
        self.dispatcher = Dispatcher(services)
        self.unit_loader = UnitLoader(services, self.dispatcher)
        self.commands = CommandHandler(services, self.unit_loader, self.dispatcher)
        self._batch_sizes: dict[str, BatchSize] = {}
        start_housekeeping(services, self.dispatcher)

    def run_job(self, task: str, message: Context) -> None:
        """Claim and run the job that a message names, unless the job's record shows that it needs no more work."""
        if claim := self._claim(task, message):
            unit = find_unit(claim.record.unit, self._worker.units) or ""
            with self._in_task():
                if self.dispatcher.start(unit, claim):
                    self._run(unit, max(message.get(QUEUE_WAIT_KEY, 0), claim.record.queue_seconds), claim)

    def resume(self) -> None:
        """Run the parts that were detached when their run ended, and now need their units."""
        with self._in_task():
            for unit in dict.fromkeys(part.unit for part in self.dispatcher.parked()):
                self._run(unit, 0, None)

    @contextmanager
    def _in_task(self) -> Iterator[None]:
        self.dispatcher.begin_task()
        try:
            yield
        except BaseException as error:
            logger.error("A run was interrupted by %s", type(error).__name__)
            self.dispatcher.stop([(part, Postponed(1, refund=False)) for part in self.dispatcher.parked()])
            # Swallow an ordinary exception, or Celery would publish a failure for a job that will run again.
            if not isinstance(error, Exception):
                raise
        finally:
            self.dispatcher.end_task()
            self.unit_loader.reporter.publish()

    def _claim(self, task: str, message: Context) -> Claim | None:
        message.id = str(message.id)
        queue = read_queue_name(message.delivery_info.get("routing_key") or "")
        part = (message.headers or {}).get(keys.PART_HEADER)
        if part is None:
            # A bare Celery producer sent the message, so the job has no record yet.
            sent_to = queue or (REQUESTS[task].default_unit or "", "normal")
            spec = JobSpec.from_request(task, sent_to, message.args, message.kwargs, vars(message))
            Records(self.services.redis).adopt(
                message.id, spec, find_unit(spec.unit, self._worker.units) or sent_to[0]
            )
        unit = find_unit(queue[0], self._worker.units) if queue else None
        time_limit = load_limit(self._settings.units.get(unit or ""))
        lease = Lease.new(self._worker.id, os.getpid(), time_limit, message.id, part or 0)
        return self._leases.claim(lease, message.properties.get("delivery_tag", ""))

    def _run(self, unit: str, waited: float, delivered: Claim | None) -> None:
        """Load the unit, and run its parked parts. `delivered` is the part that Celery brought, if there is one."""
        parts = self.dispatcher.parked(unit)
        if not parts:
            return
        rank = min(part.info.rank for part in parts)
        warm = self.unit_loader.warm_units()
        if not self._selector.begin_run(unit, rank, warm, waited, may_leave_to_peer=delivered is not None):
            self.dispatcher.stop([(part, Postponed()) for part in parts])
            return
        if unit not in self._batch_sizes:
            self._batch_sizes[unit] = BatchSize(self._presence.batch_ceiling(self._worker.id, unit))
        old_ceiling = self._batch_sizes[unit].ceiling
        announce = partial(self._leases.announce, delivered.lease) if delivered else lambda *_: None
        try:
            if delivered is None:
                self._start_load_limit(unit)
            self.unit_loader.call(unit, announce, partial(self._serve, unit))
        except (Unavailable, NoRoom, LoadFailed, DeviceFault) as error:
            self._stop_parked(unit, error)
        ceiling = self._batch_sizes[unit].ceiling
        if ceiling != old_ceiling:
            self._presence.save_batch_ceiling(self._worker.id, unit, ceiling)

    def _serve(self, unit: str, model: AnyModel) -> None:
        load_seconds = self._selector.note_loaded(self.unit_loader.warm_units())
        # Copy these out of the model. The reporter keeps the closure below, which must not keep an evicted model alive.
        max_weight, piece_weight = model.batch_size, model.piece_weight

        def pieces_per_batch() -> int:
            return max(1, self._batch_sizes[unit].size(max_weight, piece_weight) // piece_weight)

        self.unit_loader.reporter.batch_sizes[unit] = pieces_per_batch
        try:
            self.dispatcher.serve(
                unit, model, self.unit_loader.device_of(unit), self._batch_sizes, load_seconds
            )
        except Exception:
            # After out-of-memory the manager may reload the unit, so the parts go under the time limit for a load.
            self._start_load_limit(unit)
            raise

    def _start_load_limit(self, unit: str) -> None:
        """Put the unit's parked parts under the time limit for a load, in place of that for running."""
        tokens = [part.info.token for part in self.dispatcher.parked(unit)]
        self._leases.limit(self._worker.id, tokens, load_limit(self._settings.units[unit]))

    def _stop_parked(self, unit: str, error: FleetError) -> None:
        """Fail or postpone the parked parts of a unit that can't run.

        If the error came from one batch, only that batch's parts are blamed, and the others are put back at no cost.
        """
        parts = self.dispatcher.parked(unit)
        suspects = [part for part in parts if part.is_suspect] or parts
        errors = {part: self._error_for_part(unit, part.info, error) for part in suspects}
        self.dispatcher.stop([(part, errors.get(part, Postponed())) for part in parts])

    def _error_for_part(self, unit: str, part: PartInfo, error: FleetError) -> Exception:
        postponed = self._postponement(unit, part, error)
        if not postponed:
            return PartError.of(error)
        extra = with_fields(job_id=part.job_id, unit=unit)
        logger.info("Job %s on %s is put back: %s", part.job_id, unit, type(error).__name__, extra=extra)
        return postponed

    def _postponement(self, unit: str, part: PartInfo, error: FleetError) -> Postponed | None:
        """How to put the part back, or None if neither a later try nor another worker would do better."""
        if isinstance(error, Unavailable):
            self._selector.skip_unit(unit, _UNAVAILABLE_SECONDS)
            return Postponed(0, f"waiting: {error.message}")
        if isinstance(error, DeviceFault) and part.tries < MAX_TRIES:
            # The job may be what broke the device, so this try counts towards `MAX_TRIES`.
            return Postponed(0, "waiting: its worker's device failed.", refund=False)
        if (
            not isinstance(error, NoRoom)
            or error.can_never_fit
            or self._settings.units[unit].when_full == "fail"
        ):
            return None
        activity = f"waiting for memory for {unit}"
        if not error.allocation_failed or self.unit_loader.is_crowded(unit):
            # Other units or programs hold the memory, so the job waits for as long as that takes.
            self._selector.skip_unit(unit, _NO_ROOM_DELAY_SECONDS)
            return Postponed(_NO_ROOM_DELAY_SECONDS, activity)
        # Out-of-memory on a device with no other users will probably recur, so the job gets only a few more tries.
        if part.backoffs >= len(BACKOFF_SECONDS):
            return None
        self._selector.skip_unit(unit, 0)
        return Postponed(BACKOFF_SECONDS[part.backoffs], activity, backoff=True)
