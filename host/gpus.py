"""The NVIDIA GPUs that CUDA shows to this process. Run as a program, it prints a line for each.

It needs only the standard library, since the Makefile runs it before anything is installed.
"""

import ctypes
import json
import subprocess
import sys
import uuid
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

#: `up` sets this to the index of each worker's GPU, which is then what `auto` and `cuda` mean in that worker.
OWN_GPU_VARIABLE = "_SPEECHFLEET_GPU"

_DRIVER = "libcuda.so.1"
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


class Gpu(NamedTuple):
    name: str
    #: With no prefix. Under MIG it is the instance's own.
    uuid: str
    total_bytes: int
    #: Times ten: 90 for an H100.
    capability: int
    #: The newest CUDA that its driver runs, as CUDA writes it: 12080 for 12.8.
    driver: int


def find_gpus() -> list[Gpu]:
    """In CUDA's order. Another process asks the driver, since one that has started it can't use it after a fork."""
    try:
        ctypes.CDLL(_DRIVER)
    except OSError:
        return []
    listing = subprocess.run([sys.executable, "-I", __file__], capture_output=True, text=True).stdout
    return [Gpu(*json.loads(line)) for line in listing.splitlines()]


@cache
def gpus() -> list[Gpu]:
    """`find_gpus`, asked once for each process."""
    return find_gpus()


def gpu_of(device: str) -> Gpu | None:
    """The GPU that a name such as `cuda:1` stands for, if there is one."""
    kind, _, index = device.partition(":")
    return next(iter(gpus()[int(index or 0) :]), None) if kind == "cuda" else None


def _ask_driver() -> Iterator[Gpu]:
    count, version, device, major, minor = (ctypes.c_int() for _ in range(5))
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError:
        return
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return
    driver.cuDriverGetVersion(ctypes.byref(version))
    for index in range(count.value):
        name, own, total = (
            ctypes.create_string_buffer(256),
            ctypes.create_string_buffer(16),
            ctypes.c_size_t(),
        )
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceGetName(name, len(name), device)
        driver.cuDeviceGetUuid_v2(own, device)
        driver.cuDeviceTotalMem_v2(ctypes.byref(total), device)
        driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
        driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
        capability = 10 * major.value + minor.value
        yield Gpu(name.value.decode(), str(uuid.UUID(bytes=own.raw)), total.value, capability, version.value)


if __name__ == "__main__":
    for gpu in _ask_driver():
        print(json.dumps(gpu))
