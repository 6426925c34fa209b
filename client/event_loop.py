"""Running the client's operations for asyncio. They wait on the event loop, and take a thread only while they work."""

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

# Three pools, so that neither slow storage nor many waiting jobs can delay a single quick call.
CALLS, WAITS, FILES = (ThreadPoolExecutor(count, "speechfleet") for count in (16, 16, 32))
#: What `Waiter.next` returns for a generator that has ended.
END = object()


async def off_loop(call: Callable[[], T], undo: Undo = None, threads: Executor = CALLS) -> T:
    future = threads.submit(call)
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        if undo:
            future.add_done_callback(partial(_undo_if_succeeded, undo))
        raise


class Waiter:
    """Drives operations, and makes their blocking reads."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def finish(self, operation: Operation[T], threads: Executor = WAITS, undo: Undo = None) -> T:
        def with_result() -> Generator[Any, None, None]:
            yield (yield from operation)

        result: T = await self.next(with_result(), threads, undo)
        return result

    async def next(self, steps: Generator[Any, None, None], threads: Executor, undo: Undo = None) -> Any:
        """The generator's next item that is no `Wait`. If the caller is cancelled, the generator is closed."""

        def abandon(step: Any) -> None:
            steps.close()
            if undo and not isinstance(step, Wait):
                undo(step)

        task = asyncio.current_task()
        assert task
        cancels = task.cancelling()
        while isinstance(step := await off_loop(partial(next, steps, END), abandon, threads), Wait):
            try:
                await self._transport.wait(step)
                # redis-py waits with `asyncio.wait_for`, which in Python 3.11 can swallow a cancellation.
                if task.cancelling() > cancels:
                    raise asyncio.CancelledError
            except asyncio.CancelledError:
                _in_background(steps.close)
                raise
        return step


def _undo_if_succeeded(undo: Callable[[Any], object], call: Future[Any]) -> None:
    if not call.cancelled() and call.exception() is None:
        _in_background(partial(undo, call.result()))


def _in_background(clean_up: Callable[[], object]) -> None:
    """On a thread of its own, since the pools take no work once the interpreter is exiting."""
    threading.Thread(target=_ignoring_errors, args=[clean_up]).start()


def _ignoring_errors(call: Callable[[], object]) -> None:
    with suppress(FleetError):
        call()
