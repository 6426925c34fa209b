"""The Celery app that workers run, and its tasks: `celery -A speechfleet.tasks worker`."""

import os
import pkgutil
from functools import partial
from typing import Any, NoReturn

from celery import Task, signals

from speechfleet.contract.requests import REQUESTS
from speechfleet.host.settings_loader import load_settings
from speechfleet.scheduler.app import COMMAND_TASK, RESUME_TASK, SWEEP_TASK, FleetApp
from speechfleet.store.fleet.commands import WorkerCommand
from speechfleet.store.jobs.records import Records
from speechfleet.store.redis.client import connect, redis_url
from speechfleet.worker.device.child import despite_sigterm, end_child, end_task, executor, start_child
from speechfleet.worker.parent.boot import FleetStep
from speechfleet.worker.parent.messages import RedactedRequest


class _WorkerApp(FleetApp):
    def __reduce__(self) -> tuple[Any, ...]:
        """A child that is spawned imports this app, with its tasks."""
        return pkgutil.resolve_name, (f"{__name__}:app",)


class _JobTask(Task):  # type: ignore[misc]
    Request = RedactedRequest
    typing = False

    def run(self, /, *args: Any, **kwargs: Any) -> NoReturn:
        with despite_sigterm():
            executor(app).handle(self.name, self.request)
        end_task(app)

    # Celery's own __call__ would fail on a field named "self" before the job had a record.
    __call__ = run


# Under `celery flower`, which would otherwise listen everywhere with no password.
os.environ.setdefault("FLOWER_ADDRESS", "127.0.0.1")
app = _WorkerApp(load_settings)
app.steps["worker"].add(FleetStep)
for _name in REQUESTS:
    app.register_task(type(_name, (_JobTask,), {"name": _name})())


# The fleet's own messages stay out of Flower and the result backend.
_own_task = partial(app.task, shared=False, ignore_result=True, send_events=False, Request=RedactedRequest)


def _resume() -> NoReturn:
    with despite_sigterm():
        executor(app).resume()
    end_task(app)


def _sweep() -> None:
    executor(app).services.sweep()


def _handle_command(command: str) -> NoReturn:
    executor(app).commands.handle(WorkerCommand.model_validate_json(command))
    end_task(app)


_own_task(name=RESUME_TASK)(_resume)
_own_task(name=SWEEP_TASK)(_sweep)
_own_task(name=COMMAND_TASK)(_handle_command)


def _start_child(**_: Any) -> None:
    start_child(app)


def _end_child(exitcode: int | None, **_: Any) -> None:
    end_child(app, exitcode)


def _end_revoked(sender: Any, request: Any, **_: Any) -> None:
    """Celery drops the message of a revoked or expired job, and its record must not wait for ever."""
    if isinstance(sender, _JobTask):
        with connect(redis_url(app.settings), retries=3) as redis:
            Records(redis).abandon(request.id, app.settings)


signals.worker_process_init.connect(_start_child)
signals.worker_process_shutdown.connect(_end_child)
signals.task_revoked.connect(_end_revoked)
