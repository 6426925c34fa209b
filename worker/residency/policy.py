"""Which units to evict, and why: pure functions of the resident units and the device's memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from speechfleet.contract.sizes import format_size


@dataclass(frozen=True)
class Limits:
    """Limits on what may be resident. Zero turns a limit off. Limits in bytes apply to the manager's own device."""

    coload: bool = True
    max_units: int = 3
    max_bytes: int = 0
    #: The memory to leave free on the device. None takes the default from the device's `Probe.reserve()`.
    min_free_bytes: int | None = None

    @property
    def slots(self) -> int:
        return self.max_units if self.coload else 1


@dataclass(frozen=True)
class Resident:
    name: str
    device: str
    bytes: int
    idle_for: float
    borrowed: bool = False
    pinned: bool = False
    #: Whether `min_warm` or a hold wants the unit loaded. Such a unit is evicted only after all others.
    kept: bool = False


@dataclass(frozen=True)
class MemoryBudget:
    """One device's memory, and the limits on it."""

    device: str
    free: int
    total: int
    max_bytes: int
    min_free_bytes: int


@dataclass(frozen=True)
class EvictionPlan:
    #: The units to evict, each with the name of the limit that requires it.
    evictions: tuple[tuple[str, str], ...] = ()
    #: Why the unit won't fit whatever is evicted, or None if `evictions` make enough room.
    obstacle: str | None = None
    #: Whether there would be no room even with every unpinned unit and every other program gone.
    can_never_fit: bool = False


def make_room(
    residents: Sequence[Resident],
    limits: Limits,
    budget: MemoryBudget,
    size: int,
    may_evict: Callable[[Resident], bool] = lambda _: True,
) -> EvictionPlan:
    """Plan the evictions that make room for a unit of `size` bytes. If none would be enough, plan none."""
    staying, free = list(residents), budget.free
    evictions = []
    while broken := _broken_limit(staying, limits, budget, size, free):
        limit, obstacle = broken
        # A limit on the number of units counts those on any device. A limit in bytes is for one device.
        limits_count = limit in ("coload", "max_units")
        victims = [
            each
            for each in _victims(staying)
            if may_evict(each) and (limits_count or each.device == budget.device)
        ]
        if not victims:
            pinned = [each for each in residents if each.pinned]
            max_free = budget.total - sum(each.bytes for each in pinned if each.device == budget.device)
            if always_broken := _broken_limit(pinned, limits, budget, size, max_free):
                return EvictionPlan(obstacle=always_broken[1], can_never_fit=True)
            return EvictionPlan(obstacle=obstacle)
        victim = victims[0]
        staying.remove(victim)
        if victim.device == budget.device:
            free += victim.bytes
        evictions.append((victim.name, limit))
    return EvictionPlan(tuple(evictions))


def evictions_for_min_free(residents: Sequence[Resident], budget: MemoryBudget) -> list[str]:
    """The units to evict when other programs have left less than `min_free_bytes` free."""
    names = []
    free = budget.free
    for each in _victims(residents):
        if free < budget.min_free_bytes and each.device == budget.device:
            names.append(each.name)
            free += each.bytes
    return names


def _victims(residents: Sequence[Resident]) -> list[Resident]:
    """The units that may be evicted, in LRU order. Those that `min_warm` or a hold wants loaded come last."""
    unused = (each for each in residents if not each.borrowed and not each.pinned)
    return sorted(unused, key=lambda each: (each.kept, -each.idle_for))


def _broken_limit(
    staying: Sequence[Resident], limits: Limits, budget: MemoryBudget, size: int, free: int
) -> tuple[str, str] | None:
    """The name of the first limit that a new unit of `size` bytes would break, and an explanation."""
    needs = f"it takes {format_size(size)}"
    held = sum(each.bytes for each in staying if each.device == budget.device)
    # The limits in bytes are checked first, since an eviction for them may also satisfy the limit on the unit count.
    if budget.max_bytes and held + size > budget.max_bytes:
        return (
            "max_bytes",
            f"{needs}, others hold {format_size(held)}, and max_bytes is {format_size(budget.max_bytes)}",
        )
    if budget.min_free_bytes and free - size < budget.min_free_bytes:
        reserve = format_size(budget.min_free_bytes)
        return "min_free_bytes", f"{needs}, {format_size(free)} can be free, and min_free_bytes is {reserve}"
    if limits.slots and len(staying) >= limits.slots:
        limit = "max_units" if limits.coload else "coload"
        return limit, f"{limit} leaves no place beside {', '.join(each.name for each in staying)}"
    return None
