"""Which errors send a part back to its queue instead of ending its job, and for how long."""

import logging
from dataclasses import dataclass

from speechfleet.contract.errors import FleetError, JobCancelled
from speechfleet.contract.transient import is_disk_full, is_transient
from speechfleet.store.jobs.leases import TOO_NEW, Claim, Leases, Refusal
from speechfleet.worker.jobs.errors import about
from speechfleet.worker.residency import LoadFailed
from speechfleet.worker.runner.work import Postponed, TooNew, Work

logger = logging.getLogger(__name__)

#: The waits after each transient fault. After the last, the job fails.
BACKOFF_SECONDS = (1, 2, 4, 8, 15)
#: The fleet's own storage and disks get about an hour to come back.
_LONG_BACKOFF_SECONDS = (*BACKOFF_SECONDS, *[15] * 240)


class OtherStorage(FleetError):
    """The job's audio is in a storage that is not this worker's. Another worker may have it."""


@dataclass(frozen=True)
class Retry:
    seconds: float
    activity: str = ""
    backoff: bool = False


def error_for(refusal: Refusal) -> Exception:
    if refusal == "behind":
        return Postponed()
    if refusal == "changed":
        return FleetError("bad_audio", "The recording changed while it was being read. Send it again.")
    return JobCancelled("cancelled", "The job is no longer wanted.")


def retry_later(leases: Leases, claim: Claim, error: Exception, work: Work | None = None) -> bool:
    """Put the part back, if a later try may do better."""
    if retry := retry_for(error, claim):
        if retry.backoff:
            logger.warning(
                "Job %s is %s, in %g s", claim.lease.job_id, retry.activity, retry.seconds, extra=about(claim)
            )
        leases.put_back(
            claim.lease,
            retry.seconds,
            retry.activity,
            backoff=retry.backoff,
            spent=work.spent if work else None,
            device_seconds=work.device_seconds if work else 0,
        )
    return retry is not None


def retry_for(error: Exception, claim: Claim) -> Retry | None:
    if isinstance(error, Postponed):
        return Retry(0)
    if isinstance(error, TooNew):
        return Retry(1, TOO_NEW)
    if not (
        error.passing
        if isinstance(error, LoadFailed)
        else isinstance(error, OtherStorage) or is_transient(error)
    ):
        return None
    code = error.code if isinstance(error, FleetError) else type(error).__name__
    is_own = (
        (error.is_disk_full if isinstance(error, LoadFailed) else is_disk_full(error))
        or code == "storage_failed"
        or (code == "input_missing" and claim.record.spec.upload)
    )
    waits = _LONG_BACKOFF_SECONDS if is_own else BACKOFF_SECONDS
    return (
        Retry(waits[claim.backoffs], f"waiting to try again after {code}", True)
        if claim.backoffs < len(waits)
        else None
    )
