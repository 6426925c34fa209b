"""Reading the child's replies so that they survive a lost connection to Redis.

Celery then resets its event loop, and forgets a reply that it has only partly read. It takes the rest for the start of
the next one, and never hears from the child again, which idles the worker for good.
"""

from collections.abc import Callable, Iterator
from typing import Any

from celery.concurrency import asynpool


class ResumingResultHandler(asynpool.ResultHandler):  # type: ignore[misc]
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        #: The child whose reply is partly read, and the generator that reads it.
        self._unfinished: tuple[Any, Iterator[None]] | None = None

    def _recv_message(
        self, add_reader: Callable[..., None], fd: int, callback: Callable[[Any], None]
    ) -> Iterator[None]:
        child = self.fileno_to_outq[fd]
        if self._unfinished and self._unfinished[0] is child:
            reading = self._unfinished[1]
        else:
            reading = super()._recv_message(add_reader, fd, callback)
        self._unfinished = None
        for _ in reading:
            self._unfinished = child, reading
            yield
            self._unfinished = None


def keep_partial_replies() -> None:
    """Call this before the pool starts."""
    asynpool.AsynPool.ResultHandler = ResumingResultHandler
