"""Publishing outcomes to Celery: results, callbacks, and events for Flower. Safe to repeat after a crash."""

import json
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

from celery.app.task import Context
from kombu.exceptions import OperationalError
from redis import RedisError

from speechfleet.contract.errors import JobFailed
from speechfleet.contract.status import JobError, State
from speechfleet.scheduler.app import FleetApp
from speechfleet.store import keys
from speechfleet.store.jobs.leases import Claim
from speechfleet.store.redis.client import FOR_EVER, connect, result_url, run_script

logger = logging.getLogger(__name__)

HIDDEN = "(hidden)"


def shown_for(unit: str) -> str:
    """What Flower has in place of a job's keyword arguments."""
    return repr({"unit": unit})


@dataclass(frozen=True)
class Ending:
    claim: Claim
    state: State
    outcome: dict[str, Any] | JobError
    runtime: float


class Publisher:
    """Not thread-safe. `Outcomes` calls it under a lock."""

    def __init__(self, app: FleetApp, hostname: str) -> None:
        self._app = app
        self._hostname = hostname
        self._results = connect(result_url(app.settings), FOR_EVER)

    def publish(self, riders: Sequence[Claim], endings: Sequence[Ending]) -> None:
        """`riders` get the events that Celery's parent sends for the jobs that it brings itself."""
        for claim in riders:
            job_id, spec = claim.lease.job_id, claim.record.spec
            family = {
                "root_id": spec.envelope.get("root_id") or job_id,
                "parent_id": spec.envelope.get("parent_id"),
            }
            self._event(
                "task-received",
                job_id,
                name=spec.task,
                args=HIDDEN,
                kwargs=shown_for(claim.record.unit),
                retries=0,
                **family,
            )
            if claim.record.state == "running":
                self._event("task-started", job_id)
        self._store([each for each in endings if each.state == "succeeded"])
        for ending in endings:
            self._send_callbacks_and_event(ending)
        self._events.flush()

    def forget(self, job_ids: Sequence[str]) -> None:
        if job_ids:
            self._results.delete(*map(keys.result, job_ids))

    def _store(self, succeeded: Sequence[Ending]) -> None:
        """Store results in one round trip. Celery's backend takes two for each."""
        names, values, now = [], [], datetime.now(UTC).isoformat()
        for ending in succeeded:
            job_id, envelope = ending.claim.lease.job_id, ending.claim.record.spec.envelope
            if not envelope.get("ignore_result"):
                meta: dict[str, Any] = {
                    "status": "SUCCESS",
                    "result": ending.outcome,
                    "traceback": None,
                    "children": [],
                }
                family = {"group_id": envelope.get("group"), "parent_id": envelope.get("parent_id")}
                meta |= {"date_done": now, "task_id": job_id} | {
                    name: id for name, id in family.items() if id
                }
                names.append(keys.result(job_id))
                values.append(json.dumps(meta, default=str))
        if names:
            run_script(
                self._results, "store_results", names, self._app.settings.retention.job_seconds, *values
            )

    def _send_callbacks_and_event(self, ending: Ending) -> None:
        job_id, spec, outcome = ending.claim.lease.job_id, ending.claim.record.spec, ending.outcome
        request = Context(spec.envelope, id=job_id, task=spec.task, hostname=self._hostname, delivery_info={})
        if "published_before" in ending.claim.record.fields:
            request.chord = None  # It has counted this job's first outcome.
        store = not request.ignore_result
        if not isinstance(outcome, JobError):
            self._send_callbacks(request, outcome)
            if request.chord:
                with _skipping_bad_callbacks(job_id):
                    self._backend.mark_as_done(job_id, outcome, request, store_result=False)
            self._event("task-succeeded", job_id, result=HIDDEN, runtime=ending.runtime)
        elif ending.state == "cancelled":
            with _skipping_bad_callbacks(job_id):
                self._backend.mark_as_revoked(job_id, "cancelled", request, store)
            self._event("task-revoked", job_id, terminated=False, signum=None, expired=False)
        else:
            error = JobFailed(outcome.code, outcome.message)
            with _skipping_bad_callbacks(job_id):
                self._backend.mark_as_failure(
                    job_id, error, request=request, store_result=store, call_errbacks=False
                )
            self._send_errbacks(request)
            # The message may quote the job's input, so Flower gets the code alone.
            self._event("task-failed", job_id, exception=outcome.code, traceback=None)

    def _send_callbacks(self, request: Context, result: Any) -> None:
        with _skipping_bad_callbacks(request.id):
            for callback in request.callbacks or ():
                self._send_step(request, callback, result)
            if request.chain:
                self._send_step(request, request.chain[-1], result, chain=request.chain[:-1])

    def _send_errbacks(self, request: Context) -> None:
        """Send each errback as a message. Celery would run one in this process if a user's loader had imported it."""
        with _skipping_bad_callbacks(request.id):
            for errback in request.errbacks or ():
                self._send_step(request, errback, request.id)

    def _send_step(self, request: Context, step: Any, argument: Any, **options: Any) -> None:
        family = {"parent_id": request.id, "root_id": request.root_id or request.id, "add_to_parent": False}
        with _skipping_bad_callbacks(request.id):
            self._app.signature(step).apply_async((argument,), **family, **options)

    def _event(self, kind: str, job_id: str, **fields: Any) -> None:
        self._events.send(kind, uuid=job_id, **fields)

    @cached_property
    def _backend(self) -> Any:
        """One backend for all threads. The app would make one for each."""
        return self._app.backend

    @cached_property
    def _events(self) -> Any:
        return self._app.events.Dispatcher(
            self._app.connection_for_write(),
            hostname=self._hostname,
            buffer_while_offline=False,
            buffer_group={"task"},
            buffer_limit=math.inf,
        )


@contextmanager
def _skipping_bad_callbacks(job_id: str) -> Iterator[None]:
    """A malformed callback would fail on every try, and must not hold back any job's own outcome."""
    try:
        yield
    except (OperationalError, RedisError):
        raise
    except Exception as error:
        logger.error("A callback of job %s can't be sent: %s", job_id, type(error).__name__)
