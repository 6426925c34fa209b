"""Which errors send a part back to its queue instead of ending its job, and for how long."""

from speechfleet.store.jobs.leases import Claim
from speechfleet.worker.jobs.errors import Fault
from speechfleet.worker.jobs.postponed import Postponed

#: The waits after each transient fault. After the last, the job fails.
BACKOFF_SECONDS = (1, 2, 4, 8, 15)
#: The fleet's own storage and disks get about an hour to come back.
_LONG_BACKOFF_SECONDS = (*BACKOFF_SECONDS, *[15] * 240)


def postponement(cause: Fault | Postponed, claim: Claim) -> Postponed | None:
    """How the part is put back, if a later try may do better."""
    if isinstance(cause, Postponed):
        return cause
    if not cause.is_transient:
        return None
    is_upload = cause.name == "input_missing" and claim.record.spec.upload
    is_own = cause.is_disk_full or cause.name == "storage_failed" or is_upload
    waits = _LONG_BACKOFF_SECONDS if is_own else BACKOFF_SECONDS
    if claim.backoffs >= len(waits):
        return None
    return Postponed(waits[claim.backoffs], f"waiting to try again after {cause.name}", backoff=True)
