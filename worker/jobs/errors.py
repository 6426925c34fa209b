"""From any exception to the code and message that a job fails with."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from speechfleet.contract.errors import FleetError, JobCancelled
from speechfleet.contract.requests import TranscribeRequest
from speechfleet.contract.status import JobError
from speechfleet.contract.steps import about_step
from speechfleet.contract.transient import is_disk_full, is_transient
from speechfleet.scheduler.logs import with_fields
from speechfleet.store.jobs.leases import Claim, Refusal
from speechfleet.worker.jobs.postponed import Postponed
from speechfleet.worker.residency.faults import LoadFailed, describe, is_out_of_memory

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


class OtherStorage(FleetError):
    """The job's audio is in a storage that is not this worker's. Another worker may have it."""


@dataclass(eq=False)
class Fault(Exception):
    """An error as plain data. It can go to another process, and keeps no frames and no tensors alive."""

    code: str
    message: str
    #: Its code if it is one of ours, and otherwise its class.
    name: str
    is_transient: bool
    is_disk_full: bool
    #: Where it was raised, unless it is one of ours.
    frames: str | None

    @staticmethod
    def of(error: Exception) -> "Fault | Postponed":
        if isinstance(error, Fault | Postponed):
            return error
        if isinstance(error, LoadFailed):
            return Fault(error.code, error.message, error.code, error.passing, error.is_disk_full, None)
        traits = isinstance(error, OtherStorage) or is_transient(error), is_disk_full(error)
        if isinstance(error, FleetError):
            return Fault(error.code, error.message, error.code, *traits, None)
        code = "out_of_memory" if is_out_of_memory(error) else "unit_failed"
        frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
        return Fault(code, describe(error), type(error).__name__, *traits, frames)


def error_for(refusal: Refusal) -> Exception:
    if refusal == "behind":
        return Postponed()
    if refusal == "changed":
        return FleetError("bad_audio", "The recording changed while it was being read. Send it again.")
    return JobCancelled("cancelled", "The job is no longer wanted.")


def job_error(claim: Claim, fault: Fault) -> JobError:
    record, message = claim.record, fault.message
    if fault.frames is not None:
        # Only the frames are logged, since an exception's text may quote the job's input.
        logger.error("Job %s raised %s at:\n%s", record.job_id, fault.name, fault.frames, extra=about(claim))
        is_private = record.step_task == TranscribeRequest.task and record.spec.redacts
        message = fault.name if is_private else message.encode(errors="backslashreplace").decode()
    message = about_step(record.step, record.step_task, message) if record.step else message
    return JobError(code=fault.code, message=message[:_MAX_MESSAGE])
