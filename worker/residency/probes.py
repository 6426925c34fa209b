"""Measuring a device's memory, and handing freed memory back to the system."""

import ctypes
import gc
import socket
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import psutil

from speechfleet.worker.residency.faults import DeviceFault

_CGROUP = Path("/sys/fs/cgroup")
_MAX_RESERVE = 4 * 2**30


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
    """Main memory, which Apple's GPUs share. Inside a container, the container's limit counts."""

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
        return psutil.Process().memory_info().rss

    def reserve(self) -> int:
        return 0

    def release(self) -> None:
        release_caches()


class CudaProbe:
    """It asks the driver's management library, so that looking creates no CUDA context."""

    def __init__(self, index: int = 0) -> None:
        self._index = index
        self._started = False
        self.name = f"cuda:{index}"

    @property
    def identity(self) -> str:
        """The same in every process and container that has this card."""
        return str(self._ask("nvmlDeviceGetUUID") or f"{socket.gethostname()}/{self._bus}")

    def memory(self) -> Memory:
        memory = self._ask("nvmlDeviceGetMemoryInfo")
        return Memory(memory.free, memory.total) if memory else HostProbe().memory()

    def used(self) -> int:
        # The whole card's: inside a container, the driver can't say which process is ours.
        memory = self.memory()
        return memory.total - memory.free

    def reserve(self) -> int:
        return min(_MAX_RESERVE, self.memory().total // 10)

    def release(self) -> None:
        release_caches()

    @cached_property
    def _bus(self) -> str:
        """CUDA numbers the cards that are visible, in its own order, so the card is found by its address."""
        driver = ctypes.CDLL("libcuda.so.1")
        device, bus = ctypes.c_int(), ctypes.create_string_buffer(32)
        status = driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), self._index)
        if status := status or driver.cuDeviceGetPCIBusId(bus, len(bus), device):
            raise OSError(f"the CUDA driver gave error {status}")
        return bus.value.decode()

    def _ask(self, question: str) -> Any:
        try:
            bus = self._bus
            import pynvml

            # A GPU that shares the host's memory has no figures of its own, or no such library.
            with suppress(pynvml.NVMLError_NotSupported, pynvml.NVMLError_LibraryNotFound):
                if not self._started:
                    pynvml.nvmlInit()
                    self._started = True
                return getattr(pynvml, question)(pynvml.nvmlDeviceGetHandleByPciBusId(bus))
            return None
        except Exception as error:
            raise DeviceFault("device_failed", f"{self.name} can't be used: {error}") from None


def release_caches() -> None:
    gc.collect()
    if torch := sys.modules.get("torch"):
        # After a sticky error this fails too, and the process is about to be replaced.
        with suppress(RuntimeError):
            if torch.cuda.is_initialized():
                torch.cuda.empty_cache()
            if torch.backends.mps.is_available():
                torch.mps.empty_cache()
    trim_heap()


def trim_heap() -> None:
    """Only glibc can do this, and only glibc needs it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
