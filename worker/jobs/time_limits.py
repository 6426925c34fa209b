"""How long a part may take, or None for no limit. The worker's parent enforces it, but a detached part times itself."""

from speechfleet.contract.kinds import KINDS
from speechfleet.contract.limits import PART_SECONDS
from speechfleet.contract.units import UnitSettings

_DEFAULT_CALL_SECONDS = 3600
_DEFAULT_PART_SECONDS = 900
#: Reading past a part's audio, or joining its outputs, is assumed to be at least this many times faster than real time.
_MIN_SKIP_SPEED = 20


def part_limit(unit: UnitSettings) -> float | None:
    """The limit for a call, or for a part of a recording or a text."""
    if unit.time_limit_seconds is not None:
        return unit.time_limit_seconds or None
    has_audio = any(task.has_audio for task in KINDS[unit.kind].tasks)
    return _DEFAULT_PART_SECONDS if has_audio else _DEFAULT_CALL_SECONDS


def long_limit(unit: UnitSettings, parts: int) -> float | None:
    """The limit for work that grows with a job: skipping the audio of this many parts, or joining their values."""
    limit = part_limit(unit)
    return None if limit is None else limit + parts * PART_SECONDS / _MIN_SKIP_SPEED


def load_limit(unit: UnitSettings | None) -> float | None:
    """The limit for opening the input, and for loading the unit."""
    return unit.load_limit_seconds if unit and unit.load_limit_seconds else None


def timeout_message(limit: float) -> str:
    return f"The job did not finish within its time limit of {limit:g} s."
