"""The residency manager: it loads units when they are borrowed, and unloads them when the policy says."""

import logging
import math
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, Protocol, TypeVar

from speechfleet.contract.errors import FleetError
from speechfleet.contract.sizes import format_size
from speechfleet.contract.transient import is_disk_full, is_transient
from speechfleet.worker.residency import policy
from speechfleet.worker.residency.faults import (
    DeviceFault,
    LoadFailed,
    NoRoom,
    OutOfMemory,
    attempt,
    describe,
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
_MAX_EXTRAS = 2
#: How long a size that can never fit is believed, once it has been measured again.
_BELIEVED_SECONDS = 600
#: A unit that only lacks room is measured again after this wait, and once, since that takes memory from other programs.
_PATIENCE_SECONDS = 60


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
    #: Each extra model and its size, the most recently used last.
    extras: Mapping[str, tuple[Any, int]] = field(default_factory=dict)

    @property
    def total_bytes(self) -> int:
        return self.bytes + sum(size for _, size in self.extras.values())


@dataclass(frozen=True)
class _Failure:
    error: Callable[[], LoadFailed]
    backoff: float
    retry_at: float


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
        self._lock, self._extras_lock = threading.Lock(), threading.Lock()
        self._entries: dict[str, _Entry] = {}
        self._failures: dict[str, _Failure] = {}
        #: By unit and device: when its size was measured again, and since when it has been refused.
        self._remeasured_at: dict[tuple[str, str], float] = {}
        self._refused_since: dict[tuple[str, str], float] = {}
        #: Units that are wanted warm, and so are the last to make room.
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
                    outcome = self._retrying(
                        partial(work, model), partial(self._on_device, self._free_memory, probe)
                    )
                except Exception as error:
                    _raise_if_sticky(error)
                    raise
                if self._entries[name].extras:
                    self._on_device(self._fit_extras, name)
            del model
            if not isinstance(outcome, OutOfMemory):
                return outcome
            if spec.fallback is None or probe is self._probe_of(spec.fallback):
                raise NoRoom("out_of_memory", f"Unit {name} ran out of memory: {outcome.cause}", ran_out=True)
            spec = spec.fallback
            self.evict(name, reason="out of memory")

    def use_extra(self, name: str, key: str, load: Callable[[], tuple[T, int]]) -> T:
        """A further model of a borrowed unit, such as another voice. `load` returns it and its bytes.

        The last few stay with the unit and count towards its size. The limits are checked when `call` ends.
        """
        entry = self._entries[name]
        with self._extras_lock:
            extra: tuple[T, int] = entry.extras.get(key) or load()
            others = [(other, each) for other, each in entry.extras.items() if other != key]
            entry.extras = dict([*others, (key, extra)][-_MAX_EXTRAS:])
        return extra[0]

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
                    entry.total_bytes,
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

    def must_evict(self) -> list[str]:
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

    def make_room(self, name: str, failure: OutOfMemory) -> None:
        """For a borrower that retries by itself after out-of-memory: free what `call` would before its second try."""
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

    def _retrying(self, step: Callable[[], T], free: Callable[[OutOfMemory | None], None]) -> T | OutOfMemory:
        """The one retry after out-of-memory, for loads and for calls."""
        if isinstance(outcome := attempt(step), OutOfMemory):
            free(outcome)
            if isinstance(outcome := attempt(step), OutOfMemory):
                free(None)
        return outcome

    # From here on, everything runs on the device's thread.

    def _load(self, name: str, spec: UnitSpec, reason: str) -> _Entry:
        """Load and borrow a unit. A borrower that queued behind another's load finds it already loaded."""
        if entry := self._take(name):
            return entry
        if (failure := self._failures.get(name)) and self._clock() < failure.retry_at:
            raise failure.error()
        probe = self._probe_of(spec)
        try:
            with self._load_guard(name, probe):
                return self._load_if_room(name, spec, probe, reason)
        except NoRoom as error:
            if spec.fallback is None:
                raise
            logger.warning("Using the fallback. %s", error.message)
        return self._load(name, spec.fallback, reason)

    def _load_if_room(self, name: str, spec: UnitSpec, probe: Probe, reason: str) -> _Entry:
        """Memory may have grown for another reason while a size was measured, so a size that refuses is taken again."""
        key = name, probe.name
        try:
            self._make_room(name, probe, self._sizes.get(key) or 0)
            entry = self._admit(name, self._construct(name, spec, probe, reason))
        except NoRoom as error:
            if not self._doubts_size(key, error) or self._plan(probe, 0, loaded=False).obstacle:
                raise
            entry = None
        if entry is None:
            self._make_room(name, probe, 0)
            entry = self._construct(name, spec, probe, "measured again")
            self._remeasured_at[key] = self._clock()
            self._admit(name, entry)
        self._refused_since.pop(key, None)
        return entry

    def _doubts_size(self, key: tuple[str, str], refusal: NoRoom) -> bool:
        now = self._clock()
        if refusal.ran_out:
            return False
        if refusal.hopeless:
            return now >= self._remeasured_at.get(key, -math.inf) + _BELIEVED_SECONDS
        if key in self._remeasured_at or now < self._refused_since.setdefault(key, now) + _PATIENCE_SECONDS:
            return False
        self._remeasured_at[key] = now
        return True

    def _construct(self, name: str, spec: UnitSpec, probe: Probe, reason: str) -> _Entry:
        failure, before = None, 0

        def load() -> _Entry:
            nonlocal before
            probe.release()  # Garbage that is collected during the load would make the unit look smaller.
            started, before = self._clock(), probe.used()
            return _Entry(spec.load(), probe, 0, started, borrowers=1)

        try:
            entry = self._retrying(load, partial(self._free_memory, probe))
        except DeviceFault:
            raise
        except Exception as error:
            failure = describe(error), is_sticky(error), is_transient(error), is_disk_full(error)
        probe.release()  # Only now that the error is dropped, since its frames hold whatever was half loaded.
        if failure:
            cause, sticky, transient, is_full = failure
            if sticky:
                raise DeviceFault("device_failed", f"The device failed while {name} loaded: {cause}")
            raise self._back_off(name, f"Unit {name} can't load: {cause}", transient, is_full)
        if isinstance(entry, OutOfMemory):
            message = f"Unit {name} ran out of memory while loading: {entry.cause}"
            raise NoRoom("out_of_memory", message, ran_out=True)
        self._sizes[name, probe.name] = entry.bytes = max(0, probe.used() - before)
        self._failures.pop(name, None)
        self._note(Event("load", name, probe.name, reason, entry.bytes, self._clock() - entry.used_at))
        return entry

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

    def _fit_extras(self, name: str) -> None:
        """Evict other units if the extras have broken a limit in bytes. If that is not enough, drop the extras."""
        entry = self._entries[name]
        plan = policy.make_room(self.status(), Limits(max_units=0), self._space(entry.probe), 0)
        for victim, limit in plan.evictions:
            self._unload(victim, f"{limit}, for {name}")
        if plan.obstacle:
            entry.extras = {}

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

    def _back_off(self, name: str, message: str, passing: bool, is_full: bool) -> LoadFailed:
        last = self._failures.get(name)
        backoff = min(2 * last.backoff, _MAX_BACKOFF_SECONDS) if last else _FIRST_BACKOFF_SECONDS
        error = partial(LoadFailed, "load_failed", message, passing=passing, is_disk_full=is_full)
        self._failures[name] = _Failure(error, backoff, self._clock() + backoff)
        logger.error("%s It is not tried again for %g s.", message, backoff)
        return error()

    def _free_memory(self, probe: Probe, failure: OutOfMemory | None) -> None:
        """Evict the idle units in the memory that ran out, if one did, and empty the libraries' caches."""
        full = HostProbe.name if failure and failure.on_host and probe.name.startswith("cuda") else probe.name
        for each in self.status() if failure else ():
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
        size, entry.model, entry.extras = entry.total_bytes, None, {}
        entry.probe.release()
        self._note(Event("evict", name, entry.probe.name, reason, size, self._clock() - started))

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
