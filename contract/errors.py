"""Every error that the project raises on purpose."""

from pydantic import ValidationError

from speechfleet.contract.results import Result


class FleetError(Exception):
    """The root of all the project's errors. A bare Celery producer sees its `args`, which are `(code, message)`."""

    def __init__(self, code: str, message: str) -> None:
        # A file name in the message may hold undecodable bytes, which JSON can't carry.
        message = message.encode(errors="backslashreplace").decode()
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


class SettingsError(FleetError):
    """The settings can't be used."""


class FleetUnreachable(FleetError):
    """Redis or storage doesn't answer, or the embedded fleet can't start."""


class JobRefused(FleetError):
    """The job was not accepted, so it has no id and no record."""


class FleetBusy(JobRefused):
    """Admission held the job back for longer than the producer would wait, or the caller's key has reached a quota."""

    #: The name of the quota that refused the job, if one did.
    quota: str | None = None
    #: The seconds after which another try may be accepted.
    retry_after: float = 0


class JobFailed(FleetError):
    """The job was accepted, and ended in failure."""

    #: If a step failed: the result of the job's own task, with those of the finished steps under `then`.
    result: Result | None = None


class JobCancelled(FleetError):
    """The job was cancelled before it ended."""

    #: What had finished before a step was cancelled, as in `JobFailed`.
    result: Result | None = None


class UnknownJob(FleetError):
    """No job with this id has a record: the id is wrong, or the record has expired."""


class WaitTimeout(FleetError, TimeoutError):
    """The caller stopped waiting. The job goes on."""


def explain(error: ValidationError) -> str:
    """Say what pydantic refused without quoting the input, which may be a secret or a user's text."""
    faults = []
    for fault in error.errors():
        place = ".".join(str(key) for key in fault["loc"])
        reason = fault["msg"].removeprefix("Value error, ")
        faults.append(f"{place}: {reason}" if place else reason)
    return "; ".join(faults)
