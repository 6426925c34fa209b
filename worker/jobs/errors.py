"""From any exception to the code and message that a job fails with."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from speechfleet.contract.errors import FleetError
from speechfleet.contract.requests import TranscribeRequest
from speechfleet.contract.status import JobError
from speechfleet.contract.steps import about_step
from speechfleet.scheduler.logs import with_fields
from speechfleet.store.jobs.leases import Claim
from speechfleet.worker.residency.faults import describe, is_out_of_memory

logger = logging.getLogger(__name__)

_MAX_MESSAGE = 2_000


@contextmanager
def needing_extra(extra: str = "worker") -> Iterator[None]:
    """Name the pip extra when one of our own imports fails. A failed import in a user's loader is left as it is."""
    try:
        yield
    except ModuleNotFoundError as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if not frame.f_globals["__name__"].startswith("speechfleet."):
            raise
        extras = ",".join(dict.fromkeys(["worker", extra]))
        raise FleetError("load_failed", f"{error}. Install speechfleet with `[{extras}]`.") from error


def about(claim: Claim) -> dict[str, Any]:
    """For the `extra` of a log line about a job."""
    fields = claim.record.fields
    return with_fields(job_id=claim.lease.job_id, unit=fields["unit"], key=fields.get("owner"))


def job_error(claim: Claim, error: Exception) -> JobError:
    record = claim.record
    if not isinstance(error, FleetError):
        # Only the frames are logged, since an exception's text may quote the job's input.
        frames = "".join(traceback.format_tb(error.__traceback__))
        logger.error(
            "Job %s raised %s at:\n%s",
            claim.lease.job_id,
            type(error).__name__,
            frames.rstrip(),
            extra=about(claim),
        )
        is_private = record.step_task == TranscribeRequest.task and "redact" in str(record.spec.fields)
        cause = type(error).__name__ if is_private else describe(error)
        error = FleetError("out_of_memory" if is_out_of_memory(error) else "unit_failed", cause)
    message = about_step(record.step, record.step_task, error.message) if record.step else error.message
    return JobError(code=error.code, message=message[:_MAX_MESSAGE])
