"""Loading units for jobs: the residency manager, with the fleet's rules around each load."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from speechfleet.contract.errors import FleetError
from speechfleet.contract.status import ResidencyEvent
from speechfleet.store.fleet.loads import Loads
from speechfleet.store.fleet.metrics import note_event
from speechfleet.store.fleet.presence import Presence
from speechfleet.worker.device.dispatcher import Dispatcher
from speechfleet.worker.device.loading import unit_specs
from speechfleet.worker.device.loading.reporter import Reporter
from speechfleet.worker.device.placement.choice import machine_device
from speechfleet.worker.device.services import DeviceServices
from speechfleet.worker.models.base import Announce, AnyModel
from speechfleet.worker.models.loading import import_engine
from speechfleet.worker.residency import DeviceFault, Event, Probe, ResidencyManager

logger = logging.getLogger(__name__)

T = TypeVar("T")

_GPU_RETRY_SECONDS = 0.1
#: How long to wait for another worker's load on the same GPU. Waiting longer would delay this worker's warm units.
_MAX_GPU_WAIT_SECONDS = 5
#: A GPU is crowded when other programs leave this worker less than this fraction of its memory.
_CROWDED_BELOW_FRACTION = 0.85


class Unavailable(FleetError):
    """Raised when a worker can't load a unit for now, as during a pause. The job is put back, and loses no try."""


class UnitLoader:
    """Owns the residency manager. It holds loads back during a pause, and lets one worker at a time load on a GPU."""

    def __init__(self, services: DeviceServices, dispatcher: Dispatcher) -> None:
        self._settings, self._worker, self._redis = services.settings, services.worker, services.redis
        self._dispatcher = dispatcher
        self._presence, self._loads = Presence(self._redis), Loads(self._redis)
        device = self._presence.pin_device(self._worker.id, machine_device(self._settings.device))
        self._probe = unit_specs.probe_for(device)
        #: Reports a load's progress as the activity of the job that is waiting for it.
        self._announce: Announce = lambda *_: None
        self._specs = {
            name: unit_specs.unit_spec(
                self._settings,
                name,
                services.speakers,
                lambda activity, progress: self._announce(activity, progress),
                lambda: self.manager,
            )
            for name in self._worker.units
        }
        self.manager: ResidencyManager = ResidencyManager(
            self._specs,
            self._probe,
            unit_specs.limits_of(self._settings),
            sizes=unit_specs.FleetSizes(self._settings, self._loads),
            on_use=lambda _: self.reporter.publish(),
            on_event=self._on_event,
            load_guard=self._loading,
            inline=True,
        )
        self.reporter: Reporter = Reporter(services, dispatcher, self.manager, self._probe, device)
        #: Whether Celery should replace this process: its device has failed, or it has evicted its last unit.
        self.needs_new_child = False
        self.reporter.start()

    def call(self, name: str, announce: Announce, work: Callable[[AnyModel], T]) -> T:
        """Borrow the unit and return `work(model)`. Raises Unavailable, NoRoom, LoadFailed or DeviceFault."""
        fault = self.reporter.report.fault
        if fault or self.needs_new_child:
            raise Unavailable("unavailable", fault or "Its worker is restarting its device process.")
        self._announce = announce
        try:
            return self.manager.call(name, work)
        except DeviceFault:
            self.give_up_on_device()
            raise
        finally:
            self._announce = lambda *_: None

    def warm_units(self) -> list[str]:
        return [each.name for each in self.manager.status()]

    def device_of(self, name: str) -> str:
        """The device that a resident unit is loaded on."""
        return next(each.device for each in self.manager.status() if each.name == name)

    def is_crowded(self, name: str) -> bool:
        """Whether other programs use so much of the unit's GPU that waiting for them may help."""
        probe = self._specs[name].probe or self._probe
        memory = probe.memory()
        ours = sum(each.bytes for each in self.manager.status() if each.device == probe.name)
        return probe.name != "cpu" and memory.free + ours < _CROWDED_BELOW_FRACTION * memory.total

    def give_up_on_device(self) -> None:
        logger.error("The device failed, so the device process is replaced")
        self.needs_new_child = True

    @contextmanager
    def _loading(self, name: str, probe: Probe) -> Iterator[None]:
        if seconds := self._presence.paused_for(self._worker.id):
            raise Unavailable("unavailable", f"Its worker is paused, and loads nothing for {seconds:.0f} s.")
        began = time.monotonic()
        self.reporter.report.loading = name
        self.reporter.publish()
        import_engine(self._settings.units[name])
        try:
            with ExitStack() as stack:
                # Loads on one device take turns. On the CPU that matters only if `min_free_bytes` is to be kept free.
                if probe.name != "cpu" or unit_specs.limits_of(self._settings).min_free_bytes:
                    stack.enter_context(self._gpu_lease(unit_specs.probe_for(probe.name).identity))
                yield
        finally:
            self.reporter.last_load_at = time.monotonic()
            self.reporter.report.loading = None
            self._announce("", None)
            self._presence.note_delay(self._worker.id, f"loading {name}", time.monotonic() - began)

    @contextmanager
    def _gpu_lease(self, gpu: str) -> Iterator[None]:
        """Be the only worker that loads on this GPU, so that two loads can't both count on the same free memory."""
        holder = f"{self._worker.id}/{os.getpid()}"
        deadline = time.monotonic() + _MAX_GPU_WAIT_SECONDS
        while not self._loads.take_gpu(gpu, holder):
            if time.monotonic() > deadline:
                raise Unavailable("unavailable", "Another worker is loading on the same device.")
            self._announce("waiting for another worker's load", None)
            time.sleep(_GPU_RETRY_SECONDS)
        try:
            yield
        finally:
            self._loads.release_gpu(gpu, holder)

    def _on_event(self, event: Event) -> None:
        if event.reason == "closing":
            return  # Report nothing at shutdown: Redis may be gone, and waiting for it would delay the exit.
        if event.action == "evict":
            self._dispatcher.unload(event.unit)
        self._presence.count(self._worker.id, event.action)
        note_event(self._redis, ResidencyEvent(worker=self._worker.name, **vars(event)))
        self.reporter.publish()
