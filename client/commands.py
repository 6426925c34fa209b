"""The command lines that start the fleet's processes. The client starts them, and never imports them."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from speechfleet.scheduler.routing import queue_name

_CELERY = [sys.executable, "-P", "-m", "speechfleet.tasks"]


def worker_command(name: str, units: Sequence[str] = ()) -> list[str]:
    return [*_CELERY, "worker", name, *map(queue_name, units)]


def beat_command() -> list[str]:
    return [*_CELERY, "--quiet", "beat", "--loglevel=WARNING"]


def flower_command(host: str, port: int) -> list[str]:
    return [*_CELERY, "flower", f"--address={host}", f"--port={port}"]


def gateway_command() -> list[str]:
    return [sys.executable, "-P", "-m", "speechfleet.cli", "gateway"]


def redis_command(program: str, folder: Path, socket: Path) -> list[str]:
    listen = ["--port", "0", "--unixsocket", str(socket), "--unixsocketperm", "700"]
    return [
        program,
        *listen,
        "--dir",
        str(folder),
        "--appendonly",
        "yes",
        "--save",
        "",
        "--loglevel",
        "warning",
    ]


def worker_devices(device: str) -> list[str]:
    """The `device` of each worker that `up` starts: one for each card, where there are several."""
    program = shutil.which("nvidia-smi")
    if device != "auto" or not program:
        return [device]
    listing = subprocess.run([program, "--list-gpus"], capture_output=True, text=True).stdout
    count = sum(line.startswith("GPU ") for line in listing.splitlines())
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        count = min(count, len([each for each in visible.split(",") if each.strip() not in ("", "-1")]))
    return [f"cuda:{index}" for index in range(count)] if count > 1 else [device]
