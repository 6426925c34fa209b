"""A child's residency manager, tied to the fleet: it reports what is resident, and carries out orders."""

import faulthandler
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TypeVar

from speechfleet.contract.errors import FleetError
from speechfleet.contract.names import find_unit, fold
from speechfleet.contract.settings import Settings
from speechfleet.contract.status import MemoryStatus, ResidencyEvent, ResidentUnit, Stages
from speechfleet.scheduler.dispatch import count_waiting
from speechfleet.store.connection import Redis
from speechfleet.store.presence import Identity, Presence, Report
from speechfleet.store.totals import note_event
from speechfleet.store.warmth import Evicted, Warmth, WorkerOrder
from speechfleet.worker import catalogue
from speechfleet.worker.devices.placement import machine_device
from speechfleet.worker.intake import Intake
from speechfleet.worker.residency import DeviceFault, Event, LoadFailed, NoRoom, Probe, ResidencyManager
from speechfleet.worker.speakers.sharing import Speakers
from speechfleet.worker.units import import_engine
from speechfleet.worker.units.base import Announce, AnyUnit

logger = logging.getLogger(__name__)

T = TypeVar("T")

_REPORT_SECONDS = 1
_CARD_RETRY_SECONDS = 0.1
#: After this, the job goes back, so that a neighbour's long load doesn't hold up the units that are warm here.
_CARD_WAIT_SECONDS = 5
#: Below this share of a card free, other programs may be why a unit ran out of memory.
_ROOMY_SHARE = 0.85


class Unavailable(FleetError):
    """This worker can't take the job now, through no fault of the job's."""


class Steward:
    def __init__(
        self, settings: Settings, worker: Identity, redis: Redis, intake: Intake, speakers: Speakers
    ) -> None:
        self._speakers = speakers
        self._redis = redis
        self._intake = intake
        #: What tells the next batch's size, for each unit that has run.
        self.batch_sizes: dict[str, Callable[[], int]] = {}
        self._settings = settings
        self._worker = worker
        self._presence, self._warmth = Presence(redis), Warmth(redis)
        device = self._presence.settle_device(worker.id, machine_device(settings.device))
        self._probe = catalogue.probe_for(device)
        self._announce: Announce = lambda *_: None
        self._specs = {
            name: catalogue.unit_spec(settings, name, lambda *news: self._announce(*news), self._make_room)
            for name in worker.units
        }
        self._manager = ResidencyManager(
            self._specs,
            self._probe,
            catalogue.limits_of(settings),
            sizes=catalogue.FleetSizes(settings, self._warmth),
            on_use=lambda _: self.publish(),
            on_event=self._count,
            load_guard=self._loading,
            inline=True,
        )
        self._report = Report(pid=os.getpid(), device=device)
        # Held from reading the manager to writing Redis, so that no older report lands on a newer one.
        self._publishing = threading.RLock()
        #: When the last load ended, well or not.
        self._tried_at: float | None = None
        #: This process should end: it is empty and holds only the libraries' memory, or its device has failed.
        self.spent = False
        self._survey()
        self._presence.show_stages(worker.id, Stages())
        threading.Thread(target=self._keep_reporting, daemon=True).start()

    def call(self, name: str, announce: Announce, work: Callable[[AnyUnit], T]) -> T:
        """`work(unit)`. Raises Unavailable, NoRoom, LoadFailed or DeviceFault."""
        if self._report.fault or self.spent:
            raise Unavailable("unavailable", self._report.fault or "Its worker is starting a new child.")
        self._announce = announce
        try:
            return self._manager.call(name, work)
        except DeviceFault:
            self._give_up_on_device()
            raise
        finally:
            self._announce = lambda *_: None

    def warm(self) -> list[str]:
        return [each.name for each in self._manager.status()]

    def is_crowded(self, name: str) -> bool:
        """Whether other programs hold so much of the unit's card that waiting for them may help."""
        probe = self._specs[name].probe or self._probe
        memory = probe.memory()
        ours = sum(each.bytes for each in self._manager.status() if each.device == probe.name)
        return probe.name != "cpu" and memory.free + ours < _ROOMY_SHARE * memory.total

    def obey(self, order: WorkerOrder) -> None:
        if not self._warmth.is_current(order):
            return
        unit = order.unit and find_unit(order.unit, self._worker.units)
        try:
            if order.action == "evict":
                self._hand_over(order, unit)
            elif order.action == "hollow":
                self.spent |= self._is_hollow()
            elif unit and order.action == "warm":
                self._warm(order, unit)
            elif unit:
                self._evict_unwanted(order, unit)
        except DeviceFault:
            self._give_up_on_device()
        self._survey()
        self._warmth.end_order(order)

    def close(self) -> None:
        self._manager.close()

    def _make_room(self, probe: Probe) -> None:
        for each in self._manager.status():
            if each.device == probe.name and not each.pinned:
                self._manager.evict(each.name, reason="out of memory")
        probe.release()

    def _hand_over(self, order: WorkerOrder, unit: str | None) -> None:
        gone = self._manager.evict(unit) if unit or order.unit is None else []
        if order.pause_seconds:
            self._presence.pause(self._worker.id, order.pause_seconds)
        self._retire_if_empty()
        self._survey()
        leaving = os.getpid() if self.spent else None
        self._warmth.reply(order, Evicted(worker_id=self._worker.id, units=gone, leaving_pid=leaving))

    def _warm(self, order: WorkerOrder, unit: str) -> None:
        # First, since Celery brings the order back if the load kills this child.
        self._warmth.end_order(order)
        self._survey()
        report = self._report
        if (
            unit not in self._manager.kept
            or unit in report.cannot_warm
            or report.fault
            or unit in self.warm()
        ):
            return
        self._warmth.back_off(self._worker.id, unit)
        try:
            with suppress(Unavailable), _ending_process_after(self._settings.units[unit].load_limit_seconds):
                self._manager.warm(unit)
        except (LoadFailed, NoRoom) as error:
            logger.warning("%s can't be loaded ahead: %s", unit, error.message)
        else:
            self._warmth.end_backoff(self._worker.id, unit)

    def _can_warm(self, unit: str) -> bool:
        return not self._warmth.is_backing_off(self._worker.id, unit) and self._manager.can_warm(unit)

    def _is_hollow(self) -> bool:
        if self._tried_at is None or self._report.loading or self._manager.status():
            return False
        return 0 < self._settings.residency.idle_seconds <= time.monotonic() - self._tried_at

    def _evict_unwanted(self, order: WorkerOrder, unit: str) -> None:
        idle = order.action == "idle"
        with self._publishing:
            still_so = unit in (self._manager.overdue() if idle else self._manager.squeezed())
            # Its jobs may only have been waiting behind another unit's.
            still_so = still_so and not (idle and count_waiting(self._redis, [unit])[unit])
            if still_so and self._warmth.begin_eviction(order):
                self._manager.evict(unit, reason="idle" if idle else "min_free_bytes")
                self._retire_if_empty()

    def _retire_if_empty(self) -> None:
        self.spent |= self._tried_at is not None and not self._manager.status()

    def _give_up_on_device(self) -> None:
        logger.error("The device failed, so this child is replaced")
        self.spent = True

    @contextmanager
    def _loading(self, name: str, probe: Probe) -> Iterator[None]:
        if seconds := self._presence.paused_for(self._worker.id):
            raise Unavailable("unavailable", f"Its worker has handed its device over for {seconds:.0f} s.")
        self._report.loading = name
        self.publish()
        import_engine(self._settings.units[name])
        try:
            with ExitStack() as stack:
                # Workers on one host only count its free bytes if they are told to.
                if probe.name != "cpu" or catalogue.limits_of(self._settings).min_free_bytes:
                    stack.enter_context(self._card(catalogue.probe_for(probe.name).identity))
                yield
        finally:
            self._tried_at = time.monotonic()
            self._report.loading = None
            self._announce("", None)

    @contextmanager
    def _card(self, card: str) -> Iterator[None]:
        holder = f"{self._worker.id}/{os.getpid()}"
        deadline = time.monotonic() + _CARD_WAIT_SECONDS
        while not self._warmth.take_card(card, holder):
            if time.monotonic() > deadline:
                raise Unavailable("unavailable", "Another worker is loading on the same device.")
            self._announce("waiting for another worker's load", None)
            time.sleep(_CARD_RETRY_SECONDS)
        try:
            yield
        finally:
            self._warmth.release_card(card, holder)

    def _count(self, event: Event) -> None:
        if event.reason == "closing":
            return  # Redis may be gone, and must not hold up the exit.
        self._presence.count(self._worker.id, event.action)
        note_event(self._redis, ResidencyEvent(worker=self._worker.name, **vars(event)))
        self.publish()

    def _keep_reporting(self) -> None:
        while True:
            time.sleep(_REPORT_SECONDS)
            try:
                self._survey()
            except Exception as error:
                logger.warning("The report failed, and will be tried again: %r", error)

    def _survey(self) -> None:
        """Look at the device and the holds, which is too slow to do for every job, and publish."""
        self._speakers.tidy()
        held = self._warmth.held_units()
        manager, report = self._manager, self._report
        manager.kept = [
            name for name in self._worker.units if name in self._worker.min_warm or fold(name) in held
        ]
        with self._publishing:
            try:
                memory = self._probe.memory()
                report.memory = MemoryStatus(
                    used=memory.total - memory.free, free=memory.free, total=memory.total
                )
                cold = [name for name in manager.kept if name not in self.warm()]
                report.cannot_warm = [name for name in cold if not self._can_warm(name)]
                report.hollow = self._is_hollow()
                report.squeezed = manager.squeezed()
            except DeviceFault as fault:
                if not report.fault:
                    logger.error("This worker takes no jobs: %s", fault.message)
                report.fault, report.memory = fault.message, None
            self.publish()

    def publish(self) -> None:
        with self._publishing:
            self._report.resident = [
                ResidentUnit(
                    unit=each.name,
                    bytes=each.bytes,
                    idle_for=each.idle_for,
                    device=each.device,
                    busy=each.borrowed,
                    pinned=each.pinned,
                    kept=each.kept,
                    idle_seconds=self._specs[each.name].idle_seconds,
                    batch_size=size() if (size := self.batch_sizes.get(each.name)) else None,
                )
                for each in self._manager.status()
            ]
            self._report.rota, self._report.queue_reason = self._intake.rota, self._intake.reason
            self._report.speaker_cache = self._speakers.cache.status()
            self._presence.report(self._worker.id, self._report)


@contextmanager
def _ending_process_after(seconds: float) -> Iterator[None]:
    """A load ahead has no lease, whose deadline the parent would watch. This timer needs no interpreter."""
    if seconds:
        faulthandler.dump_traceback_later(seconds, exit=True, file=2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
