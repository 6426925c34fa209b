"""What to evict, and why. Pure functions of a snapshot."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from speechfleet.contract.sizes import format_size


@dataclass(frozen=True)
class Limits:
    """Zero turns a limit off. The two in bytes are for the manager's own device."""

    coload: bool = True
    max_units: int = 3
    max_bytes: int = 0
    #: None takes the device's own reserve.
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
    #: Wanted warm: it goes only after all the others.
    kept: bool = False


@dataclass(frozen=True)
class Space:
    """One device's memory, and the limits on it."""

    device: str
    free: int
    total: int
    max_bytes: int
    min_free_bytes: int


@dataclass(frozen=True)
class Plan:
    #: Each unit to evict, with the limit that needs it gone.
    evictions: tuple[tuple[str, str], ...] = ()
    #: Why there would be no room even so.
    obstacle: str | None = None
    #: There would be no room even with every unpinned unit and every other program gone.
    hopeless: bool = False


def make_room(
    residents: Sequence[Resident],
    limits: Limits,
    space: Space,
    size: int,
    movable: Callable[[Resident], bool] = lambda _: True,
) -> Plan:
    """Plan the evictions that make room for a unit of `size` bytes. If none would be enough, plan none."""
    staying, free = list(residents), space.free
    evictions = []
    while broken := _broken_limit(staying, limits, space, size, free):
        limit, obstacle = broken
        by_count = limit in ("coload", "max_units")
        victims = [
            each for each in _victims(staying) if movable(each) and (by_count or each.device == space.device)
        ]
        if not victims:
            pinned = [each for each in residents if each.pinned]
            at_best = space.total - sum(each.bytes for each in pinned if each.device == space.device)
            never = _broken_limit(pinned, limits, space, size, at_best)
            return Plan(obstacle=never[1] if never else obstacle, hopeless=never is not None)
        staying.remove(victims[0])
        free += victims[0].bytes if victims[0].device == space.device else 0
        evictions.append((victims[0].name, limit))
    return Plan(tuple(evictions))


def relieve(residents: Sequence[Resident], space: Space) -> Plan:
    """What to give up once other programs have eaten into `min_free_bytes`."""
    evictions, free = [], space.free
    for each in _victims(residents):
        if free < space.min_free_bytes and each.device == space.device:
            evictions.append((each.name, "min_free_bytes"))
            free += each.bytes
    return Plan(tuple(evictions))


def _victims(residents: Sequence[Resident]) -> list[Resident]:
    unused = (each for each in residents if not each.borrowed and not each.pinned)
    return sorted(unused, key=lambda each: (each.kept, -each.idle_for))


def _broken_limit(
    staying: Sequence[Resident], limits: Limits, space: Space, size: int, free: int
) -> tuple[str, str] | None:
    needs = f"it takes {format_size(size)}"
    held = sum(each.bytes for each in staying if each.device == space.device)
    # The limits in bytes are checked first, since an eviction for them also frees a slot.
    if space.max_bytes and held + size > space.max_bytes:
        return (
            "max_bytes",
            f"{needs}, others hold {format_size(held)}, and max_bytes is {format_size(space.max_bytes)}",
        )
    if space.min_free_bytes and free - size < space.min_free_bytes:
        reserve = format_size(space.min_free_bytes)
        return "min_free_bytes", f"{needs}, {format_size(free)} can be free, and min_free_bytes is {reserve}"
    if limits.slots and len(staying) >= limits.slots:
        limit = "max_units" if limits.coload else "coload"
        return limit, f"{limit} leaves no place beside {', '.join(each.name for each in staying)}"
    return None
