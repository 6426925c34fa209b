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

from speechfleet.contract.settings import UnitSettings

logger = logging.getLogger(__name__)

#: The usual build of ONNX Runtime has only the CPU, so these kinds stay there unless their own table says otherwise.
_ON_ONNX_RUNTIME = ("diarize", "piper")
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


def exists(device: str) -> bool:
    return not device.startswith("cuda") or int(device.partition(":")[2]) < cuda_devices()


def unit_device(unit: UnitSettings, worker_device: str) -> tuple[str, str | None]:
    """The unit's device, and why it can't be used. Only `auto` falls back to the CPU."""
    wanted = unit.device or ("cpu" if unit.kind in _ON_ONNX_RUNTIME else worker_device)
    device = machine_device(wanted)
    obstacle = _obstacle(unit, device)
    # A worker on `mps` still serves the kinds that have no engine for it.
    if obstacle and (wanted == "auto" or (unit.device is None and device == "mps")):
        logger.warning("%s runs on the CPU, since %s", unit.model, obstacle)
        return "cpu", None
    return device, obstacle


def why_on_cpu(unit: UnitSettings, best: str) -> str | None:
    """Why a unit that could use this machine's `best` device doesn't."""
    return None if unit.device or unit.kind in _ON_ONNX_RUNTIME else _obstacle(unit, best)


def _obstacle(unit: UnitSettings, device: str) -> str | None:
    if device == "cpu" or unit.kind == "function":
        return None
    if not exists(device):
        return f"this machine has {cuda_devices()} CUDA devices."
    if unit.kind == "whisper":
        if device == "mps" or unit.engine == "onnxruntime":
            return "the unit's engine doesn't run on that device."
        return None if _load_cublas() else "cuBLAS 12 is missing. Install the `cuda` extra."
    if unit.kind in _ON_ONNX_RUNTIME:
        import onnxruntime

        usable = device != "mps" and "CUDAExecutionProvider" in onnxruntime.get_available_providers()
        return None if usable else "ONNX Runtime has no provider for it. For CUDA, install onnxruntime-gpu."
    return _torch_obstacle(device)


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
