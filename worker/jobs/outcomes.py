"""Ending a job: its outcome is committed at once, and published with those of the same few milliseconds."""

import logging
import math
import threading
import time
from dataclasses import replace
from typing import Any

from speechfleet.contract.errors import FleetError
from speechfleet.contract.requests import Request, SpeakRequest
from speechfleet.contract.results import Generation, Result, Speech
from speechfleet.contract.status import ENDED, JobError, Stages, Timings
from speechfleet.contract.steps import step_request
from speechfleet.scheduler.app import FleetApp
from speechfleet.store.files.storage import Uploads
from speechfleet.store.jobs.leases import Claim, Leases, RiderRequest
from speechfleet.store.jobs.parts import Parts
from speechfleet.store.jobs.records import Records
from speechfleet.store.redis.client import Redis
from speechfleet.worker.jobs.errors import about, job_error
from speechfleet.worker.jobs.publisher import Ending, Publisher
from speechfleet.worker.jobs.retry_policy import error_for
from speechfleet.worker.jobs.stages import first_request
from speechfleet.worker.runner.work import Work

logger = logging.getLogger(__name__)

#: Outcomes are published at once, unless some were published less than this long ago.
_GATHER_SECONDS = 0.05


class Outcomes:
    """A job's lease is held until it is published, so after a crash another worker publishes it."""

    def __init__(self, app: FleetApp, hostname: str, redis: Redis, leases: Leases) -> None:
        self._publisher = Publisher(app, hostname, redis, leases)
        self._redis = redis
        self._leases = leases
        self._lock = threading.RLock()
        self._riders: list[Claim] = []
        self._endings: list[Ending] = []
        self._flushed_at = -math.inf
        self._has_pending = threading.Event()
        threading.Thread(target=self._flush_pending, daemon=True).start()

    def note_rider(self, rider: Claim) -> None:
        with self._lock:
            self._riders.append(rider)
            self._flush_soon()

    def pass_on(self, claim: Claim, work: Work, result: Result) -> Exception | None:
        """Give the job to its next unit. Returns an error if the job has ended meanwhile."""
        assert work.next_unit
        record, costs = claim.record, (work.reached, work.spent, work.device_seconds)
        next_task = first_request(record).then[record.step]["task"] if work.ends_step else ""
        used = _usage(work.request, result) if work.ends_step else None
        is_passed = self._leases.advance(claim.lease, work.next_unit, result, *costs, next_task, used)
        return None if is_passed else error_for("ended")

    def end(
        self,
        claim: Claim,
        outcome: Result | Exception,
        spent: Timings | None = None,
        device_seconds: float = 0,
        stages: Stages | None = None,
        then: RiderRequest | None = None,
    ) -> Claim | None:
        """Returns the rider that `then` asks for, if there is one."""
        job_id = claim.lease.job_id
        ending, used = self._ending(claim, outcome)
        failed = isinstance(ending, JobError)
        commit, rider = self._leases.commit(claim.lease, ending, spent, device_seconds, stages, then, used)
        match commit:
            case "committed":
                runtime = spent.load + spent.prepare + spent.decode + spent.finalize if spent else 0
                self._add(Ending(claim, "failed" if failed else "succeeded", ending, runtime))
            case "had ended":
                self.publish_stored(claim)
            case "lost":
                logger.warning(
                    "Job %s was deleted or taken over, so this outcome is dropped", job_id, extra=about(claim)
                )
                self._leases.give_up(claim.lease)
        return rider

    def publish_stored(self, claim: Claim) -> None:
        """For a job that was cancelled, or whose worker died after committing."""
        record = Records(self._redis).get(claim.lease.job_id)
        if record is None or record.state not in ENDED:
            self._leases.give_up(claim.lease)
            return
        self._add(Ending.stored(claim, record))

    def tokens(self) -> set[str]:
        """The tokens of the leases whose outcomes are committed and not yet published."""
        with self._lock:
            return {ending.claim.lease.token for ending in self._endings}

    def flush(self) -> None:
        with self._lock:
            riders, endings, self._riders, self._endings = self._riders, self._endings, [], []
            try:
                if riders or endings:
                    self._flushed_at = time.monotonic()
                    self._publisher.publish(riders, endings)
            except Exception as error:
                logger.error("Publishing failed, and is left to recovery: %s", type(error).__name__)
                for ending in endings:
                    self._leases.give_up(ending.claim.lease)

    def _ending(
        self, claim: Claim, outcome: Result | Exception
    ) -> tuple[dict[str, Any] | JobError, dict[str, float]]:
        """The job's result or error, and what its last step has used."""
        record = claim.record
        if isinstance(outcome, Exception):
            return job_error(claim, outcome), {}
        if (earlier := Parts(self._redis).results(record.job_id, record.step)) is None:
            return job_error(
                claim, FleetError("unit_failed", "Redis has lost a finished step. Send the job again.")
            ), {}
        request = step_request(first_request(record), earlier) if isinstance(outcome, Speech) else None
        first, *steps = [*earlier, outcome.model_dump(mode="json")]
        return first | ({"then": steps} if steps else {}), _usage(request, outcome)

    def _add(self, ending: Ending) -> None:
        if ending.state == "succeeded" and (upload := ending.claim.record.spec.upload):
            Uploads(self._redis).delete(upload)
            ending = replace(ending, is_upload_deleted=True)
        with self._lock:
            self._endings.append(ending)
            self._flush_soon()

    def _flush_soon(self) -> None:
        if time.monotonic() > self._flushed_at + _GATHER_SECONDS:
            self.flush()
        elif not self._has_pending.is_set():
            self._has_pending.set()

    def _flush_pending(self) -> None:
        """Publish delayed outcomes from a thread, since the next job may run for long."""
        while self._has_pending.wait():
            time.sleep(2 * _GATHER_SECONDS)
            self._has_pending.clear()
            if time.monotonic() > self._flushed_at + _GATHER_SECONDS:
                self.flush()
            else:
                self._has_pending.set()


def _usage(request: Request | None, result: Result) -> dict[str, float]:
    used = {"audio_seconds": getattr(result, "duration", 0)}
    if isinstance(request, SpeakRequest):
        used["characters"] = len(request.text)
    if isinstance(result, Generation):
        used["tokens"] = result.input_tokens + result.new_tokens
    return used
