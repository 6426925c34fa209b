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
from speechfleet.worker.device.child import end_child, end_task, executor, ignoring_sigterm, start_child
from speechfleet.worker.parent.boot import FleetStep
from speechfleet.worker.parent.messages import RedactedRequest


class _WorkerApp(FleetApp):
    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the app by name, so that a spawned child imports it and gets its tasks."""
        return pkgutil.resolve_name, (f"{__name__}:app",)


class _JobTask(Task):  # type: ignore[misc]
    """The body of every job's task, such as `transcribe` and `speak`. The job's record says what to do."""

    Request = RedactedRequest
    typing = False

    def run(self, /, *args: Any, **kwargs: Any) -> NoReturn:
        with ignoring_sigterm():
            executor(app).run_job(self.name, self.request)
        end_task(app)

    # Celery's own `__call__` is bypassed: a request field named "self" would crash it before the job had a record.
    __call__ = run


# `celery flower` imports this module, and would otherwise listen on every interface with no password.
os.environ.setdefault("FLOWER_ADDRESS", "127.0.0.1")
app = _WorkerApp(load_settings)
app.steps["worker"].add(FleetStep)
for _name in REQUESTS:
    app.register_task(type(_name, (_JobTask,), {"name": _name})())


# The fleet's own tasks (resume, sweep and command) stay out of Flower and the result backend.
_own_task = partial(app.task, shared=False, ignore_result=True, send_events=False, Request=RedactedRequest)


def _resume() -> NoReturn:
    with ignoring_sigterm():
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
    """End the record of a revoked or expired job. Celery drops its message, so it would stay queued for ever."""
    if isinstance(sender, _JobTask):
        with connect(redis_url(app.settings), retries=3) as redis:
            Records(redis).abandon(request.id, app.settings)


signals.worker_process_init.connect(_start_child)
signals.worker_process_shutdown.connect(_end_child)
signals.task_revoked.connect(_end_revoked)
