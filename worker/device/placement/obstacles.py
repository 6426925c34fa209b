"""Finding out whether an engine can use a device, by running a tiny network on it.

That trial runs in a process of its own, since it may crash, and it leaves a CUDA context and imported libraries behind.
"""

import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from speechfleet.host.gpus import gpu_of

#: The time limit for an engine's trial run. It is long, since the driver may first have to compile the library's
#: kernels for a newer GPU.
_TRIAL_TIMEOUT_SECONDS = 100
_LIBRARIES = ("mlx", "nvidia", "onnxruntime", "torch")
#: A trial's exit status when the GPU's memory was too full to run it, which says nothing about the engine.
NO_ROOM = 75


@cache
def find_obstacle(engine: str, device: str, folder: Path) -> str | None:
    """Why the engine can't use the device and what to install, or None. A pass is remembered as a file in `folder`."""
    if engine == "mlx" and not all(map(importlib.util.find_spec, ("mlx", "parakeet_mlx"))):
        return "MLX is not installed. Install speechfleet with `[mlx]`."
    if device == "cpu":
        return None
    pass_marker = folder / f"trial-{_fingerprint(engine, device)}"
    if pass_marker.exists():
        return None
    command = [sys.executable, "-P", "-m", "speechfleet.worker.device.placement.trial", engine, device]
    try:
        trial = subprocess.run(command, capture_output=True, text=True, timeout=_TRIAL_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return f"{engine} hung on {device}. Check nvidia-smi."
    if trial.returncode == 0:
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            pass_marker.touch()
    if trial.returncode in (0, NO_ROOM):
        return None
    return trial.stdout.strip() or f"{engine} crashed on {device}, with status {trial.returncode}."


def _fingerprint(engine: str, device: str) -> str:
    """A hash of everything that a trial's outcome depends on: the engine, the GPU, its driver and the libraries."""
    facts = (engine, gpu_of(device) or device, sys.prefix, os.environ.get("LD_LIBRARY_PATH"), _installed())
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


@cache
def _installed() -> list[tuple[str, str]]:
    found = ((each.name or "", each) for each in importlib.metadata.distributions())
    return sorted((name, each.version) for name, each in found if name.lower().startswith(_LIBRARIES))
