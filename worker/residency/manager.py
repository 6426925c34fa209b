"""The residency manager: it loads units when they are borrowed, and unloads them when the policy says."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol, TypeVar

from speechfleet.contract.errors import FleetError
from speechfleet.contract.passing import may_pass
from speechfleet.contract.sizes import format_size
from speechfleet.worker.residency import policy
from speechfleet.worker.residency.faults import (
    DeviceFault,
    LoadFailed,
    NoRoom,
    describe,
    is_host_memory,
    is_out_of_memory,
    is_sticky,
)
from speechfleet.worker.residency.policy import Limits, Plan, Resident, Space
from speechfleet.worker.residency.probes import HostProbe, Probe

logger = logging.getLogger(__name__)

T = TypeVar("T")

_FIRST_BACKOFF_SECONDS = 2
_MAX_BACKOFF_SECONDS = 60
#: Loading ahead must not push out a unit that jobs are using.
_SETTLED_SECONDS = 5


@dataclass(frozen=True)
class UnitSpec:
    #: Returns the model. If that has a `close()`, unloading calls it.
    load: Callable[[], Any]
    #: Zero never evicts for idleness.
    idle_seconds: float = 180
    pin: bool = False
    #: Its device, if that is not the manager's.
    probe: Probe | None = None
    #: How to load it elsewhere when its device has no room.
    fallback: "UnitSpec | None" = None


@dataclass(frozen=True)
class Event:
    action: Literal["load", "evict"]
    unit: str
    device: str
    reason: str
    bytes: int
    seconds: float


class Sizes(Protocol):
    """What each unit took last time, by its name and its device's. A dict will do."""

    def get(self, key: tuple[str, str], /) -> int | None: ...

    def __setitem__(self, key: tuple[str, str], size: int, /) -> None: ...


@dataclass
class _Entry:
    model: Any
    probe: Probe
    bytes: int
    used_at: float
    borrowers: int = 0


@dataclass(frozen=True)
class _Failure:
    message: str
    backoff: float
    retry_at: float
    passing: bool


class ResidencyManager:
    """Safe to share between threads. Loads and unloads run on one thread, and never hold up anything else.

    That thread is the manager's own. With `inline`, the one thread that borrows is taken to be the device's.
    """

    def __init__(
        self,
        units: Mapping[str, UnitSpec],
        probe: Probe,
        limits: Limits = Limits(),  # noqa: B008  (frozen)
        *,
        clock: Callable[[], float] = time.monotonic,
        sizes: Sizes | None = None,
        on_use: Callable[[str], None] = lambda _: None,
        on_event: Callable[[Event], None] = lambda _: None,
        load_guard: Callable[[str, Probe], AbstractContextManager[object]] = lambda *_: nullcontext(),
        inline: bool = False,
    ) -> None:
        self._units = dict(units)
        self._probe = probe
        self._limits = limits
        self._clock = clock
        self._sizes: Sizes = {} if sizes is None else sizes
        self._on_use, self._on_event, self._load_guard = on_use, on_event, load_guard
        self._thread = None if inline else ThreadPoolExecutor(1, "device")
        self._lock = threading.Lock()
        self._entries: dict[str, _Entry] = {}
        self._failures: dict[str, _Failure] = {}
        #: Units that are wanted warm, and so are the last to make room.
        self.kept: Collection[str] = ()

    def use(self, name: str) -> AbstractContextManager[Any]:
        """Borrow a unit, loading it if need be. Raises NoRoom, LoadFailed or DeviceFault."""
        return self._borrow(name, self._spec(name))

    def call(self, name: str, work: Callable[[Any], T]) -> T:
        """`work(model)`. After out-of-memory it evicts the idle units there and tries once more, then the fallback."""
        spec: UnitSpec | None = self._spec(name)
        while spec:
            for last in (False, True):
                with self._borrow(name, spec) as model:
                    try:
                        return work(model)
                    except Exception as error:
                        if not is_out_of_memory(error):
                            _raise_if_sticky(error)
                            raise
                        cause, on_host = describe(error), is_host_memory(error)
                    # Only now is the error gone, and with it the frames that held the failed attempt's memory.
                    probe = self._entries[name].probe
                    self._on_device(self._free_memory, probe, not last, on_host)
                del model
            on_fallback = spec.fallback is not None and probe is self._probe_of(spec.fallback)
            if spec := None if on_fallback else spec.fallback:
                self.evict(name, reason="out of memory")
        raise NoRoom("out_of_memory", f"Unit {name} ran out of memory: {cause}", ran_out=True)

    def touch(self, name: str) -> bool:
        """Restart a unit's idle clock. False if it isn't resident, and then it is not loaded."""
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
                    entry.bytes,
                    idle_for=0 if entry.borrowers else now - entry.used_at,
                    borrowed=entry.borrowers > 0,
                    pinned=self._units[name].pin,
                    kept=name in self.kept,
                )
                for name, entry in self._entries.items()
            ]

    def evict(self, name: str | None = None, *, reason: str = "asked") -> list[str]:
        """Unload one unit, or all, pinned or not, and give the names that went. A borrowed one stays."""
        return self._evict_each(
            lambda: [(each.name, reason) for each in self.status() if name in (None, each.name)]
        )

    def overdue(self) -> list[str]:
        """The units that have been idle for their `idle_seconds`."""
        unpinned = (each for each in self.status() if not each.pinned)
        return [each.name for each in unpinned if 0 < self._units[each.name].idle_seconds <= each.idle_for]

    def evict_idle(self, name: str | None = None) -> list[str]:
        """Unload what is overdue. Nothing else does, so call this now and then."""
        return self._evict_each(lambda: [(each, "idle") for each in self.overdue() if name in (None, each)])

    def squeezed(self) -> list[str]:
        """The units that must go because other programs have eaten into `min_free_bytes`."""
        return [name for name, _ in policy.relieve(self.status(), self._space(self._probe)).evictions]

    def can_warm(self, name: str) -> bool:
        """Whether it could be loaded ahead now, without pushing out a unit that is wanted more."""
        failure = self._failures.get(name)
        if failure and self._clock() < failure.retry_at:
            return False
        probe = self._probe_of(self._spec(name))
        size = self._sizes.get((name, probe.name)) or 0
        plan = policy.make_room(self.status(), self._limits, self._space(probe), size, _has_settled)
        return plan.obstacle is None

    def warm(self, name: str) -> None:
        """Load a unit ahead of its jobs."""
        self._give_back(self._await_load(name, self._spec(name), "kept warm"))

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

    def _on_device(self, step: Callable[..., T], *args: Any) -> T:
        return self._thread.submit(step, *args).result() if self._thread else step(*args)

    @contextmanager
    def _borrow(self, name: str, spec: UnitSpec) -> Iterator[Any]:
        entry = self._take(name) or self._await_load(name, spec, "needed")
        try:
            self._on_use(name)
            yield entry.model
        finally:
            self._give_back(entry)

    def _await_load(self, name: str, spec: UnitSpec, reason: str) -> _Entry:
        if self._thread is None:
            return self._load(name, spec, reason)
        load = self._thread.submit(self._load, name, spec, reason)
        try:
            return load.result()
        except BaseException:
            # After Ctrl-C the load goes on, and ends with the unit borrowed for a caller who has left.
            load.add_done_callback(lambda done: None if done.exception() else self._give_back(done.result()))
            raise

    def _take(self, name: str) -> _Entry | None:
        with self._lock:
            if entry := self._entries.get(name):
                entry.borrowers += 1
            return entry

    def _give_back(self, entry: _Entry) -> None:
        with self._lock:
            entry.borrowers -= 1
            entry.used_at = self._clock()

    def _evict_each(self, choose: Callable[[], list[tuple[str, str]]]) -> list[str]:
        return self._on_device(lambda: [name for name, reason in choose() if self._unload(name, reason)])

    def _space(self, probe: Probe) -> Space:
        own = probe.name == self._probe.name
        reserve = self._limits.min_free_bytes if own else None
        memory = probe.memory()
        max_bytes = self._limits.max_bytes if own else 0
        return Space(
            probe.name, memory.free, memory.total, max_bytes, probe.reserve() if reserve is None else reserve
        )

    # From here on, everything runs on the device's thread.

    def _load(self, name: str, spec: UnitSpec, reason: str) -> _Entry:
        """The unit, borrowed. A borrower who queued behind another's load finds it here."""
        if entry := self._take(name):
            return entry
        if (failure := self._failures.get(name)) and self._clock() < failure.retry_at:
            raise LoadFailed("load_failed", failure.message, passing=failure.passing)
        probe = self._probe_of(spec)
        try:
            with self._load_guard(name, probe):
                self._make_room(name, probe, self._sizes.get((name, probe.name)) or 0)
                return self._admit(name, self._construct(name, spec, probe, reason))
        except NoRoom as error:
            if spec.fallback is None:
                raise
            logger.warning("Using the fallback. %s", error.message)
        return self._load(name, spec.fallback, reason)

    def _construct(self, name: str, spec: UnitSpec, probe: Probe, reason: str) -> _Entry:
        for last in (False, True):
            probe.release()  # Garbage that went during the load would make the unit look smaller.
            started, before = self._clock(), probe.used()
            try:
                entry = _Entry(spec.load(), probe, 0, started, borrowers=1)
            except Exception as error:
                cause, ran_out, sticky = describe(error), is_out_of_memory(error), is_sticky(error)
                passing, on_host = may_pass(error), is_host_memory(error)
            else:
                probe.release()
                self._sizes[name, probe.name] = entry.bytes = max(0, probe.used() - before)
                self._failures.pop(name, None)
                self._note(Event("load", name, probe.name, reason, entry.bytes, self._clock() - started))
                return entry
            # The error is dropped first: its frames hold whatever was half loaded.
            self._free_memory(probe, ran_out and not last, on_host)
            if sticky:
                raise DeviceFault("device_failed", f"The device failed while {name} loaded: {cause}")
            if not ran_out:
                raise self._back_off(name, f"Unit {name} can't load: {cause}", passing)
        raise NoRoom("out_of_memory", f"Unit {name} ran out of memory while loading: {cause}", ran_out=True)

    def _admit(self, name: str, entry: _Entry) -> _Entry:
        """Check the limits again, now that the true size is known."""
        try:
            self._make_room(name, entry.probe, entry.bytes, loaded=True)
        except BaseException:
            self._discard(name, entry, "no room")
            raise
        with self._lock:
            self._entries[name] = entry
        return entry

    def _make_room(self, name: str, probe: Probe, size: int, *, loaded: bool = False) -> None:
        """Plan again after each eviction: a victim may have been borrowed since, or freed less than its size."""
        while (plan := self._plan(probe, size, loaded=loaded)).evictions:
            victim, limit = plan.evictions[0]
            self._unload(victim, f"{limit}, for {name}")
        if plan.obstacle:
            verdict = "can never fit" if plan.hopeless else "has no room"
            message = f"Unit {name} {verdict} on {probe.name}: {plan.obstacle}."
            raise NoRoom("out_of_memory", message, hopeless=plan.hopeless)

    def _plan(self, probe: Probe, size: int, *, loaded: bool) -> Plan:
        space = self._space(probe)
        space = replace(space, free=space.free + size) if loaded else space
        return policy.make_room(self.status(), self._limits, space, size)

    def _back_off(self, name: str, message: str, passing: bool) -> LoadFailed:
        last = self._failures.get(name)
        backoff = min(2 * last.backoff, _MAX_BACKOFF_SECONDS) if last else _FIRST_BACKOFF_SECONDS
        self._failures[name] = _Failure(message, backoff, self._clock() + backoff, passing)
        logger.error("%s It is not tried again for %g s.", message, backoff)
        return LoadFailed("load_failed", message, passing=passing)

    def _free_memory(self, probe: Probe, evict: bool, on_host: bool) -> None:
        """Only the units in the memory that ran out are evicted."""
        full = HostProbe.name if on_host and probe.name.startswith("cuda") else probe.name
        for each in self.status() if evict else ():
            if each.device == full and not each.pinned:
                self._unload(each.name, "out of memory")
        probe.release()

    def _unload(self, name: str, reason: str) -> bool:
        with self._lock:
            if name not in self._entries or self._entries[name].borrowers:
                return False
            entry = self._entries.pop(name)
        self._discard(name, entry, reason)
        return True

    def _discard(self, name: str, entry: _Entry, reason: str) -> None:
        started = self._clock()
        try:
            getattr(entry.model, "close", lambda: None)()
        except (Exception, SystemExit) as error:
            logger.warning("Closing %s failed, and it is dropped all the same: %s", name, describe(error))
        entry.model = None
        entry.probe.release()
        self._note(Event("evict", name, entry.probe.name, reason, entry.bytes, self._clock() - started))

    def _note(self, event: Event) -> None:
        verb = "Loaded" if event.action == "load" else "Evicted"
        size = f"{format_size(event.bytes)}, {event.bytes} bytes"
        logger.info(
            "%s %s on %s (%s): %s, in %.2f s",
            verb,
            event.unit,
            event.device,
            event.reason,
            size,
            event.seconds,
        )
        try:
            self._on_event(event)
        except Exception:
            logger.exception("on_event failed")


def _has_settled(resident: Resident) -> bool:
    return not resident.kept and resident.idle_for >= _SETTLED_SECONDS


def _raise_if_sticky(error: Exception) -> None:
    if is_sticky(error):
        raise DeviceFault("device_failed", f"The device failed: {describe(error)}") from None
