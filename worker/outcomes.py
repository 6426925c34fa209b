"""Telling Celery of a job's outcome: its result, its callbacks, and Flower. Safe to repeat after a crash."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from celery.app.task import Context
from kombu.exceptions import OperationalError
from redis import RedisError

from speechfleet.contract.errors import JobFailed
from speechfleet.contract.status import JobInfo
from speechfleet.scheduler.app import FleetApp

logger = logging.getLogger(__name__)

#: What a record keeps of a Celery request, so that a job which is sent again loses none of it.
ENVELOPE = (
    "callbacks",
    "chain",
    "chord",
    "errbacks",
    "group",
    "group_index",
    "ignore_result",
    "parent_id",
    "root_id",
)


class Outcomes:
    def __init__(self, app: FleetApp, hostname: str) -> None:
        self._app = app
        self._hostname = hostname

    def publish(self, job: JobInfo, envelope: dict[str, Any]) -> None:
        request = Context(envelope, id=job.id, task=job.task, hostname=self._hostname, delivery_info={})
        backend = self._app.backend
        store = not request.ignore_result
        if job.error is None:
            self._follow(request, job.result)
            backend.mark_as_done(job.id, job.result, request, store)
            runtime = (job.ended or 0) - (job.started or 0)
            self._events.send("task-succeeded", uuid=job.id, result="(hidden)", runtime=runtime)
        elif job.state == "cancelled":
            backend.mark_as_revoked(job.id, "cancelled", request, store)
            self._events.send("task-revoked", uuid=job.id, terminated=False, signum=None, expired=False)
        else:
            error = JobFailed(job.error.code, job.error.message)
            with _faults_of_the_producer(job.id):
                backend.mark_as_failure(job.id, error, request=request, store_result=store)
            # The message may quote the job's input, so Flower gets the code alone.
            self._events.send("task-failed", uuid=job.id, exception=job.error.code, traceback=None)

    def _follow(self, request: Context, result: Any) -> None:
        family = {"parent_id": request.id, "root_id": request.root_id or request.id, "add_to_parent": False}
        steps = [(callback, family) for callback in request.callbacks or ()]
        if request.chain:
            steps.append((request.chain[-1], family | {"chain": request.chain[:-1]}))
        for step, options in steps:
            with _faults_of_the_producer(request.id):
                self._app.signature(step).apply_async((result,), **options)

    @cached_property
    def _events(self) -> Any:
        connection = self._app.connection_for_write()
        return self._app.events.Dispatcher(connection, hostname=self._hostname, buffer_while_offline=False)


@contextmanager
def _faults_of_the_producer(job_id: str) -> Iterator[None]:
    """A malformed callback would fail on every try, and must not hold back the job's own outcome."""
    try:
        yield
    except (OperationalError, RedisError):
        raise
    except Exception as error:
        logger.error("A callback of job %s can't be sent: %s", job_id, type(error).__name__)
