"""Which errors send a part back to its queue instead of ending its job, and for how long."""

from speechfleet.store.jobs.leases import Claim
from speechfleet.worker.jobs.errors import PartError
from speechfleet.worker.jobs.postponed import Postponed

#: The backoff after each successive transient fault. When these are used up, the job fails.
BACKOFF_SECONDS = (1, 2, 4, 8, 15)
#: When the fleet's own storage or disk is at fault, a job waits about an hour for it to recover.
_LONG_BACKOFF_SECONDS = (*BACKOFF_SECONDS, *[15] * 240)


def postponement(cause: PartError | Postponed, claim: Claim) -> Postponed | None:
    """How to put the part back, or None if a later try would do no better and the job is to fail."""
    if isinstance(cause, Postponed):
        return cause
    if not cause.is_transient:
        return None
    is_upload = cause.name == "input_missing" and claim.record.spec.upload
    is_fleets_storage = cause.is_disk_full or cause.name == "storage_failed" or is_upload
    waits = _LONG_BACKOFF_SECONDS if is_fleets_storage else BACKOFF_SECONDS
    if claim.backoffs >= len(waits):
        return None
    return Postponed(waits[claim.backoffs], f"waiting to try again after {cause.name}", backoff=True)
