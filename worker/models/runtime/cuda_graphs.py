"""Replaying a decoding step as a CUDA graph, which launches its hundreds of small kernels with one call.

A step takes sizes, and changes tensors in place. It must not wait for the device, and those tensors must never move.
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

Step = Callable[..., object]


class Recorder:
    """Records graphs that share their scratch memory, and that must all be dropped together."""

    _live: ClassVar["weakref.WeakSet[Recorder]"] = weakref.WeakSet()
    _streams: ClassVar[list[torch.cuda.Stream]] = []

    def __init__(self, device: torch.device) -> None:
        # cuBLAS has a workspace for each stream. Newer versions of torch free it with any graph from that stream, so
        # no two recorders may share one. Older versions never do, so a stream is used again.
        taken = {each._stream for each in self._live}
        if not (free := [each for each in self._streams if each.device == device and each not in taken]):
            self._streams.extend(free := [torch.cuda.Stream(device)])
        self._stream: torch.cuda.Stream = free[0]
        self._pool = torch.cuda.graph_pool_handle()
        self._live.add(self)

    def warm_up(self, step: Step) -> None:
        """Run it on the recording stream, so that the libraries set up there what they can't while recording."""
        usual = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(usual)
        try:
            with on_stream(self._stream):
                step()
        finally:
            usual.wait_stream(self._stream)

    def record(self, step: Step) -> Step:
        """Nothing runs until the result is called."""
        graph = torch.cuda.CUDAGraph()
        with on_stream(self._stream), _no_collection():
            # Other threads may go on using the GPU.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                step()
            except BaseException:
                with suppress(RuntimeError):
                    graph.capture_end()
                raise
            graph.capture_end()
        replay: Step = graph.replay
        return replay


@contextmanager
def _no_collection() -> Iterator[None]:
    """To destroy an old graph would spoil the recording of a new one."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def recorder_for(device: torch.device) -> Recorder | None:
    return Recorder(device) if device.type == "cuda" else None


class StepGraphs:
    """One engine's graphs. Each set of sizes is recorded at its first use, so that a load records only one."""

    def __init__(self, device: torch.device, title: str) -> None:
        self._device, self._title = device, title
        self._replays: dict[tuple[int, ...], Step] = {}
        self._recorder = recorder_for(device)

    @property
    def is_on(self) -> bool:
        return self._recorder is not None

    def bucket(self, size: int, buckets: Sequence[int]) -> int:
        """The size to run with. The last bucket is the largest. Apple's GPU too keeps a graph for each shape."""
        is_exact = self._device.type == "cpu" and not self.is_on
        return size if is_exact else next(each for each in buckets if each >= size)

    def run(self, step: Step, *sizes: int) -> None:
        if self._recorder is None:
            step(*sizes)
        elif sizes in self._replays:
            self._replays[sizes]()
        else:
            self._recorder.warm_up(partial(step, *sizes))
            try:
                self._replays[sizes] = self._recorder.record(partial(step, *sizes))
            except Exception as error:
                self._recover(error)

    def verify(self, step: Step, sizes: Sequence[int], start: Step, outputs: Sequence[torch.Tensor]) -> None:
        """Compare a replay with the eager step, and turn graphs off unless they agree. `start` resets the tensors."""

        def after_two(advance: Step) -> list[torch.Tensor]:
            start()
            for _ in range(2):  # The second is the replay, of other values than were recorded.
                advance(*sizes)
            return [each.to(torch.float32, copy=True) for each in outputs]

        if not self.is_on:
            return
        eager = after_two(step)
        try:
            replayed = after_two(partial(self.run, step))
            if not all(map(partial(torch.allclose, rtol=0, atol=0.02), eager, replayed)):
                raise RuntimeError("a replay gave other values than the eager step")
        except Exception as error:
            self._recover(error)

    def _recover(self, error: Exception) -> None:
        self._replays.clear()
        if is_out_of_memory(error) or is_sticky(error):
            self._recorder = recorder_for(self._device)
            raise error
        self._recorder = None
        logger.warning("%s decodes without CUDA graphs, which is slower: %s", self._title, describe(error))
