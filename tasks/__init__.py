"""The Celery app that workers run, and its tasks: `celery -A speechfleet.tasks worker`."""

import pkgutil
from typing import Any, NoReturn

from celery import Task, signals
from celery.exceptions import Ignore

from speechfleet.contract.config import load_settings
from speechfleet.contract.requests import REQUESTS
from speechfleet.scheduler.app import FleetApp
from speechfleet.store.connection import connect, redis_url
from speechfleet.store.records import Records
from speechfleet.worker.boot import DiscreetRequest, FleetStep, end_child, executor, start_child


class _WorkerApp(FleetApp):
    def __reduce__(self) -> tuple[Any, ...]:
        """A child that is spawned imports this app, with its tasks."""
        return pkgutil.resolve_name, (f"{__name__}:app",)


class _JobTask(Task):  # type: ignore[misc]
    Request = DiscreetRequest
    typing = False

    def run(self, /, *args: Any, **kwargs: Any) -> NoReturn:
        executor(app).handle(self.name, self.request)
        # The outcome has been published from the record, so Celery must publish none.
        raise Ignore

    # Celery's own __call__ would fail on a field named "self" before the job had a record.
    __call__ = run


app = _WorkerApp(load_settings)
app.steps["worker"].add(FleetStep)
for _name in REQUESTS:
    app.register_task(type(_name, (_JobTask,), {"name": _name})())


def _start_child(**_: Any) -> None:
    start_child(app)


def _end_child(exitcode: int | None, **_: Any) -> None:
    end_child(exitcode)


def _end_revoked(sender: Any, request: Any, **_: Any) -> None:
    """Celery drops the message of a revoked or expired job, and its record must not wait for ever."""
    if isinstance(sender, _JobTask):
        with connect(redis_url(app.settings), retries=3) as redis:
            Records(redis).abandon(request.id, app.settings.retention.job_seconds)


signals.worker_process_init.connect(_start_child)
signals.worker_process_shutdown.connect(_end_child)
signals.task_revoked.connect(_end_revoked)
