"""Replaying a function, such as a decode step, as a CUDA graph, which launches hundreds of kernels with one call.

The function takes only sizes, and changes tensors in place. It must not synchronise with the GPU, and those tensors
must stay at fixed addresses.
"""

import gc
import logging
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import ClassVar

import torch

from speechfleet.worker.models.runtime.cuda_streams import on_stream
from speechfleet.worker.residency.faults import describe, is_out_of_memory, is_sticky

logger = logging.getLogger(__name__)

Function = Callable[..., object]


class Recorder:
    """Records graphs that share one memory pool, and so must all be dropped together."""

    _live: ClassVar["weakref.WeakSet[Recorder]"] = weakref.WeakSet()
    _streams: ClassVar[list[torch.cuda.Stream]] = []

    def __init__(self, device: torch.device, priority: int) -> None:
        # Take a stream that no live recorder has, reusing a dead recorder's if possible. cuBLAS has a workspace for
        # each stream. Newer torch frees it along with any graph from that stream, which would break another recorder's
        # graphs. Older torch never frees it, so each new stream would leak one.
        taken = {each._stream for each in self._live}
        alike = (each for each in self._streams if (each.device, each.priority) == (device, priority))
        free = [each for each in alike if each not in taken]
        if not free:
            free = [torch.cuda.Stream(device, priority)]
            self._streams.extend(free)
        self._stream: torch.cuda.Stream = free[0]
        self._pool = torch.cuda.graph_pool_handle()
        self._live.add(self)

    def warm_up(self, function: Function) -> None:
        """Run the function on the recording stream, so that libraries do the setup that a recording forbids."""
        current = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(current)
        try:
            with on_stream(self._stream):
                function()
        finally:
            current.wait_stream(self._stream)

    def record(self, function: Function) -> Function:
        """Record the function without running it, and return a function that replays it."""
        graph = torch.cuda.CUDAGraph()
        with on_stream(self._stream), _gc_paused():
            # "thread_local" lets other threads go on using the GPU during the recording.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                function()
            except BaseException:
                with suppress(RuntimeError):
                    graph.capture_end()
                raise
            graph.capture_end()
        replay: Function = graph.replay
        return replay


@contextmanager
def _gc_paused() -> Iterator[None]:
    """Pause garbage collection, since destroying an old graph would spoil the recording of a new one."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def recorder_for(device: torch.device, priority: int) -> Recorder | None:
    return Recorder(device, priority) if device.type == "cuda" else None


class CudaGraphs:
    """The CUDA graphs of one function, one for each set of sizes.

    A graph is recorded when its sizes are first used, so that loading a unit needn't record them all.
    """

    def __init__(self, device: torch.device, title: str, priority: int = 0) -> None:
        """A graph's kernels keep the `priority` of the CUDA stream that they were recorded on."""
        self._device = device
        self._priority = priority
        self._title = title
        self._replays: dict[tuple[int, ...], Function] = {}
        self._recorder = recorder_for(device, priority)

    @property
    def is_on(self) -> bool:
        return self._recorder is not None

    def bucket(self, size: int, buckets: Sequence[int]) -> int:
        """Round `size` up to one of the ascending `buckets`, which limits the number of graphs.

        Sizes are rounded on Apple's GPU too, since MPS compiles for each shape. Only a CPU keeps the exact size.
        """
        is_exact = self._device.type == "cpu" and not self.is_on
        return size if is_exact else next(each for each in buckets if each >= size)

    def run(self, function: Function, *sizes: int) -> None:
        """Run the function once, by replaying its graph for these sizes. With none yet, run eagerly and record one."""
        if self._recorder is None:
            function(*sizes)
        elif sizes in self._replays:
            self._replays[sizes]()
        else:
            self._recorder.warm_up(partial(function, *sizes))
            try:
                self._replays[sizes] = self._recorder.record(partial(function, *sizes))
            except Exception as error:
                self._recover(error)

    def verify(
        self, function: Function, sizes: Sequence[int], start: Function, outputs: Sequence[torch.Tensor]
    ) -> None:
        """Compare a replay with an eager run, and turn graphs off unless they agree. `start` resets the tensors."""

        def after_two(advance: Function) -> list[torch.Tensor]:
            start()
            # The first call records the graph. The second replays it on new inputs, which is what we compare.
            for _ in range(2):
                advance(*sizes)
            return [each.to(torch.float32, copy=True) for each in outputs]

        if not self.is_on:
            return
        eager = after_two(function)
        try:
            replayed = after_two(partial(self.run, function))
            if not all(map(partial(torch.allclose, rtol=0, atol=0.02), eager, replayed)):
                raise RuntimeError("a replay gave other values than an eager run")
        except Exception as error:
            self._recover(error)

    def clear(self) -> None:
        """Drop all graphs and their memory, as when the function has changed. They are recorded again when needed."""
        self._replays.clear()
        if self.is_on:
            self._recorder = recorder_for(self._device, self._priority)

    def _recover(self, error: Exception) -> None:
        """Drop all graphs after an error, and turn graphs off.

        Out-of-memory and sticky CUDA errors (which break the process's context) are raised, and leave graphs on.
        """
        self.clear()
        if is_out_of_memory(error) or is_sticky(error):
            raise error
        self._recorder = None
        logger.warning("%s decodes without CUDA graphs, which is slower: %s", self._title, describe(error))
