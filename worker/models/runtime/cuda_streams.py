"""Working on a CUDA stream beside the usual one."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    # Without the first, leaving would make a CUDA context on GPU 0.
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield
