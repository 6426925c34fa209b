"""The exception with which any code that works on a part sends the part back to its queue."""

from dataclasses import dataclass


@dataclass(eq=False)
class Postponed(Exception):
    """The part is put back, and later resumes from what Redis has saved."""

    #: The delay before the part may be claimed again.
    seconds: float = 0
    #: The job's `activity` meanwhile, which tells its client what it is waiting for.
    activity: str = ""
    #: Whether the delay is a backoff after a transient fault. A part gets only so many of those.
    backoff: bool = False
    #: Whether this try is free. A part that uses up `MAX_TRIES` counted tries fails its job as `crashed`.
    refund: bool = True
