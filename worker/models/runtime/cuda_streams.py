"""Running work on a CUDA stream other than the current one."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    # Without `torch.cuda.device`, leaving the stream's context would create a CUDA context on GPU 0.
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield
