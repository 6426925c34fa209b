"""The residency manager: it loads units when they are borrowed, and unloads them when the policy says."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol, TypeVar

from speechfleet.contract.errors import FleetError
from speechfleet.contract.transient import is_disk_full, is_transient
from speechfleet.worker.residency import policy
from speechfleet.worker.residency.events import Event, log_event
from speechfleet.worker.residency.faults import (
    DeviceFault,
    NoRoom,
    OutOfMemory,
    attempt,
    describe,
    is_sticky,
)
from speechfleet.worker.residency.load_retries import LoadBackoff, Remeasuring
from speechfleet.worker.residency.policy import EvictionPlan, Limits, MemoryBudget, Resident
from speechfleet.worker.residency.probes import HostProbe, Probe

logger = logging.getLogger(__name__)

T = TypeVar("T")

#: Loading ahead evicts only units that have been idle for this long, so that it displaces none that jobs are using.
_MIN_IDLE_SECONDS = 5
#: How many extra models, such as further voices, a unit keeps loaded.
_MAX_EXTRAS = 2


@dataclass(frozen=True)
class UnitSpec:
    """How to load a unit, and when to evict it."""

    #: Loads and returns the model. If the model has a `close()`, unloading calls it.
    load: Callable[[], Any]
    #: How long the unit may be idle before `evict_idle` unloads it. Zero means never.
    idle_seconds: float = 180
    pin: bool = False
    #: The probe of the unit's device, if that is not the manager's own device.
    probe: Probe | None = None
    #: How to load the unit elsewhere when its device has no room.
    fallback: "UnitSpec | None" = None


class UnitSizes(Protocol):
    """The bytes that each unit took at its last load, by the unit's name and the device's. A dict will do."""

    def get(self, key: tuple[str, str], /) -> int | None: ...

    def __setitem__(self, key: tuple[str, str], size: int, /) -> None: ...


@dataclass
class _LoadedUnit:
    model: Any
    probe: Probe
    bytes: int
    used_at: float
    borrowers: int = 0
    #: The unit's extra models with their bytes, the most recently used last.
    extras: Mapping[str, tuple[Any, int]] = field(default_factory=dict)

    @property
    def total_bytes(self) -> int:
        return self.bytes + sum(size for _, size in self.extras.values())


class ResidencyManager:
    """A thread-safe cache of loaded models. Loads and unloads run on one thread, and never block a warm unit's users.

    The manager starts that thread itself. With `inline` it uses the caller's, so only one thread may then borrow.
    """

    def __init__(
        self,
        units: Mapping[str, UnitSpec],
        probe: Probe,
        limits: Limits = Limits(),  # noqa: B008  (frozen)
        *,
        clock: Callable[[], float] = time.monotonic,
        sizes: UnitSizes | None = None,
        on_use: Callable[[str], None] = lambda _: None,
        on_event: Callable[[Event], None] = lambda _: None,
        load_guard: Callable[[str, Probe], AbstractContextManager[object]] = lambda *_: nullcontext(),
        inline: bool = False,
    ) -> None:
        self._units = dict(units)
        self._probe = probe
        self._limits = limits
        self._clock = clock
        self._sizes: UnitSizes = {} if sizes is None else sizes
        self._on_use, self._on_event, self._load_guard = on_use, on_event, load_guard
        self._thread = None if inline else ThreadPoolExecutor(1, "device")
        self._lock = threading.Lock()
        self._extras_lock = threading.Lock()
        self._entries: dict[str, _LoadedUnit] = {}
        self._backoff = LoadBackoff(clock)
        self._remeasuring = Remeasuring(clock)
        #: The units that `min_warm` or a hold wants loaded. They are the last to be evicted to make room.
        self.kept: Collection[str] = ()

    def use(self, name: str) -> AbstractContextManager[Any]:
        """Borrow a unit, loading it if need be. Raises NoRoom, LoadFailed or DeviceFault."""
        return self._borrow(name, self._spec(name))

    def call(self, name: str, work: Callable[[Any], T]) -> T:
        """Return `work(model)`.

        After out-of-memory, evict the idle units and try once more, and then use the fallback.
        """
        spec = self._spec(name)
        while True:
            with self._borrow(name, spec) as model:
                probe = self._entries[name].probe
                try:
                    free_memory = partial(self._on_device, self._free_memory, probe)
                    outcome = _retry_after_out_of_memory(partial(work, model), free_memory)
                except Exception as error:
                    _raise_if_sticky(error)
                    raise
                if self._entries[name].extras:
                    self._on_device(self._fit_extras, name)
            del model  # Evicting the unit below frees its memory only if no reference is left.
            if not isinstance(outcome, OutOfMemory):
                return outcome
            if spec.fallback is None or probe is self._probe_of(spec.fallback):
                raise NoRoom(
                    "out_of_memory", f"Unit {name} ran out of memory: {outcome.cause}", allocation_failed=True
                )
            spec = spec.fallback
            self.evict(name, reason="out of memory")

    def use_extra(self, name: str, key: str, load: Callable[[], tuple[T, int]]) -> T:
        """Get an extra model of a borrowed unit, such as another voice. `load` returns the model and its bytes.

        The most recently used extras stay loaded, and count towards the unit's size when `call` ends.
        """
        entry = self._entries[name]
        with self._extras_lock:
            extra: tuple[T, int] = entry.extras.get(key) or load()
            others = [(other, each) for other, each in entry.extras.items() if other != key]
            entry.extras = dict([*others, (key, extra)][-_MAX_EXTRAS:])
        return extra[0]

    def touch(self, name: str) -> bool:
        """Restart a unit's idle clock. Returns False, and loads nothing, if the unit isn't resident."""
        with self._lock:
            if entry := self._entries.get(name):
                entry.used_at = self._clock()
        if entry:
            self._on_use(name)
        return entry is not None

    def status(self) -> list[Resident]:
        with self._lock:
            now = self._clock()
            return [
                Resident(
                    name,
                    entry.probe.name,
                    entry.total_bytes,
                    idle_for=0 if entry.borrowers else now - entry.used_at,
                    borrowed=entry.borrowers > 0,
                    pinned=self._units[name].pin,
                    kept=name in self.kept,
                )
                for name, entry in self._entries.items()
            ]

    def evict(self, name: str | None = None, *, reason: str = "asked") -> list[str]:
        """Unload one unit or all, even if pinned, and return their names. A borrowed unit stays."""
        return self._evict_each(
            lambda: [(each.name, reason) for each in self.status() if name in (None, each.name)]
        )

    def overdue(self) -> list[str]:
        """The units that have been idle for their `idle_seconds`."""
        unpinned = (each for each in self.status() if not each.pinned)
        return [each.name for each in unpinned if 0 < self._units[each.name].idle_seconds <= each.idle_for]

    def evict_idle(self, name: str | None = None) -> list[str]:
        """Unload the overdue units. The manager has no timer of its own, so call this periodically."""
        return self._evict_each(lambda: [(each, "idle") for each in self.overdue() if name in (None, each)])

    def must_evict(self) -> list[str]:
        """The units to evict because other programs have left less than `min_free_bytes` free."""
        return policy.evictions_for_min_free(self.status(), self._budget(self._probe))

    def can_warm(self, name: str) -> bool:
        """Whether the unit could be loaded ahead now, without evicting a unit that is kept or recently used."""
        if self._backoff.is_waiting(name):
            return False
        probe = self._probe_of(self._spec(name))
        size = self._sizes.get((name, probe.name)) or 0
        plan = policy.make_room(
            self.status(), self._limits, self._budget(probe), size, _is_evictable_for_warming
        )
        return plan.obstacle is None

    def warm(self, name: str) -> None:
        """Load a unit ahead of its jobs."""
        self._give_back(self._await_load(name, self._spec(name), "kept warm"))

    def make_room(self, name: str, failure: OutOfMemory) -> None:
        """Evict idle units as `call` would, for a borrower that retries by itself after out-of-memory."""
        self._on_device(self._free_memory, self._entries[name].probe, failure)

    def close(self) -> None:
        """Unload what isn't borrowed, and end the device's thread."""
        self.evict(reason="closing")
        if thread := self._thread:
            self._thread = None
            thread.shutdown()

    def _spec(self, name: str) -> UnitSpec:
        if name not in self._units:
            raise FleetError(
                "unknown_unit", f"There is no unit {name!r}; there are {', '.join(self._units)}."
            )
        return self._units[name]

    def _probe_of(self, spec: UnitSpec) -> Probe:
        return spec.probe or self._probe

    def _on_device(self, work: Callable[..., T], *args: Any) -> T:
        """Run `work` on the device's thread, and wait for its result."""
        return self._thread.submit(work, *args).result() if self._thread else work(*args)

    @contextmanager
    def _borrow(self, name: str, spec: UnitSpec) -> Iterator[Any]:
        entry = self._take(name) or self._await_load(name, spec, "needed")
        try:
            self._on_use(name)
            yield entry.model
        finally:
            self._give_back(entry)

    def _await_load(self, name: str, spec: UnitSpec, reason: str) -> _LoadedUnit:
        if self._thread is None:
            return self._load(name, spec, reason)
        load = self._thread.submit(self._load, name, spec, reason)
        try:
            return load.result()
        except BaseException:
            # Ctrl-C ends this wait but not the load, which borrows the unit. Give the unit back when the load ends.
            load.add_done_callback(lambda done: None if done.exception() else self._give_back(done.result()))
            raise

    def _take(self, name: str) -> _LoadedUnit | None:
        with self._lock:
            if entry := self._entries.get(name):
                entry.borrowers += 1
            return entry

    def _give_back(self, entry: _LoadedUnit) -> None:
        with self._lock:
            entry.borrowers -= 1
            entry.used_at = self._clock()

    def _evict_each(self, choose: Callable[[], list[tuple[str, str]]]) -> list[str]:
        return self._on_device(lambda: [name for name, reason in choose() if self._unload(name, reason)])

    def _budget(self, probe: Probe) -> MemoryBudget:
        is_own_device = probe.name == self._probe.name
        memory = probe.memory()
        max_bytes = self._limits.max_bytes if is_own_device else 0
        min_free_bytes = self._limits.min_free_bytes if is_own_device else None
        if min_free_bytes is None:
            min_free_bytes = probe.reserve()
        return MemoryBudget(probe.name, memory.free, memory.total, max_bytes, min_free_bytes)

    # The methods below run on the device's thread.

    def _load(self, name: str, spec: UnitSpec, reason: str) -> _LoadedUnit:
        """Load and borrow a unit. A borrower that queued behind another's load finds it already loaded."""
        if entry := self._take(name):
            return entry
        self._backoff.raise_if_waiting(name)
        probe = self._probe_of(spec)
        try:
            with self._load_guard(name, probe):
                return self._load_if_room(name, spec, probe, reason)
        except NoRoom as error:
            if spec.fallback is None:
                raise
            logger.warning("Using the fallback. %s", error.message)
        return self._load(name, spec.fallback, reason)

    def _load_if_room(self, name: str, spec: UnitSpec, probe: Probe, reason: str) -> _LoadedUnit:
        """Load a unit if its remembered size fits. If that size may be wrong, load the unit anyway to measure it."""
        key = name, probe.name
        try:
            self._make_room(name, probe, self._sizes.get(key) or 0)
            entry = self._admit(name, self._load_and_measure(name, spec, probe, reason))
        except NoRoom as error:
            if not self._remeasuring.is_due(key, error) or self._plan(probe, 0, loaded=False).obstacle:
                raise
            entry = None
        if entry is None:
            self._make_room(name, probe, 0)
            entry = self._load_and_measure(name, spec, probe, "measured again")
            self._remeasuring.note_measured(key)
            self._admit(name, entry)
        self._remeasuring.note_admitted(key)
        return entry

    def _load_and_measure(self, name: str, spec: UnitSpec, probe: Probe, reason: str) -> _LoadedUnit:
        failure = None
        used_before = 0

        def load() -> _LoadedUnit:
            nonlocal used_before
            probe.release()  # Collect garbage now: memory freed during the load would shrink the measured size.
            started = self._clock()
            used_before = probe.used()
            return _LoadedUnit(spec.load(), probe, 0, started, borrowers=1)

        try:
            entry = _retry_after_out_of_memory(load, partial(self._free_memory, probe))
        except DeviceFault:
            raise
        except Exception as error:
            failure = describe(error), is_sticky(error), is_transient(error), is_disk_full(error)
        # Memory is released outside the `except`, since the error's frames hold whatever was half loaded.
        probe.release()
        if failure:
            cause, sticky, transient, disk_full = failure
            if sticky:
                raise DeviceFault("device_failed", f"The device failed while {name} loaded: {cause}")
            message = f"Unit {name} can't load: {cause}"
            raise self._backoff.note_failure(name, message, is_transient=transient, is_disk_full=disk_full)
        if isinstance(entry, OutOfMemory):
            message = f"Unit {name} ran out of memory while loading: {entry.cause}"
            raise NoRoom("out_of_memory", message, allocation_failed=True)
        self._sizes[name, probe.name] = entry.bytes = max(0, probe.used() - used_before)
        self._backoff.note_success(name)
        self._emit(Event("load", name, probe.name, reason, entry.bytes, self._clock() - entry.used_at))
        return entry

    def _admit(self, name: str, entry: _LoadedUnit) -> _LoadedUnit:
        """Make a loaded unit resident. The limits are checked again, now that its true size is known."""
        try:
            self._make_room(name, entry.probe, entry.bytes, loaded=True)
        except BaseException:
            self._discard(name, entry, "no room")
            raise
        with self._lock:
            self._entries[name] = entry
        return entry

    def _fit_extras(self, name: str) -> None:
        """Evict other units if this unit's extra models break a limit in bytes. Failing that, drop the extras."""
        entry = self._entries[name]
        plan = policy.make_room(self.status(), Limits(max_units=0), self._budget(entry.probe), 0)
        for victim, limit in plan.evictions:
            self._unload(victim, f"{limit}, for {name}")
        if plan.obstacle:
            entry.extras = {}

    def _make_room(self, name: str, probe: Probe, size: int, *, loaded: bool = False) -> None:
        """Evict one unit at a time and plan again, since a victim may be borrowed meanwhile or free too little."""
        while (plan := self._plan(probe, size, loaded=loaded)).evictions:
            victim, limit = plan.evictions[0]
            self._unload(victim, f"{limit}, for {name}")
        if plan.obstacle:
            verdict = "can never fit" if plan.can_never_fit else "has no room"
            message = f"Unit {name} {verdict} on {probe.name}: {plan.obstacle}."
            raise NoRoom("out_of_memory", message, can_never_fit=plan.can_never_fit)

    def _plan(self, probe: Probe, size: int, *, loaded: bool) -> EvictionPlan:
        budget = self._budget(probe)
        if loaded:
            # The unit is already loaded, so add its size back to the free memory, or the policy would count it twice.
            budget = replace(budget, free=budget.free + size)
        return policy.make_room(self.status(), self._limits, budget, size)

    def _free_memory(self, probe: Probe, failure: OutOfMemory | None) -> None:
        """Empty the libraries' caches. Given a `failure`, first evict the idle units from the memory that was full."""
        if failure:
            is_host_full = failure.on_host and probe.name.startswith("cuda")
            full_device = HostProbe.name if is_host_full else probe.name
            for each in self.status():
                if each.device == full_device and not each.pinned:
                    self._unload(each.name, "out of memory")
        probe.release()

    def _unload(self, name: str, reason: str) -> bool:
        with self._lock:
            if name not in self._entries or self._entries[name].borrowers:
                return False
            entry = self._entries.pop(name)
        self._discard(name, entry, reason)
        return True

    def _discard(self, name: str, entry: _LoadedUnit, reason: str) -> None:
        started = self._clock()
        try:
            if hasattr(entry.model, "close"):
                entry.model.close()
        except (Exception, SystemExit) as error:
            logger.warning("Closing %s failed, and it is dropped all the same: %s", name, describe(error))
        size = entry.total_bytes
        entry.model, entry.extras = None, {}
        entry.probe.release()
        self._emit(Event("evict", name, entry.probe.name, reason, size, self._clock() - started))

    def _emit(self, event: Event) -> None:
        log_event(event)
        try:
            self._on_event(event)
        except Exception:
            logger.exception("on_event failed")


def _retry_after_out_of_memory(
    work: Callable[[], T], free_memory: Callable[[OutOfMemory | None], None]
) -> T | OutOfMemory:
    """Run a load or a call. After out-of-memory, free what can be freed and try once more."""
    outcome = attempt(work)
    if isinstance(outcome, OutOfMemory):
        free_memory(outcome)
        outcome = attempt(work)
        if isinstance(outcome, OutOfMemory):
            free_memory(None)
    return outcome


def _is_evictable_for_warming(resident: Resident) -> bool:
    """Whether a unit may be evicted for one that is loaded ahead."""
    return not resident.kept and resident.idle_for >= _MIN_IDLE_SECONDS


def _raise_if_sticky(error: Exception) -> None:
    if is_sticky(error):
        raise DeviceFault("device_failed", f"The device failed: {describe(error)}") from None
