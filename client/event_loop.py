"""Running the client's operations under asyncio: waits happen on the event loop, and the work between on threads."""

import asyncio
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from speechfleet.client.transports.base import Transport
from speechfleet.contract.errors import FleetError
from speechfleet.store.redis.waits import Operation, Wait

T = TypeVar("T")
#: Undoes a call that succeeded after its caller was cancelled.
Undo = Callable[[Any], object] | None

# The pools are separate so that neither slow storage nor many waiting jobs can delay a single quick call.
CALL_THREADS = ThreadPoolExecutor(16, "speechfleet")
WAIT_THREADS = ThreadPoolExecutor(16, "speechfleet")
FILE_THREADS = ThreadPoolExecutor(32, "speechfleet")
#: What `OperationDriver.next` returns for a generator that has ended.
END = object()


async def off_loop(call: Callable[[], T], undo: Undo = None, threads: Executor = CALL_THREADS) -> T:
    """Await a blocking call on a thread. If the caller is cancelled first, `undo` later gets the call's result."""
    future = threads.submit(call)
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        if undo:
            future.add_done_callback(partial(_undo_if_succeeded, undo))
        raise


class OperationDriver:
    """Advances an `Operation` on a thread, and awaits each `Wait` that it yields on the event loop."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def finish(self, operation: Operation[T], threads: Executor = WAIT_THREADS, undo: Undo = None) -> T:
        def with_result() -> Generator[Any, None, None]:
            yield (yield from operation)

        result: T = await self.next(with_result(), threads, undo)
        return result

    async def next(self, generator: Generator[Any, None, None], threads: Executor, undo: Undo = None) -> Any:
        """The generator's next item that is not a `Wait`. If the caller is cancelled, the generator is closed."""

        def abandon(item: Any) -> None:
            generator.close()
            if undo and not isinstance(item, Wait):
                undo(item)

        task = asyncio.current_task()
        assert task
        cancellations = task.cancelling()
        while True:
            item = await off_loop(partial(next, generator, END), abandon, threads)
            if not isinstance(item, Wait):
                return item
            try:
                await self._transport.wait(item)
                # In Python 3.11, redis-py's `asyncio.wait_for` can swallow a cancellation, so it is raised again here.
                if task.cancelling() > cancellations:
                    raise asyncio.CancelledError
            except asyncio.CancelledError:
                _in_background(generator.close)
                raise


def _undo_if_succeeded(undo: Callable[[Any], object], call: Future[Any]) -> None:
    if not call.cancelled() and call.exception() is None:
        _in_background(partial(undo, call.result()))


def _in_background(clean_up: Callable[[], object]) -> None:
    """Clean up on a new thread, since the pools accept no work once the interpreter is exiting."""
    threading.Thread(target=_ignoring_errors, args=[clean_up]).start()


def _ignoring_errors(call: Callable[[], object]) -> None:
    with suppress(FleetError):
        call()
