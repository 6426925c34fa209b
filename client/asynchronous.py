"""`Fleet`, `Job` and `Voices` for asyncio. Each method is derived from the plain client's, so the two can't differ."""

import asyncio
import inspect
import os
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial, wraps
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from speechfleet.client.event_loop import CALLS, END, FILES, WAITS, Waiter, off_loop
from speechfleet.client.fleet import Fleet
from speechfleet.client.hold import Hold
from speechfleet.client.job import Job, Outcome
from speechfleet.client.options import Options, split_arguments
from speechfleet.client.voices import Voices
from speechfleet.contract.errors import WaitTimeout
from speechfleet.contract.requests import REQUESTS, Request, SpeakRequest
from speechfleet.contract.status import BatchStatus, State

P = ParamSpec("P")
T = TypeVar("T")
Inner = TypeVar("Inner")


def _awaitable(
    method: Callable[Concatenate[Inner, P], T], threads: Executor | None = CALLS
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    """With no `threads`, each call gets its own, since it may take hours."""

    @wraps(method)
    async def call(self: Any, /, *args: P.args, **options: P.kwargs) -> T:
        bound = partial(method, await self._inner(), *args, **options)
        return await off_loop(bound, threads=threads or ThreadPoolExecutor(1))

    return call


def _sending(
    method: Callable[Concatenate[Fleet, P], Job[Outcome]],
) -> Callable[Concatenate["AsyncFleet", P], Coroutine[Any, Any, "AsyncJob[Outcome]"]]:
    kind, signature = REQUESTS[f"speechfleet.{method.__name__}"], inspect.signature(method)

    @wraps(method)
    async def call(self: "AsyncFleet", /, *args: P.args, **options: P.kwargs) -> "AsyncJob[Outcome]":
        _, *given = signature.bind(self, *args, **options).arguments.items()
        arguments = dict(given)
        unknown = arguments.pop("fields", {})
        return await self._submit(kind, *split_arguments(kind, arguments | unknown))

    return call


class AsyncJob(Generic[Outcome]):
    """Cancelling a task that waits for it leaves the job running."""

    def __init__(self, job: Job[Outcome], waiter: Waiter) -> None:
        self.id, self._job, self._waiter = job.id, job, waiter

    def __repr__(self) -> str:
        return f"AsyncJob({self.id!r})"

    info = _awaitable(Job.info)
    cancel = _awaitable(Job.cancel)
    retry = _awaitable(Job.retry)
    delete = _awaitable(Job.delete, FILES)

    @property
    async def state(self) -> State:
        return await off_loop(lambda: self._job.state)

    async def result(self, timeout: float | None = None) -> Outcome:
        return await self._waiter.finish(self._job._result(timeout))

    async def save(self, path: str | os.PathLike[str], timeout: float | None = None) -> Outcome:
        await self.result(timeout)
        return await off_loop(partial(self._job.save, path), threads=FILES)

    async def stream(self, timeout: float | None = None) -> AsyncGenerator[Any, None]:
        is_speech = await self._waiter.finish(self._job._find_task(timeout)) == SpeakRequest.task
        steps = self._job._stream(timeout)
        while (item := await self._waiter.next(steps, FILES if is_speech else WAITS)) is not END:
            yield item

    async def _inner(self) -> Job[Outcome]:
        return self._job


class AsyncVoices:
    def __init__(self, fleet: "AsyncFleet") -> None:
        self._fleet = fleet

    list = _awaitable(Voices.list)
    add = _awaitable(Voices.add, FILES)
    remove = _awaitable(Voices.remove, FILES)
    export = _awaitable(Voices.export, FILES)
    import_ = _awaitable(Voices.import_, FILES)

    async def _inner(self) -> Voices:
        return (await self._fleet._inner()).voices


class AsyncFleet:
    """The same methods as `Fleet`, to be awaited. It connects, or starts the embedded fleet, when it is first used."""

    def __init__(
        self,
        redis_url: str | None = None,
        *,
        gateway_url: str | None = None,
        api_key: str | None = None,
        config: str | os.PathLike[str] | None = None,
    ) -> None:
        self._open: Callable[[], Fleet] = partial(
            Fleet, redis_url, gateway_url=gateway_url, api_key=api_key, config=config
        )
        self._fleet: Fleet | None = None
        self._opening = asyncio.Lock()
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
    usage = _awaitable(Fleet.usage)
    evict = _awaitable(Fleet.evict, None)

    async def job(self, id: str) -> AsyncJob[Any]:
        return AsyncJob(await off_loop(partial((await self._inner()).job, id)), self._waiter)

    async def hold(self, unit: str) -> Hold:
        return await off_loop(partial((await self._inner()).hold, unit), Hold.release)

    async def batch(
        self, source: str | os.PathLike[str], out: str | os.PathLike[str], **options: Any
    ) -> BatchStatus:
        """`progress` is called on the event loop. Cancelling it stops the batch, as Ctrl-C would."""
        loop, listener, cancelled = (
            asyncio.get_running_loop(),
            options.pop("progress", None),
            threading.Event(),
        )

        def progress(status: BatchStatus) -> None:
            if cancelled.is_set():
                raise WaitTimeout("wait_timeout", "The batch's caller was cancelled.")
            if listener:
                loop.call_soon_threadsafe(listener, status)

        try:
            run = partial((await self._inner()).batch, source, out, progress=progress, **options)
            return await off_loop(run, threads=ThreadPoolExecutor(1))
        finally:
            cancelled.set()

    async def close(self) -> None:
        if self._fleet:
            await self._fleet._transport.close_waits()
            await off_loop(self._fleet.close)

    async def _inner(self) -> Fleet:
        async with self._opening:
            if self._fleet is None:
                self._fleet = await off_loop(self._open, Fleet.close)
                self._waiter = Waiter(self._fleet._transport)
        return self._fleet

    async def _submit(
        self, kind: type[Request], fields: Mapping[str, Any], options: Options, audio: Any
    ) -> AsyncJob[Any]:
        submission = (await self._inner())._submission(kind, fields, options, audio)
        undo = None if options.can_be_found_again else Job.cancel
        job = await self._waiter.finish(submission, WAITS if audio is None else FILES, undo)
        return AsyncJob(job, self._waiter)
