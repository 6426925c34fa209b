"""Every error that the project raises on purpose."""

from pydantic import ValidationError


class FleetError(Exception):
    """The root error. Its `args` are `(code, message)`, which is what a bare Celery producer sees."""

    def __init__(self, code: str, message: str) -> None:
        # A file's name may hold bytes that are not text, and a message must survive JSON.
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
    """A limit of admission held the job back for longer than the producer would wait, or a key is at a quota."""

    #: The quota's name, and the seconds after which another try may pass it.
    quota: str | None = None
    retry_after: float = 0


class JobFailed(FleetError):
    """The job was accepted, and ended in failure."""


class JobCancelled(FleetError):
    """The job was cancelled before it ended."""


class UnknownJob(FleetError):
    """No record has this id."""


class WaitTimeout(FleetError, TimeoutError):
    """The caller stopped waiting. The job goes on."""


def explain(error: ValidationError) -> str:
    """Say what pydantic refused without quoting the input, which may be a secret or a user's text."""
    faults = []
    for fault in error.errors():
        place = ".".join(str(step) for step in fault["loc"])
        reason = fault["msg"].removeprefix("Value error, ")
        faults.append(f"{place}: {reason}" if place else reason)
    return "; ".join(faults)
