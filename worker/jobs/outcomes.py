"""Ending jobs: committing their outcomes, and publishing them. Those that end together go to Redis together."""

import json
import logging
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from pydantic import BaseModel

from speechfleet.contract.requests import Request, SpeakRequest
from speechfleet.contract.results import Generation, Result
from speechfleet.contract.status import ENDED, JobError
from speechfleet.scheduler.app import FleetApp
from speechfleet.store.files.storage import Uploads
from speechfleet.store.jobs.leases import Claim, Commit, Leases, Outcome
from speechfleet.store.jobs.records import Records
from speechfleet.store.redis.client import Redis
from speechfleet.worker.jobs.errors import Fault, about, error_for, job_error
from speechfleet.worker.jobs.gathering import Gatherer
from speechfleet.worker.jobs.messages import Released, Tell
from speechfleet.worker.jobs.part import Part
from speechfleet.worker.jobs.plan import Plan
from speechfleet.worker.jobs.publisher import Ending, Publisher

logger = logging.getLogger(__name__)

_COMMIT_SECONDS, _PUBLISH_SECONDS = 0.005, 0.05


class Outcomes:
    """A job's lease is held until it is published, so after a crash another worker publishes it."""

    def __init__(self, app: FleetApp, hostname: str, redis: Redis, leases: Leases, tell: Tell) -> None:
        self._publisher = Publisher(app, hostname, redis, leases)
        self._redis, self._leases, self._tell = redis, leases, tell
        self._commits = Gatherer(self._commit_all, _COMMIT_SECONDS)
        self._news = Gatherer(self._publish_all, _PUBLISH_SECONDS)
        #: The tokens of the leases that publishing will release.
        self.publishing: set[str] = set()

    def note_rider(self, rider: Claim) -> None:
        self._news.add(rider)

    def commit(self, outcome: Outcome) -> Commit:
        self._commits.add((outcome, committed := Future[Commit]()))
        return committed.result()

    def pass_on(self, part: Part, plan: Plan, result: Result) -> None:
        """Give the job to its next unit. Raises if the job has ended meanwhile."""
        assert plan.next_unit
        used = _usage(plan.request, result) if plan.ends_step else None
        args = (plan.next_unit, result, plan.reached, part.costs, plan.next_task, used)
        if not self._leases.advance(part.claim.lease, *args):
            raise error_for("ended")

    def succeed(self, part: Part, plan: Plan, result: Result, streamed: Sequence[BaseModel]) -> None:
        """`streamed` is what the job's log still lacks."""
        first, *steps = [*plan.earlier, result.model_dump(mode="json")]
        text = json.dumps(first | ({"then": steps} if steps else {}))
        outcome = Outcome(part.claim.lease, text, part.costs, _usage(plan.request, result), streamed)
        self._end(part, outcome)

    def fail(self, part: Part, fault: Fault) -> None:
        self._end(part, Outcome(part.claim.lease, job_error(part.claim, fault), part.costs))

    def publish_stored(self, claim: Claim) -> None:
        """For a job that was cancelled, or whose worker died after committing."""
        record = Records(self._redis).get(claim.lease.job_id)
        if record is None or record.state not in ENDED:
            self._leases.give_up(claim.lease)
        else:
            self._publish(Ending.stored(claim, record))

    def flush(self) -> None:
        self._news.flush()

    def _end(self, part: Part, outcome: Outcome) -> None:
        claim, spent = part.claim, part.spent
        match part.commit(outcome):
            case "committed":
                state: Any = "failed" if isinstance(outcome.ending, JobError) else "succeeded"
                runtime = spent.load + spent.prepare + spent.decode + spent.finalize
                self._publish(Ending(claim, state, outcome.ending, runtime))
            case "had ended":
                self.publish_stored(claim)
            case "lost":
                message = "Job %s was deleted or taken over, so this outcome is dropped"
                logger.warning(message, claim.lease.job_id, extra=about(claim))
                self._leases.give_up(claim.lease)

    def _publish(self, ending: Ending) -> None:
        if ending.state == "succeeded" and (upload := ending.claim.record.spec.upload):
            Uploads(self._redis).delete(upload)
            ending = ending._replace(is_upload_deleted=True)
        self.publishing.add(ending.claim.lease.token)
        self._news.add(ending)

    def _commit_all(self, waiting: list[tuple[Outcome, Future[Commit]]]) -> None:
        try:
            replies, _ = self._leases.commit([outcome for outcome, _ in waiting])
        except Exception as error:
            for _, committed in waiting:
                committed.set_exception(error)
        else:
            for (_, committed), reply in zip(waiting, replies, strict=True):
                committed.set_result(reply)

    def _publish_all(self, news: list[Claim | Ending]) -> None:
        endings = [each for each in news if isinstance(each, Ending)]
        try:
            self._publisher.publish([each for each in news if isinstance(each, Claim)], endings)
        except Exception as error:
            # The device process finds the leases that are left, and gives them up.
            logger.error("Publishing failed, and is left to recovery: %s", type(error).__name__)
        if endings:
            self._tell(Released([ending.claim.lease.token for ending in endings]))


def _usage(request: Request, result: Result) -> dict[str, float]:
    used = {"audio_seconds": getattr(result, "duration", 0)}
    if isinstance(request, SpeakRequest):
        used["characters"] = len(request.text)
    if isinstance(result, Generation):
        used["tokens"] = result.input_tokens + result.new_tokens
    return used
