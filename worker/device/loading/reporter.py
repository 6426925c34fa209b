"""Publishing the device process's resident units and its device's memory, for the sweep and `status` to read."""

import logging
import os
import threading
import time
from collections.abc import Callable

from speechfleet.contract.names import fold
from speechfleet.contract.status import MemoryStatus, ResidentUnit
from speechfleet.scheduler.policy.pacing import report_seconds
from speechfleet.store.fleet.holds import held_units
from speechfleet.store.fleet.loads import Loads
from speechfleet.store.fleet.presence import Presence, Report
from speechfleet.worker.device.dispatcher import Dispatcher
from speechfleet.worker.device.loading.unit_specs import idle_seconds
from speechfleet.worker.device.services import DeviceServices
from speechfleet.worker.residency import DeviceFault, Probe, ResidencyManager

logger = logging.getLogger(__name__)


class Reporter:
    def __init__(
        self,
        services: DeviceServices,
        dispatcher: Dispatcher,
        manager: ResidencyManager,
        probe: Probe,
        device: str,
    ) -> None:
        self._services, self._worker, self._manager, self._probe = services, services.worker, manager, probe
        self._dispatcher = dispatcher
        self._worker_count = 1
        self._presence, self._loads = Presence(services.redis), Loads(services.redis)
        self.report = Report(pid=os.getpid(), device=device)
        #: Held from reading the manager until writing to Redis, so that an older report never overwrites a newer one.
        self.lock = threading.RLock()
        #: For each unit that has run, a function that returns its next batch's size.
        self.batch_sizes: dict[str, Callable[[], int]] = {}
        #: When the last load ended, in success or failure.
        self.last_load_at: float | None = None

    def start(self) -> None:
        self.refresh()
        threading.Thread(target=self._keep_refreshing, daemon=True).start()

    def is_idle_after_failed_load(self) -> bool:
        """Whether this process is idle with no unit after a failed load, whose leftover memory only an exit frees."""
        if self.last_load_at is None or self.report.loading or self._manager.status():
            return False
        if self._dispatcher.lease_tokens():
            return False
        return 0 < self._services.settings.residency.idle_seconds <= time.monotonic() - self.last_load_at

    def refresh(self) -> None:
        """Read the device's memory and the holds, and publish. Those reads are too slow to do for every job."""
        self._services.speakers.drop_stale()
        manager, report = self._manager, self.report
        held = held_units(self._services.redis)
        manager.kept = [
            name for name in self._worker.units if name in self._worker.min_warm or fold(name) in held
        ]
        with self.lock:
            try:
                memory = self._probe.memory()
                report.memory = MemoryStatus(
                    used=memory.total - memory.free, free=memory.free, total=memory.total
                )
                warm = {each.name for each in manager.status()}
                report.cannot_warm = [
                    name for name in manager.kept if name not in warm and not self._can_warm(name)
                ]
                report.needs_new_child = self.is_idle_after_failed_load()
                report.must_evict = manager.must_evict()
            except DeviceFault as fault:
                if not report.fault:
                    logger.error("This worker takes no jobs: %s", fault.message)
                report.fault, report.memory = fault.message, None
            self.publish()

    def publish(self) -> None:
        services, report = self._services, self.report
        with self.lock:
            report.resident = [
                ResidentUnit(
                    unit=each.name,
                    bytes=each.bytes,
                    idle_for=each.idle_for,
                    device=each.device,
                    busy=each.borrowed,
                    pinned=each.pinned,
                    kept=each.kept,
                    idle_seconds=idle_seconds(services.settings, each.name),
                    batch_size=self.batch_sizes[each.name]() if each.name in self.batch_sizes else None,
                )
                for each in self._manager.status()
            ]
            report.arbiter_state = services.selector.arbiter_state
            report.queue_reason = services.selector.reason
            report.speaker_cache = services.speakers.cache.status()
            self._worker_count = self._presence.report(self._worker.id, report)

    def _can_warm(self, unit: str) -> bool:
        return not self._loads.is_backing_off(self._worker.id, unit) and self._manager.can_warm(unit)

    def _keep_refreshing(self) -> None:
        while True:
            time.sleep(report_seconds(self._worker_count))
            try:
                self.refresh()
            except Exception as error:
                logger.warning("The report failed, and will be tried again: %r", error)
