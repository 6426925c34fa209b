"""Publishing outcomes to Celery: results, callbacks, and events for Flower. Safe to repeat after a crash."""

import json
import logging
import math
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cached_property
from itertools import compress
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
from speechfleet.store.redis.client import RETRY_FOR_EVER, Redis, connect, result_url
from speechfleet.worker.jobs.errors import log_fields

logger = logging.getLogger(__name__)

HIDDEN = "(hidden)"
_CELERY_STATES = {"succeeded": states.SUCCESS, "failed": states.FAILURE, "cancelled": states.REVOKED}


def shown_kwargs(unit: str) -> str:
    """What Flower shows in place of a job's keyword arguments."""
    return repr({"unit": unit})


class EndedJob(NamedTuple):
    """A job whose outcome is yet to be published."""

    claim: Claim
    state: State
    #: The result as JSON, or the error.
    outcome: str | JobError
    runtime: float
    #: Whether the job's uploaded audio is already deleted.
    is_upload_deleted: bool = False

    @classmethod
    def from_record(cls, claim: Claim, record: Record) -> Self:
        fields = record.fields
        runtime = float(fields["ended"]) - float(fields["started"]) if fields.get("started") else 0
        outcome = JobError.model_validate_json(fields["error"]) if "error" in fields else fields["result"]
        return cls(claim, record.state, outcome, runtime)

    @property
    def error(self) -> Exception | None:
        """The exception that Celery's `AsyncResult.get` is to raise, or None for a success."""
        if not isinstance(self.outcome, JobError):
            return None
        if self.state == "cancelled":
            return TaskRevokedError("cancelled")  # type: ignore[no-any-return]
        return JobFailed(self.outcome.code, self.outcome.message)


class Publisher:
    """Writes outcomes where Celery's clients look for them. Only one thread at a time may call it."""

    def __init__(self, app: FleetApp, hostname: str, redis: Redis, leases: Leases) -> None:
        self._app, self._hostname, self._redis, self._leases = app, hostname, redis, leases
        self._results = connect(result_url(app.settings), RETRY_FOR_EVER)
        self._retention = retention_terms(app.settings)

    def publish(self, riders: Sequence[Claim], ended_jobs: Sequence[EndedJob]) -> None:
        """Publish the ended jobs' outcomes, and release their leases.

        `riders` get the start events that Celery itself sends only for the messages that it delivers.
        """
        for claim in riders:
            self._send_start_events(claim)
        results = [(each.claim.record, self._result(each)) for each in ended_jobs]
        accepted = store_results(self._results, results, self._app.settings.retention.job_seconds)
        for ended in compress(ended_jobs, accepted):
            self._send_callbacks_and_event(ended)
        self._events.flush()
        if ended_jobs:
            self._release(ended_jobs)

    def _send_start_events(self, claim: Claim) -> None:
        job_id, spec = claim.lease.job_id, claim.record.spec
        self._event(
            "task-received",
            job_id,
            name=spec.task,
            args=HIDDEN,
            kwargs=shown_kwargs(claim.record.unit),
            retries=0,
            root_id=spec.envelope.get("root_id") or job_id,
            parent_id=spec.envelope.get("parent_id"),
        )
        if claim.record.state == "running":
            self._event("task-started", job_id)

    def _release(self, ended_jobs: Sequence[EndedJob]) -> None:
        leases_and_uploads = [
            (each.claim.lease, None if each.is_upload_deleted else each.claim.record.spec.upload)
            for each in ended_jobs
        ]
        lost_ids = self._leases.release(leases_and_uploads, self._retention)
        forget_results(self._redis, self._results, lost_ids)
        for each in ended_jobs:
            code = f": {each.outcome.code}" if isinstance(each.outcome, JobError) else ""
            logger.info(
                "Job %s on %s %s%s",
                each.claim.lease.job_id,
                each.claim.record.unit,
                each.state,
                code,
                extra=log_fields(each.claim),
            )

    def _result(self, ended: EndedJob) -> str:
        """The outcome as Celery's backend would store it. The backend's own write is not used, since it takes two
        round trips and checks no fencing token.
        """
        envelope, error = ended.claim.record.spec.envelope, ended.error
        if envelope.get("ignore_result"):
            return ""
        meta: dict[str, Any] = {
            "status": _CELERY_STATES[ended.state],
            "traceback": None,
            "children": [],
            "date_done": datetime.now(UTC).isoformat(),
            "task_id": ended.claim.lease.job_id,
        }
        relatives = {"group_id": envelope.get("group"), "parent_id": envelope.get("parent_id")}
        meta_json = json.dumps(meta | {name: id for name, id in relatives.items() if id}, default=str)
        # A result is JSON already and may be megabytes, so it is spliced in without being parsed.
        result = json.dumps(self._backend.prepare_exception(error), default=str) if error else ended.outcome
        return f'{{"result": {result}, {meta_json[1:]}'

    def _send_callbacks_and_event(self, ended: EndedJob) -> None:
        job_id, spec, outcome = ended.claim.lease.job_id, ended.claim.record.spec, ended.outcome
        if isinstance(outcome, str):
            if any(map(spec.envelope.get, ("callbacks", "chain", "chord"))):
                self._send_callbacks(self._request(ended), json.loads(outcome))
            self._event("task-succeeded", job_id, result=HIDDEN, runtime=ended.runtime)
            return
        request = self._request(ended)
        with skipping_bad_callbacks(job_id):
            self._backend.mark_as_failure(
                job_id,
                ended.error,
                request=request,
                store_result=not request.ignore_result,
                call_errbacks=False,
                state=_CELERY_STATES[ended.state],
            )
        if ended.state == "cancelled":
            self._event("task-revoked", job_id, terminated=False, signum=None, expired=False)
        else:
            self._send_errbacks(request)
            # The message may quote the job's input, so Flower gets the code alone.
            self._event("task-failed", job_id, exception=outcome.code, traceback=None)

    def _request(self, ended: EndedJob) -> Context:
        record = ended.claim.record
        ids = {"id": record.job_id, "stored_id": record.job_id}
        request = Context(
            record.spec.envelope, task=record.spec.task, hostname=self._hostname, delivery_info={}, **ids
        )
        if "published_before" in record.fields:
            request.chord = None  # A retried job must not count towards its Celery chord a second time.
        return request

    def _send_callbacks(self, request: Context, result: Any) -> None:
        with skipping_bad_callbacks(request.id):
            for callback in request.callbacks or ():
                self._send_signature(request, callback, result)
            if request.chain:
                self._send_signature(request, request.chain[-1], result, chain=request.chain[:-1])
        if request.chord:
            with skipping_bad_callbacks(request.id):
                self._backend.mark_as_done(request.id, result, request, store_result=False)

    def _send_errbacks(self, request: Context) -> None:
        """Send each errback as a message. Celery would call an errback inline if its task were imported here."""
        with skipping_bad_callbacks(request.id):
            for errback in request.errbacks or ():
                self._send_signature(request, errback, request.id)

    def _send_signature(self, request: Context, signature: Any, argument: Any, **options: Any) -> None:
        root_id = request.root_id or request.id
        with skipping_bad_callbacks(request.id):
            self._app.signature(signature).apply_async(
                (argument,), parent_id=request.id, root_id=root_id, add_to_parent=False, **options
            )

    def _event(self, kind: str, job_id: str, **fields: Any) -> None:
        self._events.send(kind, uuid=job_id, **fields)

    @cached_property
    def _backend(self) -> Any:
        """The result backend, shared by all threads. `app.backend` would make a new one for each thread."""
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
