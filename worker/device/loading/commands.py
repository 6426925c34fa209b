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
from speechfleet.worker.device.loading.loader import ResidencyAgent, Unavailable
from speechfleet.worker.device.services import ChildServices
from speechfleet.worker.residency import DeviceFault, LoadFailed, NoRoom

logger = logging.getLogger(__name__)


class CommandHandler:
    def __init__(self, services: ChildServices, agent: ResidencyAgent, dispatcher: Dispatcher) -> None:
        self._settings, self._worker, self._redis = services.settings, services.worker, services.redis
        self._agent, self._manager, self._reporter = agent, agent.manager, agent.reporter
        self._commands, self._loads = Commands(self._redis), Loads(self._redis)
        self._dispatcher = dispatcher

    def handle(self, command: WorkerCommand) -> None:
        if not self._commands.is_current(command):
            return
        unit = command.unit and find_unit(command.unit, self._worker.units)
        try:
            if command.action == Action.EVICT:
                self._evict_for_operator(command, unit)
            elif command.action == Action.REPLACE_CHILD:
                self._agent.needs_new_child |= self._reporter.is_idle_after_failed_load()
            elif unit and command.action == Action.LOAD_AHEAD:
                self._load_ahead(command, unit)
            elif unit:
                self._evict_for_sweep(command, unit)
        except DeviceFault:
            self._agent.give_up_on_device()
        self._reporter.refresh()
        self._commands.end(command)

    def _evict_for_operator(self, command: WorkerCommand, unit: str | None) -> None:
        self._dispatcher.drain()
        gone = self._manager.evict(unit) if unit or command.unit is None else []
        if command.pause_seconds:
            Presence(self._redis).pause(self._worker.id, command.pause_seconds)
        self._replace_child_if_empty()
        self._reporter.refresh()
        leaving = os.getpid() if self._agent.needs_new_child else None
        send_reply(
            self._redis, command.token, Evicted(worker_id=self._worker.id, units=gone, leaving_pid=leaving)
        )

    def _evict_for_sweep(self, command: WorkerCommand, unit: str) -> None:
        """The sweep decided on an older report, so the reason is checked again."""
        idle = command.action == Action.EVICT_IF_IDLE
        with self._reporter.lock:
            still_so = unit in (self._manager.overdue() if idle else self._manager.must_evict())
            # Its jobs may only have been waiting behind another unit's.
            still_so = still_so and not (idle and count_waiting(self._redis, [unit])[unit])
            if still_so and self._commands.begin_eviction(command):
                self._manager.evict(unit, reason="idle" if idle else "min_free_bytes")
                self._replace_child_if_empty()

    def _load_ahead(self, command: WorkerCommand, unit: str) -> None:
        # The lease ends first, since Celery redelivers the command if the load kills this child.
        self._commands.end(command)
        self._reporter.refresh()
        report = self._reporter.report
        if (
            unit not in self._manager.kept
            or unit in report.cannot_warm
            or report.fault
            or unit in self._agent.warm()
        ):
            return
        self._loads.back_off(self._worker.id, unit)
        try:
            with suppress(Unavailable), _ending_process_after(self._settings.units[unit].load_limit_seconds):
                self._manager.warm(unit)
        except (LoadFailed, NoRoom) as error:
            logger.warning("%s can't be loaded ahead: %s", unit, error.message)
        else:
            self._loads.end_backoff(self._worker.id, unit)

    def _replace_child_if_empty(self) -> None:
        """Only the end of the process frees a CUDA context and the imported libraries."""
        is_empty = not (self._manager.status() or self._dispatcher.tokens())
        self._agent.needs_new_child |= self._reporter.last_load_at is not None and is_empty


@contextmanager
def _ending_process_after(seconds: float) -> Iterator[None]:
    """Exit if the block takes too long. No lease's deadline covers a load ahead, and this timer needs no GIL."""
    if seconds:
        faulthandler.dump_traceback_later(seconds, exit=True, file=2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
