"""A job's way through a worker's child: record, lease, run, commit, publish."""

import logging
import os
import time
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from celery.app.task import Context

from speechfleet.contract.errors import FleetError
from speechfleet.contract.names import find_unit, suggest
from speechfleet.contract.requests import REQUESTS, TranscribeRequest
from speechfleet.contract.results import Result
from speechfleet.contract.status import ENDED, JobError
from speechfleet.scheduler.app import FleetApp
from speechfleet.scheduler.dispatch import PART_HEADER, wake
from speechfleet.scheduler.routing import read_queue_name
from speechfleet.scheduler.sweep import sweep
from speechfleet.store.connection import FOR_EVER, connect, redis_url
from speechfleet.store.directory import read_directory
from speechfleet.store.leases import MAX_TRIES, Lease, Leases
from speechfleet.store.presence import Identity
from speechfleet.store.records import Order, Record, Records
from speechfleet.store.storage import Uploads
from speechfleet.worker import runner
from speechfleet.worker.failures import job_error, needing_extra
from speechfleet.worker.inputs import open_input
from speechfleet.worker.outcomes import ENVELOPE, Outcomes
from speechfleet.worker.residency import DeviceFault, NoRoom
from speechfleet.worker.source import Source
from speechfleet.worker.steward import Steward, Unavailable
from speechfleet.worker.units.base import Output, Unit

logger = logging.getLogger(__name__)

_FULL_WAIT_SECONDS = 3
#: The waits after running out of memory with nobody else to blame. After the last, the unit can never fit.
_STRIKE_WAITS = (1, 2, 4, 8, 15)


class Executor:
    def __init__(self, app: FleetApp, worker: Identity) -> None:
        self._app = app
        self._settings = app.settings
        self._worker = worker
        # Work that is done is worth waiting out any outage for.
        self._redis = connect(redis_url(app.settings), FOR_EVER)
        self._records = Records(self._redis)
        self._leases = Leases(self._redis)
        self._outcomes = Outcomes(app, worker.hostname)
        self.steward = Steward(app.settings, worker, self._redis)

    def handle(self, task: str, message: Context) -> None:
        """Do what a message wakes us for, if that still needs doing and nobody else is at it."""
        part = (message.headers or {}).get(PART_HEADER)
        if part is None and not self._accept(task, message):
            return
        lease = Lease(
            job_id=message.id,
            part=part or 0,
            token=uuid.uuid4().hex,
            worker_id=self._worker.id,
            pid=os.getpid(),
        )
        record = self._leases.claim(lease, self._worker.name)
        if isinstance(record, str):
            return
        try:
            if record.info.state in ENDED or self._run(lease, record):
                self._publish(lease)
        except BaseException as error:
            self._leases.give_up(lease)
            if not isinstance(error, Exception):
                raise
            # Recovery sends the job again. Raised, this would make Celery publish a failure beside its outcome.
            logger.error("Job %s was interrupted by %s", lease.job_id, job_error(lease.job_id, error).code)

    def sweep(self) -> None:
        sweep(self._app, self._redis)

    def _accept(self, task: str, message: Context) -> bool:
        """Give a bare producer's job its record. False if it names another worker's unit, and was sent there."""
        queue_unit, priority = read_queue_name(message.delivery_info.get("routing_key") or "") or (
            "",
            "normal",
        )
        named = message.kwargs.get("unit")
        unit = named if named and isinstance(named, str) else queue_unit or REQUESTS[task].default_unit or ""
        served = find_unit(unit, self._worker.units)
        elsewhere = None if served else find_unit(unit, read_directory(self._redis, self._settings).units)
        order = Order(
            task=task,
            unit=served or elsewhere or unit[:64],
            priority=priority,
            fields=message.kwargs,
            previous=list(message.args),
            envelope={name: value for name in ENVELOPE if (value := message.get(name)) is not None},
        )
        self._records.create(message.id, order)
        if elsewhere:
            wake(self._app, message.id, order)
        return not elsewhere

    def _run(self, lease: Lease, record: Record) -> bool:
        """Run the job and commit its outcome. False if it was handed back, or another worker has taken it over."""
        ending: Result | JobError
        try:
            ending = self._attempt(lease, record.order)
        except Exception as error:
            if self._hand_back(lease, record, error):
                logger.info(
                    "Job %s on %s is handed back: %s", lease.job_id, record.order.unit, type(error).__name__
                )
                return False
            ending = job_error(lease.job_id, error)
        if self._leases.commit(lease, ending) is None:
            logger.warning(
                "Job %s was taken over by another worker, so this outcome is dropped", lease.job_id
            )
            self._leases.give_up(lease)
            return False
        return True

    def _hand_back(self, lease: Lease, record: Record, error: Exception) -> bool:
        """Queue the job again, if a later try or another worker may do better."""
        hand_back = partial(self._leases.hand_back, lease)
        if isinstance(error, Unavailable):
            hand_back(0, f"waiting: {error.message}", refund=True)
        elif isinstance(error, DeviceFault) and record.info.tries < MAX_TRIES:
            # The job may be what broke the device, so this try counts.
            hand_back(0, "waiting: its worker's device failed.", refund=False)
        elif isinstance(error, NoRoom) and not error.hopeless:
            unit = find_unit(record.order.unit, self._worker.units) or ""
            strike = error.ran_out and not self.steward.is_crowded(unit)
            if self._settings.units[unit].when_full == "fail" or (
                strike and record.strikes >= len(_STRIKE_WAITS)
            ):
                return False
            seconds = _STRIKE_WAITS[record.strikes] if strike else _FULL_WAIT_SECONDS
            hand_back(seconds, f"waiting for memory for {unit}", refund=True, strike=strike)
        else:
            return False
        return True

    def _attempt(self, lease: Lease, order: Order) -> Result:
        request = REQUESTS[order.task].parse(order.fields, order.previous)
        units = self._settings.units
        name = find_unit(order.unit, self._worker.units)
        if name is None:
            raise FleetError("unknown_unit", f"There is no unit {order.unit!r}{suggest(order.unit, units)}")
        request.check_kind(name, units[name].kind)
        with ExitStack() as stack:
            source = self._open(stack, request.audio) if isinstance(request, TranscribeRequest) else None
            work = runner.Work(request, source, partial(self._report, lease))
            return self.steward.call(
                name, partial(self._leases.announce, lease), partial(self._work, lease, work)
            )

    def _work(self, lease: Lease, work: runner.Work, unit: Unit[Any, Any, Any]) -> Result:
        if limit := unit.time_limit:
            self._leases.update(
                lease.model_copy(update={"deadline": time.monotonic() + limit, "time_limit": limit})
            )
        ((_, outcome),) = runner.run(unit, [work])
        if limit:
            self._leases.update(lease)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _open(self, stack: ExitStack, audio: str) -> Source:
        """Bad audio is refused here, before a model is loaded or downloaded for it."""
        with needing_extra():
            from speechfleet.worker.audio.container import measure

        source = stack.enter_context(open_input(audio, [*self._settings.input_roots, self._settings.storage]))
        return replace(source, seconds=measure(source))

    def _report(self, lease: Lease, first: int, outputs: Sequence[Output[Any]]) -> bool:
        return self._leases.report(
            lease, outputs[-1].progress, first, [output.segments for output in outputs]
        )

    def _publish(self, lease: Lease) -> None:
        record: Record | None = self._records.get(lease.job_id)
        if record is None:
            self._leases.give_up(lease)
            return
        job, upload = record.info, record.order.upload
        if upload and job.state == "succeeded":
            Uploads(self._redis).delete(upload)
            upload = None
        self._outcomes.publish(job, record.order.envelope)
        self._leases.release(lease, self._settings.retention.job_seconds, upload)
        logger.info(
            "Job %s on %s %s%s", job.id, job.unit, job.state, f": {job.error.code}" if job.error else ""
        )
