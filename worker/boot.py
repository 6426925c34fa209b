"""Hooking the fleet into a Celery worker: its parent's boot steps, and its child's start."""

import os
import sys
import uuid
from functools import cache
from pathlib import Path
from typing import Any

from celery import bootsteps
from celery.worker.request import Request

from speechfleet.contract.config import config_path
from speechfleet.contract.errors import SettingsError
from speechfleet.contract.names import find_unit, suggest
from speechfleet.scheduler.app import FleetApp
from speechfleet.scheduler.routing import queue_names, read_queue_name
from speechfleet.store.presence import Identity
from speechfleet.worker.executor import Executor
from speechfleet.worker.heartbeat import Heartbeat
from speechfleet.worker.threads import limit_libraries, usable_cores

#: How the parent tells its child who they are. Unlike memory, the environment survives `spawn`.
_IDENTITY_VARIABLE = "_SPEECHFLEET_WORKER"
_POOL_CHECK_SECONDS = 0.25
_HIDDEN = "(hidden)"


class FleetStep(bootsteps.StartStopStep):  # type: ignore[misc]
    """It starts before the pool, so it stops after it: leases are renewed all through a warm shutdown."""

    def __init__(self, worker: Any, **options: Any) -> None:
        super().__init__(worker, **options)
        app: FleetApp = worker.app
        if worker.concurrency != 1:
            raise SettingsError(
                "invalid_settings", "A worker's concurrency must be 1. Start one for each device."
            )
        identity = Identity(
            id=uuid.uuid4().hex,
            name=worker.hostname.removeprefix("celery@"),
            hostname=worker.hostname,
            device=app.settings.device,
            units=_select_queues(app),
        )
        os.environ[_IDENTITY_VARIABLE] = identity.model_dump_json()
        limit_libraries(app.settings.threads or usable_cores())
        self._heartbeat = Heartbeat(app, identity)

    def create(self, worker: Any) -> Heartbeat:
        return self._heartbeat

    def include(self, worker: Any) -> bool:
        self.obj = self.create(worker)
        worker.steps.insert(0, self)
        return True

    def start(self, worker: Any) -> None:
        super().start(worker)
        # Left to itself, Celery takes up to 5 s to replace a child that has ended.
        worker.timer.call_repeatedly(_POOL_CHECK_SECONDS, lambda: worker.pool.maintain_pool())

    def terminate(self, worker: Any) -> None:
        self.stop(worker)


def _select_queues(app: FleetApp) -> list[str]:
    """Read every queue of each unit that has any among those asked for, and no other. Gives those units."""
    known = app.settings.units
    units: dict[str, None] = {}
    for queue in app.amqp.queues.consume_from:
        name, _ = read_queue_name(queue) or (queue, "")
        if (unit := find_unit(name, known)) is None:
            raise SettingsError("invalid_settings", f"{queue!r} is no unit's queue{suggest(name, known)}")
        units[unit] = None
    app.amqp.queues.select([queue for unit in units for queue in queue_names(unit)])
    return list(units)


def _is_fleet_worker() -> bool:
    """Celery's signals are the whole process's, so they also come from the worker of a user's own app."""
    return _IDENTITY_VARIABLE in os.environ


@cache
def executor(app: FleetApp) -> Executor:
    """The child's one executor."""
    # Last on the path, so that a user's loader is found beside the settings but shadows nothing.
    config = config_path()
    sys.path += [str(folder) for folder in (*([config.parent] if config else []), Path.cwd())]
    return Executor(app, Identity.model_validate_json(os.environ[_IDENTITY_VARIABLE]))


def start_child(app: FleetApp) -> None:
    if _is_fleet_worker():
        executor(app)


def end_child(exit_status: int | None) -> None:
    if _is_fleet_worker():
        # billiard would sleep for a second first, which every command with an embedded fleet would wait out.
        os._exit(exit_status if isinstance(exit_status, int) else 0)


class DiscreetRequest(Request):  # type: ignore[misc]
    """A message as the parent sees it. Whoever sent it, its arguments stay out of logs, events and `inspect`."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._argsrepr = self._kwargsrepr = _HIDDEN
        self.request_dict.update(argsrepr=_HIDDEN, kwargsrepr=_HIDDEN)
        # At a producer's time limit, Celery would publish an outcome beside the record's.
        self.time_limits = (None, None)

    def info(self, safe: bool = False) -> dict[str, Any]:
        info: dict[str, Any] = super().info(safe=True)
        return info
