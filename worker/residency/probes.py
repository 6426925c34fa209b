"""Measuring a device's memory, and handing freed memory back to the system."""

import ctypes
import gc
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import psutil

from speechfleet.host.gpus import Gpu, gpu_of
from speechfleet.worker.residency.faults import DeviceFault

_CGROUP = Path("/sys/fs/cgroup")
_MAX_RESERVE_BYTES = 4 * 2**30
#: The length of macOS's `rusage_info_v0` struct, in 8-byte fields.
_RUSAGE_FIELDS = 12
#: The index of `ri_phys_footprint` in that struct.
_RUSAGE_FOOTPRINT = 9
#: The bytes that each `uncounted` block has left in this process's memory.
_uncounted: list[int] = []


@dataclass(frozen=True)
class Memory:
    free: int
    total: int


class Probe(Protocol):
    """How the residency manager measures a device's memory."""

    @property
    def name(self) -> str:
        """The device's name. Units whose probes have the same name share their memory."""

    def memory(self) -> Memory:
        """The device's free and total bytes. Raises DeviceFault if the device is gone."""

    def used(self) -> int:
        """The bytes in use. The increase during a load is taken as the unit's size."""

    def reserve(self) -> int:
        """The bytes to leave free unless the limits say otherwise."""

    def release(self) -> None:
        """Return to the system the memory that libraries still cache from dropped models."""


class HostProbe:
    """Measures main memory. Inside a container, the cgroup's limit applies."""

    name = "cpu"

    @property
    def identity(self) -> str:
        return socket.gethostname()

    def memory(self) -> Memory:
        host = psutil.virtual_memory()
        with suppress(OSError, ValueError, KeyError):
            limit = int((_CGROUP / "memory.max").read_text())
            counts = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
            used = int((_CGROUP / "memory.current").read_text()) - int(counts["inactive_file"])
            return Memory(max(0, min(host.available, limit - used)), min(host.total, limit))
        return Memory(host.available, host.total)

    def used(self) -> int:
        return psutil.Process().memory_info().rss - sum(_uncounted)

    def reserve(self) -> int:
        return 0

    def release(self) -> None:
        release_caches()


class UnifiedProbe(HostProbe):
    """Measures Apple's unified memory. MLX's cache counts as free, since every load first releases it."""

    def memory(self) -> Memory:
        host = super().memory()
        return Memory(min(host.total, host.free + _cached_by_mlx()), host.total)

    def used(self) -> int:
        return _footprint() - _cached_by_mlx() - sum(_uncounted)

    def reserve(self) -> int:
        """Keep some memory free on macOS, which swaps long before it raises an out-of-memory error to evict on."""
        return min(_MAX_RESERVE_BYTES, self.memory().total // 10) if sys.platform == "darwin" else 0


def _cached_by_mlx() -> int:
    # `get_cache_memory` may be missing while another thread is still importing MLX.
    cache_memory = getattr(sys.modules.get("mlx.core"), "get_cache_memory", None)
    return int(cache_memory()) if cache_memory else 0


def _footprint() -> int:
    """The process's memory: its RSS, or on macOS its physical footprint, since the RSS leaves out GPU buffers."""
    usage = (ctypes.c_uint64 * _RUSAGE_FIELDS)()
    if sys.platform == "darwin" and ctypes.CDLL(None).proc_pid_rusage(os.getpid(), 0, usage) == 0:
        return int(usage[_RUSAGE_FOOTPRINT])
    return psutil.Process().memory_info().rss


class CudaProbe:
    """Measures an NVIDIA GPU through NVML, the driver's management library, which creates no CUDA context."""

    def __init__(self, index: int = 0) -> None:
        self._index = index
        self.name = f"cuda:{index}"

    @property
    def identity(self) -> str:
        """A name for the GPU that is the same in every process and container."""
        return f"GPU-{self._gpu.uuid}"

    def memory(self) -> Memory:
        """Memory that torch has cached and isn't using counts as free, since every load first releases it."""
        total = self._gpu.total_bytes
        reserved, cached = self._held_by_torch()
        try:
            import pynvml

            try:
                memory = pynvml.nvmlDeviceGetMemoryInfo(self._handle)
            except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_LibraryNotFound):
                # A GPU that shares the host's memory reports none of its own and may lack NVML, so measure the host.
                return HostProbe().memory()
            except (pynvml.NVMLError_NoPermission, pynvml.NVMLError_NotFound):
                # Some containers may use a GPU but not query it. Count only torch's memory, and rely on
                # out-of-memory errors to reveal what other programs use.
                return Memory(total - reserved + cached, total)
        except Exception as error:
            raise DeviceFault("device_failed", f"{self.name} can't be used: {error}") from None
        return Memory(min(memory.total, memory.free + cached), memory.total)

    def used(self) -> int:
        """The GPU's used memory, less that of other processes. In a container their PIDs may be hidden, and their
        memory then counts too.
        """
        memory = self.memory()
        others: dict[int, int] = {}
        with suppress(Exception):  # Not every GPU and driver lists its processes.
            import pynvml

            for list_processes in (
                pynvml.nvmlDeviceGetComputeRunningProcesses,
                pynvml.nvmlDeviceGetGraphicsRunningProcesses,
            ):
                others |= {each.pid: each.usedGpuMemory or 0 for each in list_processes(self._handle)}
        others.pop(os.getpid(), None)
        used_by_others = sum(size for pid, size in others.items() if psutil.pid_exists(pid))
        return memory.total - memory.free - used_by_others

    def reserve(self) -> int:
        return min(_MAX_RESERVE_BYTES, self.memory().total // 10)

    def release(self) -> None:
        release_caches()

    @property
    def _gpu(self) -> Gpu:
        if (gpu := gpu_of(self.name)) is None:
            raise DeviceFault("device_failed", f"{self.name} can't be used: the CUDA driver doesn't show it.")
        return gpu

    @cached_property
    def _handle(self) -> Any:
        """The GPU's NVML handle, found by UUID: NVML's indices differ from CUDA's, and MIG shares a PCI address."""
        import pynvml

        pynvml.nvmlInit()
        try:
            return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{self._gpu.uuid}")
        except pynvml.NVMLError_NotFound:
            return pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{self._gpu.uuid}")

    def _held_by_torch(self) -> tuple[int, int]:
        """The bytes that torch's allocator has reserved, and how many of them `empty_cache` would free."""
        cuda: Any = sys.modules.get("torch.cuda")
        # `is_initialized` may be missing while another thread is still importing torch.
        if not (hasattr(cuda, "is_initialized") and cuda.is_initialized()):
            return 0, 0
        segments = [each for each in cuda.memory_snapshot() if each["device"] == self._index]
        # A CUDA graph's pool looks unused between replays, but is freed only with the graph.
        unused = [each for each in segments if not (each["active_size"] or any(each["segment_pool_id"]))]
        return sum(each["total_size"] for each in segments), sum(each["total_size"] for each in unused)


@contextmanager
def uncounted() -> Iterator[None]:
    """Leave the host memory that the `with` block allocates and keeps out of the loading unit's measured size.

    An example is the libraries that converting a model's weights imports.
    """
    before = HostProbe().used()
    try:
        yield
    finally:
        release_caches()
        _uncounted.append(max(0, HostProbe().used() - before))


def release_caches() -> None:
    gc.collect()
    if torch := sys.modules.get("torch"):
        # After a sticky CUDA error emptying the cache fails too, and the process is about to be replaced anyway.
        with suppress(RuntimeError):
            if torch.cuda.is_initialized():
                torch.cuda.empty_cache()
            if torch.backends.mps.is_available():
                torch.mps.empty_cache()
    if mlx := sys.modules.get("mlx.core"):
        mlx.clear_cache()
    trim_heap()


def trim_heap() -> None:
    """Return freed heap memory to the system. Only glibc has `malloc_trim`, and only glibc needs it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
