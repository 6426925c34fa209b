"""Running work on a CUDA stream other than the current one."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch


@contextmanager
def on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    # Without `torch.cuda.device`, leaving the stream's context would create a CUDA context on GPU 0.
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield


def after_queued_work(stream: torch.cuda.Stream) -> AbstractContextManager[None]:
    """A context for later use, in which `stream` runs after the work that is queued now, and beside any later work."""
    done = torch.cuda.current_stream(stream.device).record_event()

    @contextmanager
    def context() -> Iterator[None]:
        stream.wait_event(done)
        with on_stream(stream):
            yield

    return context()
