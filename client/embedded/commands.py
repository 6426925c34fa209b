"""The command lines that start the fleet's processes. The client never imports a worker's code."""

import os
import socket
import sys
from collections.abc import Sequence
from pathlib import Path

from speechfleet.contract.settings import Settings
from speechfleet.host.gpus import OWN_GPU_VARIABLE, find_gpus
from speechfleet.host.settings_loader import HELD_VARIABLE, PREFIX
from speechfleet.scheduler.routing import queue_name

FLOWER_PORT = 5555
_CELERY = [sys.executable, "-P", "-m", "speechfleet.tasks"]


def flower_port() -> int:
    """The port on which `up` serves Flower."""
    port = os.environ.get("FLOWER_PORT", "")
    return int(port) if port.isdecimal() else FLOWER_PORT


def worker_command(name: str, units: Sequence[str] = ()) -> list[str]:
    return [*_CELERY, "worker", name, *map(queue_name, units)]


def supervised_workers(settings: Settings) -> list[tuple[str, list[str], dict[str, str]]]:
    """The name, command and environment of each worker that a supervisor runs: one for each GPU, and at least one."""
    gpus = len(find_gpus()) if settings.device == "auto" else 0
    workers = []
    for index in range(gpus or 1):
        name = socket.gethostname() + (f"-cuda{index}" if gpus > 1 else "")
        # The device stays `auto` and not `cuda:N`, so that a unit which can't use the GPU still runs on the CPU.
        variables = {f"{PREFIX}DEVICE": settings.device, OWN_GPU_VARIABLE: str(index), HELD_VARIABLE: "1"}
        workers.append((f"Worker {name}", worker_command(name), variables))
    return workers


def beat_command() -> list[str]:
    return [*_CELERY, "--quiet", "beat", "--loglevel=WARNING"]


def flower_command(host: str, port: int) -> list[str]:
    return [*_CELERY, "flower", f"--address={host}", f"--port={port}"]


def gateway_command() -> list[str]:
    return [sys.executable, "-P", "-m", "speechfleet.cli", "gateway"]


def redis_command(program: str, folder: Path, address: Path) -> list[str]:
    listen = ["--port", "0", "--unixsocket", str(address), "--unixsocketperm", "700"]
    # Redis syncs each write to disk before it answers, so a power cut can't lose a job that has been accepted.
    persist = ["--dir", str(folder), "--appendonly", "yes", "--appendfsync", "always", "--save", ""]
    return [program, *listen, *persist, "--loglevel", "warning"]
