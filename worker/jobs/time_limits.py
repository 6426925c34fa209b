"""How long a part may take. The limit is written on its lease, and the parent enforces it."""

import time
from dataclasses import replace

from speechfleet.contract.units import UnitSettings
from speechfleet.store.jobs.leases import Claim, Leases

_CALL_SECONDS = 3600


def time_limit(
    unit: UnitSettings, sound_seconds: float | None = None, passed_seconds: float = 0
) -> float | None:
    """The limit for a call, or for a part with `sound_seconds` of audio that starts `passed_seconds` in."""
    if unit.time_limit_seconds is not None:
        own = unit.time_limit_seconds
    else:
        own = _CALL_SECONDS if sound_seconds is None else 300 + 10 * sound_seconds
    return own + passed_seconds / 20 if own else None


def load_limit(unit: UnitSettings | None) -> float | None:
    """The limit for opening the input and loading the unit."""
    return (unit and unit.load_limit_seconds) or None


def with_limit(claim: Claim, seconds: float | None, leases: Leases) -> Claim:
    """Start a new limit from now."""
    timed = {"deadline": seconds and time.monotonic() + seconds, "time_limit": seconds}
    leases.update(lease := claim.lease.model_copy(update=timed))
    return replace(claim, lease=lease)
