"""Publishing outcomes to Celery: results, callbacks, and events for Flower. Safe to repeat after a crash."""

import json
import logging
import math
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, NamedTuple, Self

from celery import states
from celery.app.task import Context
from celery.exceptions import TaskRevokedError

from speechfleet.contract.errors import JobFailed
from speechfleet.contract.status import JobError, State
from speechfleet.scheduler.app import FleetApp
from speechfleet.scheduler.backend import skipping_bad_callbacks
from speechfleet.store.jobs.leases import Claim, Leases
from speechfleet.store.jobs.records import Record, retention_terms
from speechfleet.store.jobs.results import forget_results, store_results
from speechfleet.store.redis.client import FOR_EVER, Redis, connect, result_url
from speechfleet.worker.jobs.errors import about

logger = logging.getLogger(__name__)

HIDDEN = "(hidden)"
_CELERY_STATES = {"succeeded": states.SUCCESS, "failed": states.FAILURE, "cancelled": states.REVOKED}


def shown_for(unit: str) -> str:
    """What Flower has in place of a job's keyword arguments."""
    return repr({"unit": unit})


class Ending(NamedTuple):
    claim: Claim
    state: State
    #: The result as JSON, or the error.
    outcome: str | JobError
    runtime: float
    #: Whether the job's copy of its audio is already deleted.
    is_upload_deleted: bool = False

    @classmethod
    def stored(cls, claim: Claim, record: Record) -> Self:
        """From the record of a job that has ended."""
        fields = record.fields
        runtime = float(fields["ended"]) - float(fields["started"]) if fields.get("started") else 0
        outcome = fields.get("result") or JobError.model_validate_json(fields["error"])
        return cls(claim, record.state, outcome, runtime)

    @property
    def error(self) -> Exception | None:
        """What Celery's result raises."""
        if not isinstance(self.outcome, JobError):
            return None
        if self.state == "cancelled":
            return TaskRevokedError("cancelled")  # type: ignore[no-any-return]
        return JobFailed(self.outcome.code, self.outcome.message)


class Publisher:
    """Not thread-safe."""

    def __init__(self, app: FleetApp, hostname: str, redis: Redis, leases: Leases) -> None:
        self._app, self._hostname, self._redis, self._leases = app, hostname, redis, leases
        self._results = connect(result_url(app.settings), FOR_EVER)
        self._retention = retention_terms(app.settings)

    def publish(self, riders: Sequence[Claim], endings: Sequence[Ending]) -> None:
        """Publish the endings and release their leases.

        `riders` get the events that Celery's parent sends for the jobs that it brings itself.
        """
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
        results = [(each.claim.record, self._result(each)) for each in endings]
        stale = store_results(self._results, results, self._app.settings.retention.job_seconds)
        for ending in endings:
            if ending.claim.lease.job_id not in stale:
                self._send_callbacks_and_event(ending)
        self._events.flush()
        if endings:
            self._release(endings)

    def _release(self, endings: Sequence[Ending]) -> None:
        kept = [
            (each.claim.lease, None if each.is_upload_deleted else each.claim.record.spec.upload)
            for each in endings
        ]
        forget_results(self._redis, self._results, self._leases.release(kept, self._retention))
        for each in endings:
            code = f": {each.outcome.code}" if isinstance(each.outcome, JobError) else ""
            logger.info(
                "Job %s on %s %s%s",
                each.claim.lease.job_id,
                each.claim.record.unit,
                each.state,
                code,
                extra=about(each.claim),
            )

    def _result(self, ending: Ending) -> str:
        """As Celery's backend would store it, which takes two round trips for each and has no fence."""
        envelope, error = ending.claim.record.spec.envelope, ending.error
        if envelope.get("ignore_result"):
            return ""
        meta: dict[str, Any] = {
            "status": _CELERY_STATES[ending.state],
            "traceback": None,
            "children": [],
            "date_done": datetime.now(UTC).isoformat(),
            "task_id": ending.claim.lease.job_id,
        }
        family = {"group_id": envelope.get("group"), "parent_id": envelope.get("parent_id")}
        rest = json.dumps(meta | {name: id for name, id in family.items() if id}, default=str)
        # The result is JSON already, and may be megabytes.
        result = json.dumps(self._backend.prepare_exception(error), default=str) if error else ending.outcome
        return f'{{"result": {result}, {rest[1:]}'

    def _send_callbacks_and_event(self, ending: Ending) -> None:
        job_id, spec, outcome = ending.claim.lease.job_id, ending.claim.record.spec, ending.outcome
        if isinstance(outcome, str):
            if any(map(spec.envelope.get, ("callbacks", "chain", "chord"))):
                self._send_callbacks(self._request(ending), json.loads(outcome))
            self._event("task-succeeded", job_id, result=HIDDEN, runtime=ending.runtime)
            return
        request = self._request(ending)
        with skipping_bad_callbacks(job_id):
            stores, state = not request.ignore_result, _CELERY_STATES[ending.state]
            self._backend.mark_as_failure(job_id, ending.error, None, request, stores, False, state)
        if ending.state == "cancelled":
            self._event("task-revoked", job_id, terminated=False, signum=None, expired=False)
        else:
            self._send_errbacks(request)
            # The message may quote the job's input, so Flower gets the code alone.
            self._event("task-failed", job_id, exception=outcome.code, traceback=None)

    def _request(self, ending: Ending) -> Context:
        record = ending.claim.record
        ids = {"id": record.job_id, "stored_id": record.job_id}
        request = Context(
            record.spec.envelope, task=record.spec.task, hostname=self._hostname, delivery_info={}, **ids
        )
        if "published_before" in record.fields:
            request.chord = None  # It has counted this job's first outcome.
        return request

    def _send_callbacks(self, request: Context, result: Any) -> None:
        with skipping_bad_callbacks(request.id):
            for callback in request.callbacks or ():
                self._send_step(request, callback, result)
            if request.chain:
                self._send_step(request, request.chain[-1], result, chain=request.chain[:-1])
        if request.chord:
            with skipping_bad_callbacks(request.id):
                self._backend.mark_as_done(request.id, result, request, store_result=False)

    def _send_errbacks(self, request: Context) -> None:
        """Send each errback as a message. Celery would run one in this process if a user's loader had imported it."""
        with skipping_bad_callbacks(request.id):
            for errback in request.errbacks or ():
                self._send_step(request, errback, request.id)

    def _send_step(self, request: Context, step: Any, argument: Any, **options: Any) -> None:
        family = {"parent_id": request.id, "root_id": request.root_id or request.id, "add_to_parent": False}
        with skipping_bad_callbacks(request.id):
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
