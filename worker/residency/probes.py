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
_MAX_RESERVE = 4 * 2**30
#: macOS's `rusage_info_v0`, in fields of 8 bytes, and the place of its `ri_phys_footprint`.
_RUSAGE_FIELDS, _RUSAGE_FOOTPRINT = 12, 9
#: What each `uncounted` block has left in this process's memory.
_uncounted: list[int] = []


@dataclass(frozen=True)
class Memory:
    free: int
    total: int


class Probe(Protocol):
    @property
    def name(self) -> str:
        """Units whose probes have one name share their memory."""

    def memory(self) -> Memory:
        """Raises DeviceFault if the device is gone."""

    def used(self) -> int:
        """Bytes in use. Its rise over a load is the unit's size."""

    def reserve(self) -> int:
        """The bytes to leave free unless the limits say otherwise."""

    def release(self) -> None:
        """Give back what the libraries keep of dropped models."""


class HostProbe:
    """Main memory. Inside a container, the container's limit counts."""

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
    """Main memory as Apple's GPU shares it. What MLX has cached counts as free, since every load first releases it."""

    def memory(self) -> Memory:
        host = super().memory()
        return Memory(min(host.total, host.free + _cached_by_mlx()), host.total)

    def used(self) -> int:
        return _footprint() - _cached_by_mlx() - sum(_uncounted)

    def reserve(self) -> int:
        """macOS swaps long before an allocation fails, so out-of-memory would come too late to evict by."""
        return min(_MAX_RESERVE, self.memory().total // 10) if sys.platform == "darwin" else 0


def _cached_by_mlx() -> int:
    # Another thread may be importing it.
    return int(getattr(sys.modules.get("mlx.core"), "get_cache_memory", int)())


def _footprint() -> int:
    """On macOS the resident size leaves out the GPU's buffers, and the physical footprint has them."""
    usage = (ctypes.c_uint64 * _RUSAGE_FIELDS)()
    if sys.platform == "darwin" and ctypes.CDLL(None).proc_pid_rusage(os.getpid(), 0, usage) == 0:
        return int(usage[_RUSAGE_FOOTPRINT])
    return psutil.Process().memory_info().rss


class CudaProbe:
    """It asks the driver's management library, NVML, so that looking creates no CUDA context."""

    def __init__(self, index: int = 0) -> None:
        self._index = index
        self.name = f"cuda:{index}"

    @property
    def identity(self) -> str:
        """The same in every process and container that has this GPU."""
        return f"GPU-{self._gpu.uuid}"

    def memory(self) -> Memory:
        """What torch has cached and doesn't use counts as free, since every load first releases it."""
        total, (reserved, cached) = self._gpu.total_bytes, self._held_by_torch()
        try:
            import pynvml

            try:
                memory = pynvml.nvmlDeviceGetMemoryInfo(self._handle)
            except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_LibraryNotFound):
                # A GPU that shares the host's memory has no figures of its own, or no such library.
                return HostProbe().memory()
            except (pynvml.NVMLError_NoPermission, pynvml.NVMLError_NotFound):
                # Some containers may use a GPU and not look at it. Out-of-memory then tells of the other users.
                return Memory(total - reserved + cached, total)
        except Exception as error:
            raise DeviceFault("device_failed", f"{self.name} can't be used: {error}") from None
        return Memory(min(memory.total, memory.free + cached), memory.total)

    def used(self) -> int:
        """The whole GPU's, less the other processes'. A container may not see those, nor which one is its own."""
        memory, others = self.memory(), dict[int, int]()
        with suppress(Exception):  # Not every GPU and driver lists its processes.
            import pynvml

            for list_processes in (
                pynvml.nvmlDeviceGetComputeRunningProcesses,
                pynvml.nvmlDeviceGetGraphicsRunningProcesses,
            ):
                others |= {each.pid: each.usedGpuMemory or 0 for each in list_processes(self._handle)}
        others.pop(os.getpid(), None)
        return (
            memory.total - memory.free - sum(size for pid, size in others.items() if psutil.pid_exists(pid))
        )

    def reserve(self) -> int:
        return min(_MAX_RESERVE, self.memory().total // 10)

    def release(self) -> None:
        release_caches()

    @property
    def _gpu(self) -> Gpu:
        if (gpu := gpu_of(self.name)) is None:
            raise DeviceFault("device_failed", f"{self.name} can't be used: the CUDA driver doesn't show it.")
        return gpu

    @cached_property
    def _handle(self) -> Any:
        """By UUID: NVML numbers GPUs in another order than CUDA, and a MIG instance has its parent's address."""
        import pynvml

        pynvml.nvmlInit()
        try:
            return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{self._gpu.uuid}")
        except pynvml.NVMLError_NotFound:
            return pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{self._gpu.uuid}")

    def _held_by_torch(self) -> tuple[int, int]:
        """The bytes that its allocator has reserved, and those of them that it could give back."""
        cuda: Any = sys.modules.get("torch.cuda")
        if not getattr(cuda, "is_initialized", bool)():  # Another thread may be importing it.
            return 0, 0
        counts = cuda.memory_stats(self._index)
        reserved, *kept = (
            counts.get(f"{name}_bytes.all.current", 0) for name in ("reserved", "active", "inactive_split")
        )
        return reserved, max(0, reserved - sum(kept))


@contextmanager
def uncounted() -> Iterator[None]:
    """For a step of a first load, such as a conversion, whose libraries and buffers are no part of the unit's size."""
    before = HostProbe().used()
    try:
        yield
    finally:
        release_caches()
        _uncounted.append(max(0, HostProbe().used() - before))


def release_caches() -> None:
    gc.collect()
    if torch := sys.modules.get("torch"):
        # After a sticky error this fails too, and the process is about to be replaced.
        with suppress(RuntimeError):
            if torch.cuda.is_initialized():
                torch.cuda.empty_cache()
            if torch.backends.mps.is_available():
                torch.mps.empty_cache()
    if mlx := sys.modules.get("mlx.core"):
        mlx.clear_cache()
    trim_heap()


def trim_heap() -> None:
    """Only glibc can do this, and only glibc needs it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
