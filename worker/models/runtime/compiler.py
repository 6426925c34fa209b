"""The program that compiles one function for `compiled.py`, which sends the function and its examples on stdin.

It is a process of its own because compiling holds the GIL for a minute, and leaves much memory behind.
"""

import io
import os
import signal
import sys
from functools import partial
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

from speechfleet.worker.models.runtime.compiled import BUILD_FILE
from speechfleet.worker.models.runtime.conversions import converted
from speechfleet.worker.models.runtime.torch_layers import inference

_MAX_SECONDS = 900


@inference()
def write_build(job: bytes, folder: Path) -> None:
    function, (typical, other), threads = torch.load(io.BytesIO(job), weights_only=False)
    torch.set_num_threads(threads)
    for tensor, twin in zip(tree_leaves(typical), tree_leaves(other), strict=True):
        if isinstance(tensor, torch.Tensor):
            axes = [axis for axis in range(tensor.ndim) if tensor.shape[axis] != twin.shape[axis]]
            torch._dynamo.maybe_mark_dynamic(tensor, axes)
    build = torch.compile(function, fullgraph=True).aot_compile((typical, {}))
    # The first call tunes the kernels, and leaves the result in Inductor's cache.
    build(*typical)
    build.save_compiled_function(str(folder / BUILD_FILE))


if __name__ == "__main__":
    source, cache, recipe = sys.argv[1:]
    # The process may outlive an evicted unit, so that the next load finds the build. It must still end.
    signal.alarm(_MAX_SECONDS)
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    converted(Path(source), Path(cache), recipe, partial(write_build, sys.stdin.buffer.read()))
