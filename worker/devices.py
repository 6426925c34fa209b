"""Which device a unit runs on. Only a worker's child may call this: it starts the CUDA driver."""

import ctypes
import logging
import platform
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from speechfleet.contract.errors import FleetError
from speechfleet.contract.settings import UnitSettings

logger = logging.getLogger(__name__)

_CUBLAS = ("libcublasLt.so.12", "libcublas.so.12")


@cache
def cuda_devices() -> int:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def machine_device(wanted: str) -> str:
    """What `wanted` comes to on this machine, whatever the unit."""
    if wanted == "auto" and not cuda_devices():
        return "mps" if (sys.platform, platform.machine()) == ("darwin", "arm64") else "cpu"
    return "cuda:0" if wanted in ("auto", "cuda") else wanted


def unit_device(unit: UnitSettings, worker_device: str) -> str:
    """`auto` falls back to the CPU where the unit's engine can't use the machine's device. A named one doesn't."""
    wanted = unit.device or worker_device
    device = machine_device(wanted)
    obstacle = _obstacle(unit, device)
    if not obstacle:
        return device
    # A worker on `mps` still serves the kinds that have no engine for it.
    if wanted == "auto" or (unit.device is None and device == "mps"):
        logger.warning("Using the CPU, since %s", obstacle)
        return "cpu"
    raise FleetError("load_failed", f"Can't use {device}: {obstacle}")


def _obstacle(unit: UnitSettings, device: str) -> str | None:
    if device == "cpu" or unit.kind == "function":
        return None
    if device.startswith("cuda") and int(device.partition(":")[2]) >= cuda_devices():
        return f"this machine has {cuda_devices()} CUDA devices."
    if unit.kind == "whisper":
        if device == "mps" or unit.engine == "onnxruntime":
            return "the unit's engine doesn't run on that device."
        return None if _load_cublas() else "cuBLAS 12 is missing. Install the `cuda` extra."
    import torch

    usable = torch.backends.mps.is_available() if device == "mps" else torch.cuda.is_available()
    return None if usable else "the installed torch was built without it."


def _load_cublas() -> bool:
    """Load pip's copy by its path, so that CTranslate2 finds it with no LD_LIBRARY_PATH."""
    for name in _CUBLAS:
        for folder in sys.path:
            with suppress(OSError):
                ctypes.CDLL(str(Path(folder, "nvidia", "cublas", "lib", name)), ctypes.RTLD_GLOBAL)
                break
    try:
        ctypes.CDLL(_CUBLAS[-1])
    except OSError:
        return False
    return True
