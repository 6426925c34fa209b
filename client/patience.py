"""How a blocking call learns that the coroutine which it runs for has been cancelled."""

import threading
from contextvars import ContextVar

from speechfleet.contract.errors import WaitTimeout

abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)


def check_wanted() -> None:
    if (event := abandoned.get()) and event.is_set():
        raise WaitTimeout("wait_timeout", "Nobody waits for this any more.")
