"""How any code that works on a part sends it back to its queue."""

from dataclasses import dataclass


@dataclass(eq=False)
class Postponed(Exception):
    """The part is put back, and later resumes from what Redis has saved."""

    seconds: float = 0
    #: What the job then says that it waits for.
    activity: str = ""
    #: Whether this counts as one of the part's waits after a transient fault.
    backoff: bool = False
    #: Whether the part gets its try back.
    refund: bool = True
