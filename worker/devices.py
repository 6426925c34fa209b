"""Which device a unit runs on. Only a worker's child may call this: it starts the CUDA driver."""

import ctypes
import importlib.util
import logging
import platform
import runpy
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from speechfleet.contract.kinds import KINDS
from speechfleet.contract.units import UnitSettings

logger = logging.getLogger(__name__)

_CUBLAS = ("libcublasLt.so.12", "libcublas.so.12")


class Placement(NamedTuple):
    device: str
    engine: str | None
    #: Why the unit can't run there.
    obstacle: str | None = None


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


def exists(device: str) -> bool:
    return not device.startswith("cuda") or int(device.partition(":")[2]) < cuda_devices()


def place_unit(unit: UnitSettings, worker_device: str) -> Placement:
    """Only `auto` falls back to the CPU."""
    wanted = unit.device or KINDS[unit.kind].default_device or worker_device
    placed = place_on(unit, machine_device(wanted))
    # A worker on `mps` still serves the kinds that have no engine for it.
    if placed.obstacle and (wanted == "auto" or (unit.device is None and placed.device == "mps")):
        logger.warning("%s runs on the CPU, since %s", unit.title, placed.obstacle)
        return place_on(unit, "cpu")
    return placed


def place_on(unit: UnitSettings, device: str) -> Placement:
    """With the first of the kind's engines that can use the device."""
    if not (by_device := KINDS[unit.kind].engines):
        return Placement(device, None)
    if not exists(device):
        return Placement(device, None, f"this machine has {cuda_devices()} CUDA devices.")
    refusals = []
    for engine in by_device.get(device.partition(":")[0], ()):
        if unit.wanted_engine in (None, engine):
            if device == "cpu" or not (obstacle := _OBSTACLES[engine](device)):
                return Placement(device, engine)
            refusals.append(obstacle)
    return Placement(device, None, " ".join(refusals) or "the unit's engine doesn't run on that device.")


def why_on_cpu(unit: UnitSettings, best: str) -> str | None:
    """Why a unit that could use this machine's `best` device doesn't."""
    return None if unit.device or KINDS[unit.kind].default_device else place_on(unit, best).obstacle


def _ctranslate2_obstacle(device: str) -> str | None:
    return None if _load_cublas() else "cuBLAS 12 is missing. Install the `cuda` extra."


def _onnxruntime_obstacle(device: str) -> str | None:
    import onnxruntime

    usable = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
    return None if usable else "ONNX Runtime has no provider for it. For CUDA, install onnxruntime-gpu."


def _torch_obstacle(device: str) -> str | None:
    """Read from torch's files. To import it would cost every child seconds, and memory that it may never need."""
    if (found := importlib.util.find_spec("torch")) is None or found.origin is None:
        return "torch is not installed."
    if device == "mps":
        return None if machine_device("auto") == "mps" else "this machine is no Mac with Apple's processor."
    if not (built_for := runpy.run_path(str(Path(found.origin).with_name("version.py"))).get("cuda")):
        return "the installed torch was built without it."
    driver = ctypes.c_int()
    with suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(driver))
    is_new_enough = driver.value // 1000 >= int(built_for.partition(".")[0])
    return None if is_new_enough else f"the installed torch needs a driver for CUDA {built_for}."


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


_OBSTACLES = {
    "ctranslate2": _ctranslate2_obstacle,
    "onnxruntime": _onnxruntime_obstacle,
    "torch": _torch_obstacle,
}
