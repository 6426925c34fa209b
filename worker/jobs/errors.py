"""Turning any exception into the code and message that a job fails with."""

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

_MAX_MESSAGE_CHARACTERS = 2_000


@contextmanager
def naming_missing_extra(extra: str = "worker") -> Iterator[None]:
    """Name the pip extra when one of our own imports fails. A failed import in a user's loader is left as it is."""
    try:
        yield
    except ModuleNotFoundError as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if not frame.f_globals["__name__"].startswith("speechfleet."):
            raise
        extras = ",".join(dict.fromkeys(["worker", extra]))
        raise FleetError("load_failed", f"{error}. Install speechfleet with `[{extras}]`.") from error


def log_fields(claim: Claim) -> dict[str, Any]:
    """The job's id, unit and key, to pass as the `extra` of a log line."""
    fields = claim.record.fields
    return with_fields(job_id=claim.lease.job_id, unit=fields["unit"], key=fields.get("owner"))


class StorageMismatch(FleetError):
    """The job's audio is in a storage that this worker isn't configured with. Another worker may be able to read it."""


@dataclass(eq=False)
class PartError(Exception):
    """An exception as plain data, which can be sent to another process and keeps no frames or tensors alive."""

    code: str
    message: str
    #: A name that is safe to log: a `FleetError`'s code, or any other exception's class name.
    name: str
    is_transient: bool
    is_disk_full: bool
    #: The formatted traceback of an unexpected exception. None for a `FleetError`.
    frames: str | None

    @staticmethod
    def of(error: Exception) -> "PartError | Postponed":
        if isinstance(error, PartError | Postponed):
            return error
        if isinstance(error, LoadFailed):
            return PartError(
                error.code, error.message, error.code, error.is_transient, error.is_disk_full, None
            )
        transient = isinstance(error, StorageMismatch) or is_transient(error)
        if isinstance(error, FleetError):
            return PartError(error.code, error.message, error.code, transient, is_disk_full(error), None)
        code = "out_of_memory" if is_out_of_memory(error) else "unit_failed"
        frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
        return PartError(code, describe(error), type(error).__name__, transient, is_disk_full(error), frames)


def refusal_error(refusal: Refusal) -> Exception:
    """The exception that ends a part when Redis refuses its write, or would refuse it."""
    if refusal == "behind":
        return Postponed()
    if refusal == "changed":
        return FleetError("bad_audio", "The recording changed while it was being read. Send it again.")
    return JobCancelled("cancelled", "The job is no longer wanted.")


def job_error(claim: Claim, error: PartError) -> JobError:
    """The error to store in the job's record. An unexpected exception's traceback is also logged."""
    record, message = claim.record, error.message
    if error.frames is not None:
        # Only the frames are logged, since an exception's text may quote the job's input.
        logger.error(
            "Job %s raised %s at:\n%s", record.job_id, error.name, error.frames, extra=log_fields(claim)
        )
        is_private = record.step_task == TranscribeRequest.task and record.spec.redacts
        message = error.name if is_private else message.encode(errors="backslashreplace").decode()
    if record.step:
        message = about_step(record.step, record.step_task, message)
    return JobError(code=error.code, message=message[:_MAX_MESSAGE_CHARACTERS])
