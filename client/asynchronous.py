"""`Fleet` for asyncio. Each call runs on a thread, so both clients have one way to the fleet."""

import asyncio
import contextvars
import math
import os
import threading
import time
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial, wraps
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from speechfleet.client.fleet import Fleet
from speechfleet.client.job import Job, Outcome
from speechfleet.client.patience import abandoned, check_wanted
from speechfleet.client.residency import Hold
from speechfleet.client.voices import Voices
from speechfleet.contract.errors import FleetError, WaitTimeout
from speechfleet.contract.status import BatchStatus, State

P = ParamSpec("P")
T = TypeVar("T")
Inner = TypeVar("Inner")

#: More waits for a result than this take turns, each for `_TURN_SECONDS`.
_MOST_WAITS, _TURN_SECONDS = 512, 1
_END = object()
_threads = ThreadPoolExecutor(4 * _MOST_WAITS, "speechfleet")


async def off_loop(call: Callable[[], T], undo: Callable[[T], object] | None = None) -> T:
    """If its caller is cancelled, the call's waits end. Should it succeed all the same, `undo` gets its result."""
    context, given_up = contextvars.copy_context(), threading.Event()
    context.run(abandoned.set, given_up)
    future = _threads.submit(context.run, call)

    def give_up(done: Future[T]) -> None:
        if undo and not done.cancelled() and done.exception() is None:
            threading.Thread(target=_quietly, args=[partial(undo, done.result())]).start()

    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        given_up.set()
        future.add_done_callback(give_up)
        raise


def _quietly(call: Callable[[], object]) -> None:
    with suppress(FleetError):
        call()


def _awaitable(
    method: Callable[Concatenate[Inner, P], T],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    @wraps(method)
    async def call(self: Any, /, *args: P.args, **options: P.kwargs) -> T:
        return await off_loop(partial(method, await self._inner(), *args, **options))

    return call


def _sending(
    method: Callable[Concatenate[Fleet, P], Job[Outcome]],
) -> Callable[Concatenate["AsyncFleet", P], Coroutine[Any, Any, "AsyncJob[Outcome]"]]:
    @wraps(method)
    async def call(self: "AsyncFleet", /, *args: P.args, **options: P.kwargs) -> "AsyncJob[Outcome]":
        send = partial(method, await self._inner(), *args, **options)
        # With no key, a caller who is cancelled will never learn the job's id.
        return self._wrap(await off_loop(send, None if options.get("idempotency_key") else Job.cancel))

    return call


class AsyncJob(Generic[Outcome]):
    """Cancelling a task that waits for it leaves the job running."""

    def __init__(self, job: Job[Outcome], waits: asyncio.Semaphore) -> None:
        self.id, self._job, self._waits = job.id, job, waits

    def __repr__(self) -> str:
        return f"AsyncJob({self.id!r})"

    info = _awaitable(Job.info)
    cancel = _awaitable(Job.cancel)
    retry = _awaitable(Job.retry)
    delete = _awaitable(Job.delete)

    @property
    async def state(self) -> State:
        return await off_loop(lambda: self._job.state)

    async def result(self, timeout: float | None = None) -> Outcome:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while True:
            async with self._waits:
                try:
                    return await off_loop(
                        partial(self._job.result, min(_TURN_SECONDS, deadline - time.monotonic()))
                    )
                except WaitTimeout as waited:
                    if time.monotonic() >= deadline:
                        message = f"Job {self.id} has not ended after {timeout:g} s."
                        raise WaitTimeout("wait_timeout", message) from waited.__cause__

    async def save(self, path: str | os.PathLike[str], timeout: float | None = None) -> Outcome:
        await self.result(timeout)
        return await off_loop(partial(self._job.save, path))

    async def stream(self, timeout: float | None = None) -> AsyncGenerator[Any, None]:
        runs: Iterator[Any] = Job[Any](self.id, self._job._link).stream(timeout)
        while (run := await off_loop(partial(next, runs, _END))) is not _END:
            yield run

    async def _inner(self) -> Job[Outcome]:
        return self._job


class AsyncVoices:
    def __init__(self, fleet: "AsyncFleet") -> None:
        self._fleet = fleet

    list = _awaitable(Voices.list)
    add = _awaitable(Voices.add)
    remove = _awaitable(Voices.remove)
    export = _awaitable(Voices.export)
    import_ = _awaitable(Voices.import_)

    async def _inner(self) -> Voices:
        return (await self._fleet._inner()).voices


class AsyncFleet:
    """The same methods as `Fleet`, to be awaited. It connects, or starts the embedded fleet, when it is first used."""

    def __init__(self, redis_url: str | None = None, *, config: str | os.PathLike[str] | None = None) -> None:
        self._open = partial(Fleet, redis_url, config=config)
        self._fleet: Fleet | None = None
        self._opening, self._waits = asyncio.Lock(), asyncio.Semaphore(_MOST_WAITS)
        self.voices = AsyncVoices(self)

    async def __aenter__(self) -> Self:
        await self._inner()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    transcribe = _sending(Fleet.transcribe)
    align = _sending(Fleet.align)
    diarize = _sending(Fleet.diarize)
    speak = _sending(Fleet.speak)
    generate = _sending(Fleet.generate)
    call = _sending(Fleet.call)
    jobs = _awaitable(Fleet.jobs)
    status = _awaitable(Fleet.status)
    evict = _awaitable(Fleet.evict)

    async def job(self, id: str) -> AsyncJob[Any]:
        return self._wrap(await off_loop(partial((await self._inner()).job, id)))

    async def hold(self, unit: str) -> Hold:
        return await off_loop(partial((await self._inner()).hold, unit), Hold.release)

    async def batch(
        self, source: str | os.PathLike[str], out: str | os.PathLike[str], **options: Any
    ) -> BatchStatus:
        """`progress` is called on the event loop. Cancelling it stops the batch, as Ctrl-C would."""
        loop, listener = asyncio.get_running_loop(), options.pop("progress", None)

        def progress(status: BatchStatus) -> None:
            check_wanted()
            if listener:
                loop.call_soon_threadsafe(listener, status)

        return await off_loop(partial((await self._inner()).batch, source, out, progress=progress, **options))

    async def close(self) -> None:
        if self._fleet:
            await off_loop(self._fleet.close)

    async def _inner(self) -> Fleet:
        async with self._opening:
            self._fleet = self._fleet or await off_loop(self._open, Fleet.close)
        return self._fleet

    def _wrap(self, job: Job[Outcome]) -> AsyncJob[Outcome]:
        return AsyncJob(job, self._waits)
