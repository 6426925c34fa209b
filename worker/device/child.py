"""The start and the end of a worker's child process, and of each Celery task in it."""

import gc
import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NoReturn

from celery.exceptions import Ignore

from speechfleet.host.settings_loader import config_path
from speechfleet.scheduler.app import FleetApp
from speechfleet.scheduler.logs import hide_chord_errors
from speechfleet.store.fleet.presence import Identity
from speechfleet.worker.device.executor import Executor
from speechfleet.worker.parent.boot import IDENTITY_VARIABLE
from speechfleet.worker.parent.messages import REPLACE_CHILD


@contextmanager
def despite_sigterm() -> Iterator[None]:
    """Ignore SIGTERM, which systemd sends to the child too. The parent stops the child once its part is done."""
    child = os.getpid()

    def end_if_forked(number: int, _: object) -> None:
        if os.getpid() != child:  # A function's own pool is stopped this way.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    before = signal.signal(signal.SIGTERM, end_if_forked)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def end_task(app: FleetApp) -> NoReturn:
    """End the task with Ignore, since the outcome is published from the record. Its argument reaches the parent."""
    raise Ignore(REPLACE_CHILD if executor(app).agent.needs_new_child else None)


@cache
def executor(app: FleetApp) -> Executor:
    """The child's one executor."""
    # Last on the path, so that a user's loader is found beside the settings but shadows nothing.
    config = config_path()
    sys.path += [str(folder) for folder in (*([config.parent] if config else []), Path.cwd())]
    return Executor(app, Identity.model_validate_json(os.environ[IDENTITY_VARIABLE]))


def start_child(app: FleetApp) -> None:
    if _is_fleet_worker():
        hide_chord_errors()
        # Python lets no daemon have children, and a user's function may want a pool of its own.
        vars(multiprocessing.current_process())["_config"]["daemon"] = False
        executor(app)
        # Each load and eviction runs the garbage collector, which need not scan what exists by now.
        gc.freeze()


def end_child(app: FleetApp, exit_status: int | None) -> None:
    if _is_fleet_worker():
        executor(app).dispatcher.drain()
        executor(app).agent.manager.close()
        # billiard would sleep for a second first, which every command with an embedded fleet would wait out.
        os._exit(exit_status if isinstance(exit_status, int) else 0)


def _is_fleet_worker() -> bool:
    """Celery's signals are the whole process's, so they also come from the worker of a user's own app."""
    return IDENTITY_VARIABLE in os.environ
