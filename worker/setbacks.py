"""Which errors put a part off instead of ending its job, and for how long; and how long a part may run."""

from dataclasses import dataclass

from speechfleet.contract.errors import FleetError, JobCancelled
from speechfleet.contract.passing import is_disk_full, may_pass
from speechfleet.contract.units import UnitSettings
from speechfleet.store.leases import TOO_NEW, Claim, Refusal
from speechfleet.worker.residency import LoadFailed
from speechfleet.worker.runner.work import Postponed

#: The waits after each strike against a part. After the last, its job fails.
STRIKE_WAITS = (1, 2, 4, 8, 15)
#: The fleet's own storage and disks get about an hour to come back.
_OWN_WAITS = (*STRIKE_WAITS, *[15] * 240)
_CALL_SECONDS = 3600


class TooNew(Exception):
    """A newer client sent the job, with an option that this worker doesn't know."""


@dataclass(frozen=True)
class Setback:
    seconds: float
    activity: str = ""
    strike: bool = False


def error_for(refusal: Refusal) -> Exception:
    if refusal == "behind":
        return Postponed()
    if refusal == "changed":
        return FleetError("bad_audio", "The recording changed while it was being read. Send it again.")
    return JobCancelled("cancelled", "The job is no longer wanted.")


def setback_for(error: Exception, claim: Claim) -> Setback | None:
    if isinstance(error, Postponed):
        return Setback(0)
    if isinstance(error, TooNew):
        return Setback(1, TOO_NEW)
    if not (error.passing if isinstance(error, LoadFailed) else may_pass(error)):
        return None
    code = error.code if isinstance(error, FleetError) else type(error).__name__
    is_own = (
        is_disk_full(error)
        or code == "storage_failed"
        or (code == "input_missing" and claim.record.order.upload)
    )
    waits = _OWN_WAITS if is_own else STRIKE_WAITS
    return (
        Setback(waits[claim.strikes], f"waiting to try again after {code}", True)
        if claim.strikes < len(waits)
        else None
    )


def time_limit(
    unit: UnitSettings, sound_seconds: float | None = None, passed_seconds: float = 0
) -> float | None:
    """For a call, or for a part with this much sound that lies this far into its recording."""
    if unit.time_limit_seconds is not None:
        own = unit.time_limit_seconds
    else:
        own = _CALL_SECONDS if sound_seconds is None else 300 + 10 * sound_seconds
    return own + passed_seconds / 20 if own else None
