"""Classifying device errors: out-of-memory, which freeing memory cures, and sticky errors, which need a new process."""

import errno
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from speechfleet.contract.errors import FleetError
from speechfleet.contract.transient import causes, is_instance

T = TypeVar("T")

# The libraries' errors share no base class, and importing them to check would load every engine.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|failed to allocate|std::bad_alloc|_STATUS_ALLOC_FAILED"
    r"|cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY"
    # MLX reports out-of-memory in these words.
    r"|\[(metal::)?malloc\]|CommandBufferCallbackErrorOutOfMemory"
    # cuBLAS and cuDNN report this when they have no memory for a handle. A broken installation gives the same error,
    # but the engine's trial run (`worker/device/placement/trial.py`) has ruled that out.
    r"|CU(BLAS|DNN)_STATUS_NOT_INITIALIZED",
    re.IGNORECASE,
)
_HOST_MEMORY = re.compile(r"can't allocate memory|std::bad_alloc|DefaultCPUAllocator")
#: After one of these errors the CUDA context is corrupt, and every later call in the process fails too.
_STICKY = re.compile(
    r"illegal (memory access|instruction)|device-side assert|launch (failure|timed out)|misaligned address"
    r"|uncorrectable (ECC|NVLink)|fallen off the bus|GPU is lost|busy or unavailable|driver shutting down"
    r"|CUDA (error:|failed with error) (unknown|initialization) error|no CUDA-capable device"
    r"|CU(BLAS|DNN)_STATUS_EXECUTION_FAILED",
    re.IGNORECASE,
)
_OUT_OF_MEMORY_CLASSES = {"torch": ["OutOfMemoryError"], "cupy.cuda.memory": ["OutOfMemoryError"]}
_LIBRARIES = ("onnxruntime", "torch")


class LoadFailed(FleetError):
    """A unit's loader has raised an error, either just now or so recently that its backoff is still running."""

    def __init__(
        self, code: str, message: str, *, is_transient: bool = False, is_disk_full: bool = False
    ) -> None:
        super().__init__(code, message)
        self.is_transient = is_transient
        self.is_disk_full = is_disk_full


class DeviceFault(FleetError):
    """The device can't be used again by this process."""


class NoRoom(FleetError):
    """A unit doesn't fit on its device."""

    def __init__(
        self, code: str, message: str, *, can_never_fit: bool = False, allocation_failed: bool = False
    ) -> None:
        super().__init__(code, message)
        #: Whether the unit would break a limit even with every unpinned unit and every other program gone.
        self.can_never_fit = can_never_fit
        #: Whether the cause was a real out-of-memory error, and not one of the manager's limits.
        self.allocation_failed = allocation_failed


def is_sticky(error: BaseException) -> bool:
    return any(_is_from_library(each) and _STICKY.search(str(each)) for each in causes(error))


def is_out_of_memory(error: BaseException) -> bool:
    return not is_sticky(error) and any(
        isinstance(each, MemoryError)
        or is_instance(each, _OUT_OF_MEMORY_CLASSES)
        or (isinstance(each, OSError) and each.errno == errno.ENOMEM)
        or (_is_from_library(each) and _OUT_OF_MEMORY.search(str(each)))
        for each in causes(error)
    )


@dataclass(frozen=True)
class OutOfMemory:
    cause: str
    #: Whether the error clearly came from the host's memory, even if the unit runs on a GPU.
    on_host: bool


def attempt(work: Callable[[], T]) -> T | OutOfMemory:
    """Return `work()`, or an `OutOfMemory`. The original error is dropped, since its frames keep tensors alive."""
    try:
        return work()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return OutOfMemory(describe(error), _is_host_memory(error))


def _is_host_memory(error: BaseException) -> bool:
    names_host = any(
        isinstance(each, OSError | MemoryError) or _HOST_MEMORY.search(str(each)) for each in causes(error)
    )
    names_gpu = any(re.search("cuda|cublas|cudnn", str(each), re.IGNORECASE) for each in causes(error))
    return names_host and not names_gpu


def describe(error: BaseException) -> str:
    return error.message if isinstance(error, FleetError) else f"{type(error).__name__}: {error}"


def _is_from_library(error: BaseException) -> bool:
    """Whether a model library raised the error. Any other error that says "out of memory" may be quoting its input."""
    return isinstance(error, RuntimeError) or type(error).__module__.startswith(_LIBRARIES)
