"""Ending a job: its outcome is committed at once, and published with those of the same few milliseconds."""

import logging
import math
import threading
import time

from speechfleet.contract.results import Result
from speechfleet.contract.status import ENDED, JobError, Stages, Timings
from speechfleet.scheduler.app import FleetApp
from speechfleet.store.connection import Redis
from speechfleet.store.leases import Claim, Leases, Taking
from speechfleet.store.records import Records, retention_terms
from speechfleet.store.storage import Uploads
from speechfleet.worker.failures import job_error
from speechfleet.worker.publisher import Ending, Publisher

logger = logging.getLogger(__name__)

#: News goes out at once, unless some went out less than this long ago.
_GATHER_SECONDS = 0.05


class Outcomes:
    """A job's lease is held until it is published, so after a crash another worker publishes it."""

    def __init__(self, app: FleetApp, hostname: str, redis: Redis, leases: Leases) -> None:
        self._retention = retention_terms(app.settings)
        self._publisher = Publisher(app, hostname)
        self._redis = redis
        self._leases = leases
        self._lock = threading.RLock()
        self._riders: list[Claim] = []
        self._endings: list[Ending] = []
        self._flushed_at = -math.inf
        self._has_news = threading.Event()
        threading.Thread(target=self._flush_late_news, daemon=True).start()

    def tell_taken(self, rider: Claim) -> None:
        with self._lock:
            self._riders.append(rider)
            self._flush_soon()

    def end(
        self,
        claim: Claim,
        outcome: Result | Exception,
        spent: Timings | None = None,
        device_seconds: float = 0,
        stages: Stages | None = None,
        then: Taking | None = None,
    ) -> Claim | None:
        """Gives the rider that `then` asks for, if there is one."""
        job_id = claim.lease.job_id
        failed = isinstance(outcome, Exception)
        ending = (
            job_error(job_id, outcome) if isinstance(outcome, Exception) else outcome.model_dump(mode="json")
        )
        commit, rider = self._leases.commit(claim.lease, ending, spent, device_seconds, stages, then)
        match commit:
            case "committed":
                runtime = spent.load + spent.prepare + spent.decode + spent.finalize if spent else 0
                self._add(Ending(claim, "failed" if failed else "succeeded", ending, runtime))
            case "had ended":
                self.publish_stored(claim)
            case "lost":
                logger.warning("Job %s was deleted or taken over, so this outcome is dropped", job_id)
                self._leases.give_up(claim.lease)
        return rider

    def publish_stored(self, claim: Claim) -> None:
        """For a job that was cancelled, or whose worker died after committing."""
        record = Records(self._redis).get(claim.lease.job_id)
        if record is None or record.state not in ENDED:
            self._leases.give_up(claim.lease)
            return
        job = record.info
        runtime = job.ended - job.started if job.ended and job.started else 0
        self._add(Ending(claim, job.state, job.error or job.result or {}, runtime))

    def tokens(self) -> set[str]:
        """Those of the leases that it holds until their outcomes are published."""
        with self._lock:
            return {ending.claim.lease.token for ending in self._endings}

    def flush(self) -> None:
        with self._lock:
            riders, endings, self._riders, self._endings = self._riders, self._endings, [], []
            try:
                if riders or endings:
                    self._publish(riders, endings)
            except Exception as error:
                logger.error("Publishing failed, and is left to recovery: %s", type(error).__name__)
                for ending in endings:
                    self._leases.give_up(ending.claim.lease)

    def _add(self, ending: Ending) -> None:
        if ending.state == "succeeded" and (upload := ending.claim.record.order.upload):
            Uploads(self._redis).delete(upload)
        with self._lock:
            self._endings.append(ending)
            self._flush_soon()

    def _flush_soon(self) -> None:
        if time.monotonic() > self._flushed_at + _GATHER_SECONDS:
            self.flush()
        elif not self._has_news.is_set():
            self._has_news.set()

    def _flush_late_news(self) -> None:
        """The next job may be a long one."""
        while self._has_news.wait():
            time.sleep(2 * _GATHER_SECONDS)
            self._has_news.clear()
            if time.monotonic() > self._flushed_at + _GATHER_SECONDS:
                self.flush()
            else:
                self._has_news.set()

    def _publish(self, riders: list[Claim], endings: list[Ending]) -> None:
        self._flushed_at = time.monotonic()
        self._publisher.publish(riders, endings)
        if endings:
            kept = [
                (each.claim.lease, None if each.state == "succeeded" else each.claim.record.order.upload)
                for each in endings
            ]
            self._publisher.forget(self._leases.release(kept, self._retention))
        for each in endings:
            code = f": {each.outcome.code}" if isinstance(each.outcome, JobError) else ""
            logger.info(
                "Job %s on %s %s%s", each.claim.lease.job_id, each.claim.record.unit, each.state, code
            )
