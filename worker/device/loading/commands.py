"""Carrying out the commands that the sweep or an operator sends to this worker: evict a unit, or load one ahead."""

import faulthandler
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from speechfleet.contract.names import find_unit
from speechfleet.scheduler.dispatch import count_waiting
from speechfleet.store.fleet.commands import Action, Commands, Evicted, WorkerCommand
from speechfleet.store.fleet.loads import Loads
from speechfleet.store.fleet.presence import Presence
from speechfleet.store.fleet.replies import send_reply
from speechfleet.worker.device.dispatcher import Dispatcher
from speechfleet.worker.device.loading.loader import Unavailable, UnitLoader
from speechfleet.worker.device.services import DeviceServices
from speechfleet.worker.residency import DeviceFault, LoadFailed, NoRoom

logger = logging.getLogger(__name__)


class CommandHandler:
    def __init__(self, services: DeviceServices, unit_loader: UnitLoader, dispatcher: Dispatcher) -> None:
        self._settings, self._worker, self._redis = services.settings, services.worker, services.redis
        self._unit_loader, self._manager, self._reporter = (
            unit_loader,
            unit_loader.manager,
            unit_loader.reporter,
        )
        self._commands, self._loads = Commands(self._redis), Loads(self._redis)
        self._dispatcher = dispatcher

    def handle(self, command: WorkerCommand) -> None:
        if not self._commands.is_current(command):
            return
        unit = find_unit(command.unit, self._worker.units) if command.unit else None
        try:
            if command.action == Action.EVICT:
                self._evict_for_operator(command, unit)
            elif command.action == Action.REPLACE_CHILD:
                self._unit_loader.needs_new_child |= self._reporter.is_idle_after_failed_load()
            elif unit and command.action == Action.LOAD_AHEAD:
                self._load_ahead(command, unit)
            elif unit:
                self._evict_for_sweep(command, unit)
        except DeviceFault:
            self._unit_loader.give_up_on_device()
        self._reporter.refresh()
        self._commands.end(command)

    def _evict_for_operator(self, command: WorkerCommand, unit: str | None) -> None:
        self._dispatcher.drain()
        # A command that names no unit evicts all. A unit that this worker doesn't serve evicts none.
        evicted = self._manager.evict(unit) if unit or command.unit is None else []
        if command.pause_seconds:
            Presence(self._redis).pause(self._worker.id, command.pause_seconds)
        self._replace_child_if_empty()
        self._reporter.refresh()
        leaving_pid = os.getpid() if self._unit_loader.needs_new_child else None
        reply = Evicted(worker_id=self._worker.id, units=evicted, leaving_pid=leaving_pid)
        send_reply(self._redis, command.token, reply)

    def _evict_for_sweep(self, command: WorkerCommand, unit: str) -> None:
        """Evict a unit if the sweep's reason still holds. The sweep decided from a report that may be out of date."""
        is_for_idleness = command.action == Action.EVICT_IF_IDLE
        with self._reporter.lock:
            if is_for_idleness:
                # Keep a unit that has queued jobs. It only looks idle because the device was busy with another unit.
                is_due = unit in self._manager.overdue() and not count_waiting(self._redis, [unit])[unit]
            else:
                is_due = unit in self._manager.must_evict()
            if is_due and self._commands.begin_eviction(command):
                self._manager.evict(unit, reason="idle" if is_for_idleness else "min_free_bytes")
                self._replace_child_if_empty()

    def _load_ahead(self, command: WorkerCommand, unit: str) -> None:
        # End the command before loading. If the load kills this process, Celery's redelivery then does nothing.
        self._commands.end(command)
        self._reporter.refresh()
        report = self._reporter.report
        if (
            unit not in self._manager.kept
            or unit in report.cannot_warm
            or report.fault
            or unit in self._unit_loader.warm_units()
        ):
            return
        # Start the backoff before loading, so that a load that crashes this process is not retried at once.
        self._loads.back_off(self._worker.id, unit)
        try:
            with suppress(Unavailable), _ending_process_after(self._settings.units[unit].load_limit_seconds):
                self._manager.warm(unit)
        except (LoadFailed, NoRoom) as error:
            logger.warning("%s can't be loaded ahead: %s", unit, error.message)
        else:
            self._loads.end_backoff(self._worker.id, unit)

    def _replace_child_if_empty(self) -> None:
        """If no unit or lease is left, ask for a new device process. Only exiting frees the CUDA context."""
        has_loaded = self._reporter.last_load_at is not None
        if has_loaded and not (self._manager.status() or self._dispatcher.lease_tokens()):
            self._unit_loader.needs_new_child = True


@contextmanager
def _ending_process_after(seconds: float) -> Iterator[None]:
    """Exit the process if the block takes too long, since a load that no job waits for has no lease to time it.

    faulthandler's timer fires even while a hung load holds the GIL.
    """
    if seconds:
        faulthandler.dump_traceback_later(seconds, exit=True, file=2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
