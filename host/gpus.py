"""The NVIDIA GPUs that CUDA shows to this process. Run as a program, it prints a line for each.

The module uses only the standard library, since the Makefile runs it before anything is installed.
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
    #: The UUID without its `GPU-` or `MIG-` prefix. Under MIG, it is the instance's and not the whole GPU's.
    uuid: str
    total_bytes: int
    #: The compute capability times ten: 90 for an H100.
    capability: int
    #: The newest CUDA version that the driver supports, as CUDA writes it: 12080 for 12.8.
    driver: int


def find_gpus() -> list[Gpu]:
    """The GPUs in CUDA's order. A subprocess asks the driver, since CUDA, once started, doesn't survive a fork."""
    try:
        ctypes.CDLL(_DRIVER)
    except OSError:
        return []
    listing = subprocess.run([sys.executable, "-I", __file__], capture_output=True, text=True).stdout
    return [Gpu(*json.loads(line)) for line in listing.splitlines()]


@cache
def gpus() -> list[Gpu]:
    """The result of `find_gpus`, cached for the life of the process."""
    return find_gpus()


def gpu_of(device: str) -> Gpu | None:
    """The GPU that a name such as `cuda:1` stands for, if there is one."""
    kind, _, index = device.partition(":")
    if kind != "cuda":
        return None
    number = int(index or 0)
    return gpus()[number] if number < len(gpus()) else None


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
        name = ctypes.create_string_buffer(256)
        raw_uuid = ctypes.create_string_buffer(16)
        total = ctypes.c_size_t()
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceGetName(name, len(name), device)
        driver.cuDeviceGetUuid_v2(raw_uuid, device)
        driver.cuDeviceTotalMem_v2(ctypes.byref(total), device)
        driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
        driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
        capability = 10 * major.value + minor.value
        yield Gpu(
            name.value.decode(), str(uuid.UUID(bytes=raw_uuid.raw)), total.value, capability, version.value
        )


if __name__ == "__main__":
    for gpu in _ask_driver():
        print(json.dumps(gpu))
