"""How long a part may take. The parent enforces the limit on its lease, and a part that is away enforces its own."""

from speechfleet.contract.kinds import KINDS
from speechfleet.contract.limits import PART_SECONDS
from speechfleet.contract.units import UnitSettings

_CALL_SECONDS = 3600
_PART_SECONDS = 900


def part_limit(unit: UnitSettings) -> float | None:
    """The limit for a call, or for a part of a recording or a text."""
    if unit.time_limit_seconds is not None:
        return unit.time_limit_seconds or None
    return _PART_SECONDS if any(task.has_audio for task in KINDS[unit.kind].tasks) else _CALL_SECONDS


def long_limit(unit: UnitSettings, parts: int) -> float | None:
    """The limit for work that must also pass over this many parts, to skip their audio or to join them."""
    own = part_limit(unit)
    return own and own + parts * PART_SECONDS / 20


def load_limit(unit: UnitSettings | None) -> float | None:
    """The limit for opening the input, and for loading the unit."""
    return (unit and unit.load_limit_seconds) or None
