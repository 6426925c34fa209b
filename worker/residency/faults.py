"""Telling out-of-memory, which freeing memory cures, from device errors that only a new process cures."""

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
    # MLX's
    r"|\[(metal::)?malloc\]|CommandBufferCallbackErrorOutOfMemory"
    # What cuBLAS and cuDNN say when there is no room for their handles. A trial has ruled out a wrong install.
    r"|CU(BLAS|DNN)_STATUS_NOT_INITIALIZED",
    re.IGNORECASE,
)
_HOST_MEMORY = re.compile(r"can't allocate memory|std::bad_alloc|DefaultCPUAllocator")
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
    """A unit's loader raised an error, now or so lately that it is not tried again yet."""

    def __init__(self, code: str, message: str, *, passing: bool = False, is_disk_full: bool = False) -> None:
        super().__init__(code, message)
        #: Whether its cause was transient, such as an outage.
        self.passing = passing
        self.is_disk_full = is_disk_full


class DeviceFault(FleetError):
    """The device can't be used again by this process."""


class NoRoom(FleetError):
    """A unit doesn't fit. `hopeless` says that no wait would help; `ran_out`, that an allocation failed."""

    def __init__(self, code: str, message: str, *, hopeless: bool = False, ran_out: bool = False) -> None:
        super().__init__(code, message)
        self.hopeless = hopeless
        self.ran_out = ran_out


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
    #: It was surely the host's memory that ran out, even if the unit runs on a GPU.
    on_host: bool


def attempt(step: Callable[[], T]) -> T | OutOfMemory:
    """Run a step that may run out of memory. That error is dropped, since its frames hold the step's tensors."""
    try:
        return step()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return OutOfMemory(describe(error), _is_host_memory(error))


def _is_host_memory(error: BaseException) -> bool:
    return any(
        isinstance(each, (OSError, MemoryError)) or _HOST_MEMORY.search(str(each)) for each in causes(error)
    ) and not any(re.search("cuda|cublas|cudnn", str(each), re.IGNORECASE) for each in causes(error))


def describe(error: BaseException) -> str:
    return error.message if isinstance(error, FleetError) else f"{type(error).__name__}: {error}"


def _is_from_library(error: BaseException) -> bool:
    """Whether a model library raised it. Any other error with these words in it is only quoting them."""
    return isinstance(error, RuntimeError) or type(error).__module__.startswith(_LIBRARIES)
