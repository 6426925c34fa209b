"""Celery's hooks in its pool's one child, which is the device process: its start, its end, and each task's end."""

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
from speechfleet.worker.device.executor import TaskExecutor
from speechfleet.worker.parent.boot import IDENTITY_VARIABLE
from speechfleet.worker.parent.messages import REPLACE_CHILD


@contextmanager
def ignoring_sigterm() -> Iterator[None]:
    """Ignore SIGTERM, which systemd sends to the child too. The parent stops the child once its task is done."""
    child = os.getpid()

    def end_if_forked(number: int, _: object) -> None:
        # A process that a user's function forks inherits this handler, but must still die on SIGTERM.
        if os.getpid() != child:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    before = signal.signal(signal.SIGTERM, end_if_forked)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def end_task(app: FleetApp) -> NoReturn:
    """Raise `Ignore`, so that Celery stores no result of its own. The argument may ask the parent for a new child."""
    raise Ignore(REPLACE_CHILD if executor(app).unit_loader.needs_new_child else None)


@cache
def executor(app: FleetApp) -> TaskExecutor:
    """The device process's one executor, which the first call creates."""
    # Make a user's loader importable from the settings file's folder and the current one. They go last on the path, so
    # that they shadow no library.
    if config := config_path():
        sys.path.append(str(config.parent))
    sys.path.append(str(Path.cwd()))
    return TaskExecutor(app, Identity.model_validate_json(os.environ[IDENTITY_VARIABLE]))


def start_child(app: FleetApp) -> None:
    if _is_fleet_worker():
        hide_chord_errors()
        # `multiprocessing` forbids a daemon process to have children, and a user's function may start a pool.
        vars(multiprocessing.current_process())["_config"]["daemon"] = False
        executor(app)
        # The garbage collector runs at every load and eviction, and freezing spares it a scan of the imported modules.
        gc.freeze()


def end_child(app: FleetApp, exit_status: int | None) -> None:
    if _is_fleet_worker():
        executor(app).dispatcher.drain()
        executor(app).unit_loader.manager.close()
        # Exit directly. billiard would first sleep for a second, which would delay every command on an embedded fleet.
        os._exit(exit_status if isinstance(exit_status, int) else 0)


def _is_fleet_worker() -> bool:
    """Whether this is a speechfleet worker. Celery's signals also fire in a worker of a user's own Celery app."""
    return IDENTITY_VARIABLE in os.environ
