"""Running a server as several processes on one port, since a Python process has only one core."""

import logging
import multiprocessing
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait

from speechfleet.contract.errors import FleetError
from speechfleet.gateway.errors import invalid_request
from speechfleet.gateway.listening import listen

logger = logging.getLogger(__name__)

#: Serves on a listening socket until SIGTERM. It also gets its process's number.
Serve = Callable[[socket.socket, int], None]


def serve_in_processes(server_name: str, host: str, port: int, count: int, serve: Serve) -> None:
    """Run `count` processes until a signal stops this one. If one ends by itself, the rest are stopped too.

    Each has its own socket with SO_REUSEPORT, so that the kernel spreads connections evenly. From one shared socket,
    the process that wakes first would accept most of them.
    """
    if sys.platform != "linux":
        raise invalid_request(f"{server_name} can have several processes only on Linux. Set processes to 1.")
    # A plain socket finds a free port, or fails if another server has this one, which SO_REUSEPORT would join.
    with listen(server_name, host, port) as probe:
        port = probe.getsockname()[1]
    children = []
    try:
        for number in range(count):
            with listen(server_name, host, port, is_shared=True) as listener:
                child = multiprocessing.get_context("fork").Process(
                    target=_run_child, args=(serve, listener, number)
                )
                child.start()
                children.append(child)
        wait([child.sentinel for child in children])
        raise FleetError("gateway_failed", f"{server_name} has stopped, because one of its processes ended.")
    finally:
        for child in children:
            child.terminate()
        for child in children:
            child.join()


def _run_child(serve: Serve, listener: socket.socket, number: int) -> None:
    with suppress(KeyboardInterrupt):
        threading.Thread(target=_stop_with_parent, daemon=True).start()
        try:
            serve(listener, number)
        except FleetError as error:
            logger.error("%s", error.message)


def _stop_with_parent() -> None:
    """A parent that was killed can't stop its children, which would then keep the port."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
