"""A function that runs eagerly until `torch.compile`'s build of it is ready, and wherever that build fails.

Compiling takes far longer than a load may, so it is treated like a conversion: another process does it once
(`compiler.py`), and the result is kept in the cache.
"""

import inspect
import io
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Literal, Self, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from speechfleet.worker.models.base import LoadContext
from speechfleet.worker.models.runtime.conversions import conversion_folder, digest
from speechfleet.worker.residency.faults import describe, is_out_of_memory, is_sticky

logger = logging.getLogger(__name__)

ResultT = TypeVar("ResultT")
#: Makes two sets of arguments for a function, the first of a typical size. Sizes that differ between them stay dynamic.
Examples = Callable[[], tuple[tuple[Any, ...], tuple[Any, ...]]]

BUILD_FILE = "function.pt"
#: Reading a build imports torch's compiler, which holds the GIL for seconds. The jobs that caused the load go first.
_DELAY_SECONDS = 5
#: The share of an output's rows that may differ from the eager ones, since rounding can flip an argmax.
_MAX_DIFFERING_SHARE = 0.05
#: One function compiles at a time, since each compiler has a CUDA context of its own.
_one_at_a_time = threading.Lock()


@dataclass(frozen=True)
class Compiling:
    """Where a unit's builds are kept, and whether its load waits for them."""

    cache: Path
    device: torch.device
    is_awaited: bool

    @classmethod
    def of(cls, setting: bool | Literal["auto"], context: LoadContext) -> Self | None:
        """None if the unit's `compile` setting turns compiling off on its device."""
        device = torch.device(context.device)
        is_on = device.type == "cuda" if setting == "auto" else setting
        return cls(context.cache, device, context.awaits_compiling) if is_on else None


class Compiled(Generic[ResultT]):
    """A function for inference mode that changes none of its arguments.

    Weights are among its arguments, so one build serves every layer, and every model of the same shape.
    """

    def __init__(
        self,
        function: Callable[..., ResultT],
        examples: Examples,
        compiling: Compiling | None,
        *,
        variant: object,
        tolerance: float = 0.02,
    ) -> None:
        """`variant` tells apart the function's builds, as by the weights' shapes and types.

        `tolerance` is the relative error that the build may have against the eager function.
        """
        self._function, self._examples, self._tolerance = function, examples, tolerance
        self._build: Any = None
        self._pending = _start_build(function, examples, compiling, variant) if compiling else None
        if compiling and compiling.is_awaited:
            self.adopt()

    @property
    def is_on(self) -> bool:
        return self._build is not None

    def adopt(self) -> bool:
        """Switch to the build if it has become ready and agrees with the eager function. True if it has just switched.

        The owner calls this between batches, and then drops the CUDA graphs that recorded the eager function.
        """
        if not (self._pending and self._pending.done()):
            return False
        pending, self._pending = self._pending, None
        try:
            build = pending.result()
            with torch.inference_mode():
                _, arguments = self._examples()
                found, expected = (tree_leaves(each(*arguments)) for each in (build, self._function))
            if not all(_agree(*pair, self._tolerance) for pair in zip(found, expected, strict=True)):
                raise RuntimeError("the build gave other values than the eager function")
            self._build = build
            logger.info("%s runs compiled", self._function.__qualname__)
        except Exception as error:
            self._give_up(error)
        return self.is_on

    def __call__(self, *arguments: Any) -> ResultT:
        # A build's guards refuse the sizes that it wasn't compiled for, such as a batch of one.
        if self._build is not None and self._build.guard_check(*arguments):
            try:
                result: ResultT = self._build(*arguments)
                return result
            except Exception as error:
                if is_out_of_memory(error):
                    raise  # The batch is too large, and would be for the eager function too.
                self._give_up(error)
        return self._function(*arguments)

    def _give_up(self, error: Exception) -> None:
        """Run eagerly from now on. A sticky CUDA error is raised, since nothing can run after it."""
        if is_sticky(error):
            raise error
        self._build = None
        logger.warning(
            "%s runs uncompiled, which is slower: %s", self._function.__qualname__, describe(error)
        )


class CompileError(Exception):
    """A function could not be compiled."""


def _start_build(
    function: Callable[..., object], examples: Examples, compiling: Compiling, variant: object
) -> Future[Any]:
    """Compile the function unless its build is cached, and read the build. A thread does it, unless it is awaited."""
    device = compiling.device
    target = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.get_num_threads()
    source = Path(inspect.getfile(function))
    recipe = f"compiled{digest((function.__qualname__, variant, str(device), target, torch.__version__, sys.version))}"
    path = conversion_folder(source, compiling.cache, recipe) / BUILD_FILE
    job = io.BytesIO()
    if not path.exists():
        with torch.inference_mode():
            torch.save((function, examples(), torch.get_num_threads()), job)
    future = Future[Any]()

    def build(delay: float) -> None:
        time.sleep(delay)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(compiling.cache / "inductor")
        try:
            with _one_at_a_time:
                if not path.exists():
                    _run_compiler(job.getvalue(), source, compiling.cache, recipe)
                future.set_result(_read_build(path))
        except Exception as error:
            future.set_exception(error)

    if compiling.is_awaited:
        build(0)
    else:
        threading.Thread(target=build, args=(_DELAY_SECONDS,), daemon=True).start()
    return future


def _run_compiler(job: bytes, source: Path, cache: Path, recipe: str) -> None:
    if not hasattr(torch.compiler, "load_compiled_function"):
        raise CompileError(f"torch {torch.__version__} can't save what it compiles. Install 2.11 or newer.")
    command = [sys.executable, "-P", "-m", f"{__package__}.compiler", str(source), str(cache), recipe]
    ended = subprocess.run(command, input=job, capture_output=True)
    if ended.returncode:
        logger.warning("torch.compile failed:\n%s", ended.stderr.decode(errors="replace")[-2000:])
        raise CompileError("torch.compile failed. It needs a C++ compiler and Python's headers.")


def _read_build(path: Path) -> Any:
    from torch._inductor import config

    # With more than one thread, Inductor would start a pool of processes that stays. The build's guards expect the
    # mode of the thread that reads it.
    with path.open("rb") as file, config.patch(compile_threads=1), torch.inference_mode():
        return torch.compiler.load_compiled_function(file)


def _agree(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Whether nearly all rows of two outputs are within a relative error of each other."""
    if found.shape != expected.shape or found.isnan().any():
        return False
    found, expected = (each.double().nan_to_num(0, 0, 0).reshape(len(each), -1) for each in (found, expected))
    differs = (found - expected).norm(dim=1) > tolerance * expected.norm(dim=1)
    return bool(differs.double().mean() <= _MAX_DIFFERING_SHARE)
