"""The command lines that start the fleet's processes. The client starts them, and never imports them."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from speechfleet.scheduler.routing import queue_name

FLOWER_PORT = 5555
_CELERY = [sys.executable, "-P", "-m", "speechfleet.tasks"]


def flower_port() -> int:
    """Where `up` serves Flower."""
    return int(port) if (port := os.environ.get("FLOWER_PORT", "")).isdecimal() else FLOWER_PORT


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
