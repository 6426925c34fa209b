"""`Fleet`, `Job` and `Voices` for asyncio. Methods are derived from the blocking client's, so the two stay alike."""

import asyncio
import inspect
import os
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial, wraps
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from speechfleet.client.event_loop import (
    CALL_THREADS,
    END,
    FILE_THREADS,
    WAIT_THREADS,
    OperationDriver,
    off_loop,
)
from speechfleet.client.fleet import Fleet
from speechfleet.client.hold import Hold
from speechfleet.client.job import Job, Outcome
from speechfleet.client.options import SubmitOptions, split_arguments
from speechfleet.client.voices import Voices
from speechfleet.contract.errors import WaitTimeout
from speechfleet.contract.requests import REQUESTS, Request, SpeakRequest
from speechfleet.contract.status import BatchStatus, State

P = ParamSpec("P")
T = TypeVar("T")
Blocking = TypeVar("Blocking")


def _on_thread(
    method: Callable[Concatenate[Blocking, P], T], threads: Executor | None = CALL_THREADS
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    """Make a blocking method awaitable. `threads=None` gives each call its own thread, for calls that take hours."""

    @wraps(method)
    async def call(self: Any, /, *args: P.args, **options: P.kwargs) -> T:
        bound = partial(method, await self._blocking(), *args, **options)
        return await off_loop(bound, threads=threads or ThreadPoolExecutor(1))

    return call


def _job_method(
    method: Callable[Concatenate[Fleet, P], Job[Outcome]],
) -> Callable[Concatenate["AsyncFleet", P], Coroutine[Any, Any, "AsyncJob[Outcome]"]]:
    """The asyncio form of a `Fleet` method that sends a job. It waits for admission without holding a thread."""
    request_type = REQUESTS[f"speechfleet.{method.__name__}"]
    signature = inspect.signature(method)

    @wraps(method)
    async def call(self: "AsyncFleet", /, *args: P.args, **options: P.kwargs) -> "AsyncJob[Outcome]":
        arguments = signature.bind(self, *args, **options).arguments
        del arguments["self"]
        # The method's signature lists every valid keyword, so `**fields` collects only unknown ones. They are passed on
        # so that validation refuses them.
        unknown = arguments.pop("fields", {})
        return await self._submit(request_type, *split_arguments(request_type, arguments | unknown))

    return call


class AsyncJob(Generic[Outcome]):
    """A `Job` whose methods are awaited. Cancelling an asyncio task that waits for the job leaves the job running."""

    def __init__(self, job: Job[Outcome], driver: OperationDriver) -> None:
        self.id = job.id
        self._job = job
        self._driver = driver

    def __repr__(self) -> str:
        return f"AsyncJob({self.id!r})"

    info = _on_thread(Job.info)
    edit = _on_thread(Job.edit, FILE_THREADS)
    cancel = _on_thread(Job.cancel)
    retry = _on_thread(Job.retry)
    delete = _on_thread(Job.delete, FILE_THREADS)

    @property
    async def state(self) -> State:
        return await off_loop(lambda: self._job.state)

    async def result(self, timeout: float | None = None) -> Outcome:
        return await self._driver.finish(self._job._result(timeout))

    async def save(self, path: str | os.PathLike[str], timeout: float | None = None) -> Outcome:
        await self.result(timeout)
        return await off_loop(partial(self._job.save, path), threads=FILE_THREADS)

    async def stream(self, timeout: float | None = None) -> AsyncGenerator[Any, None]:
        task = await self._driver.finish(self._job._find_task(timeout))
        threads = FILE_THREADS if task == SpeakRequest.task else WAIT_THREADS  # Speech is read from storage.
        outputs = self._job._stream(timeout)
        while (output := await self._driver.next(outputs, threads)) is not END:
            yield output

    async def _blocking(self) -> Job[Outcome]:
        return self._job


class AsyncVoices:
    def __init__(self, fleet: "AsyncFleet") -> None:
        self._fleet = fleet

    list = _on_thread(Voices.list)
    add = _on_thread(Voices.add, FILE_THREADS)
    remove = _on_thread(Voices.remove, FILE_THREADS)
    export = _on_thread(Voices.export, FILE_THREADS)
    import_ = _on_thread(Voices.import_, FILE_THREADS)

    async def _blocking(self) -> Voices:
        return (await self._fleet._blocking()).voices


class AsyncFleet:
    """A `Fleet` whose methods are awaited. It connects, or starts the embedded fleet, on first use."""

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
        await self._blocking()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    transcribe = _job_method(Fleet.transcribe)
    align = _job_method(Fleet.align)
    diarize = _job_method(Fleet.diarize)
    speak = _job_method(Fleet.speak)
    generate = _job_method(Fleet.generate)
    call = _job_method(Fleet.call)
    jobs = _on_thread(Fleet.jobs)
    status = _on_thread(Fleet.status)
    usage = _on_thread(Fleet.usage)
    evict = _on_thread(Fleet.evict, None)

    async def job(self, id: str) -> AsyncJob[Any]:
        fleet = await self._blocking()
        return AsyncJob(await off_loop(partial(fleet.job, id)), self._driver)

    async def hold(self, unit: str) -> Hold:
        fleet = await self._blocking()
        return await off_loop(partial(fleet.hold, unit), Hold.release)

    async def batch(
        self, source: str | os.PathLike[str], out: str | os.PathLike[str], **options: Any
    ) -> BatchStatus:
        """`progress` is called on the event loop. Cancelling the awaiting task stops the batch, as Ctrl-C would."""
        loop = asyncio.get_running_loop()
        listener = options.pop("progress", None)
        cancelled = threading.Event()

        def progress(status: BatchStatus) -> None:
            if cancelled.is_set():
                raise WaitTimeout("wait_timeout", "The batch's caller was cancelled.")
            if listener:
                loop.call_soon_threadsafe(listener, status)

        try:
            fleet = await self._blocking()
            run = partial(fleet.batch, source, out, progress=progress, **options)
            return await off_loop(run, threads=ThreadPoolExecutor(1))
        finally:
            cancelled.set()

    async def close(self) -> None:
        if self._fleet:
            await self._fleet._transport.close_waits()
            await off_loop(self._fleet.close)

    async def _blocking(self) -> Fleet:
        async with self._opening:
            if self._fleet is None:
                self._fleet = await off_loop(self._open, Fleet.close)
                self._driver = OperationDriver(self._fleet._transport)
        return self._fleet

    async def _submit(
        self, request_type: type[Request], fields: Mapping[str, Any], options: SubmitOptions, audio: Any
    ) -> AsyncJob[Any]:
        fleet = await self._blocking()
        operation = fleet._submit_operation(request_type, fields, options, audio)
        # A cancelled caller never learns its job's id, so the job is cancelled too. An idempotent job is left running,
        # since sending the request again finds it.
        undo = None if options.is_idempotent else Job.cancel
        job = await self._driver.finish(operation, WAIT_THREADS if audio is None else FILE_THREADS, undo)
        return AsyncJob(job, self._driver)
