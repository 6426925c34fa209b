"""Ending jobs: committing their outcomes, and publishing them. Those that end together go to Redis together."""

import json
import logging
from collections.abc import Sequence
from concurrent.futures import Executor
from contextlib import suppress

from pydantic import BaseModel
from redis import RedisError

from speechfleet.contract.requests import Request, SpeakRequest
from speechfleet.contract.results import Generation, Result
from speechfleet.contract.status import ENDED, JobError, State
from speechfleet.scheduler.app import FleetApp
from speechfleet.store.files.storage import Uploads
from speechfleet.store.jobs.leases import Claim, Leases, Outcome
from speechfleet.store.jobs.records import Records
from speechfleet.store.redis.client import Redis
from speechfleet.worker.jobs.errors import Fault, about, error_for, job_error
from speechfleet.worker.jobs.gathering import Gatherer
from speechfleet.worker.jobs.messages import Released, Tell
from speechfleet.worker.jobs.part import Part
from speechfleet.worker.jobs.plan import Plan
from speechfleet.worker.jobs.publisher import Ending, Publisher

logger = logging.getLogger(__name__)

_COMMIT_SECONDS, _PUBLISH_SECONDS = 0.02, 0.05


class Outcomes:
    """It takes over a part's lease, and holds it until the outcome is published. After a crash, another worker does."""

    def __init__(
        self, app: FleetApp, hostname: str, redis: Redis, leases: Leases, threads: Executor, tell: Tell
    ) -> None:
        self._publisher = Publisher(app, hostname, redis, leases)
        self._redis, self._leases, self._threads, self._tell = redis, leases, threads, tell
        self.commits = Gatherer(self._commit_all, _COMMIT_SECONDS)
        self._news = Gatherer(self._publish_all, _PUBLISH_SECONDS)

    def note_rider(self, rider: Claim) -> None:
        self._news.add(rider)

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

    def publish_stored(self, part: Part) -> None:
        """For a job that was cancelled, or whose worker died after committing."""
        part.is_publishing = True
        self._settle(part.claim, None)

    def flush(self) -> None:
        self.commits.flush()
        self._news.flush()

    def _end(self, part: Part, outcome: Outcome) -> None:
        state: State = "failed" if isinstance(outcome.ending, JobError) else "succeeded"
        runtime = part.spent.load + part.spent.prepare + part.spent.decode + part.spent.finalize
        part.is_publishing = True
        self.commits.add((outcome, Ending(part.claim, state, outcome.ending, runtime)))

    def _commit_all(self, waiting: list[tuple[Outcome, Ending]]) -> None:
        try:
            replies = self._leases.commit(*(outcome for outcome, _ in waiting))
        except Exception as error:
            logger.error("Committing failed, and is left to recovery: %s", type(error).__name__)
            self._give_up([ending.claim for _, ending in waiting])
            return
        for (_, ending), reply in zip(waiting, replies, strict=True):
            claim = ending.claim
            if reply == "committed" and claim.record.spec.upload:
                self._threads.submit(self._settle, claim, ending)  # Storage may be slow.
            elif reply in ("committed", "had ended"):
                self._settle(claim, ending if reply == "committed" else None)
            else:
                if reply == "lost":
                    message = "Job %s was deleted or taken over, so this outcome is dropped"
                    logger.warning(message, claim.lease.job_id, extra=about(claim))
                self._give_up([claim])

    def _settle(self, claim: Claim, ending: Ending | None) -> None:
        """Delete the job's copy of its audio, and publish its ending. With None, that is read from its record."""
        try:
            ending = ending or self._stored_ending(claim)
            if ending and ending.state == "succeeded" and (upload := claim.record.spec.upload):
                Uploads(self._redis).delete(upload)
                ending = ending._replace(is_upload_deleted=True)
        except Exception as error:
            logger.error("Publishing failed, and is left to recovery: %s", type(error).__name__)
            ending = None
        if ending:
            self._news.add(ending)
        else:
            self._give_up([claim])

    def _stored_ending(self, claim: Claim) -> Ending | None:
        """None if the job has been deleted or retried."""
        record = Records(self._redis).get(claim.lease.job_id)
        return Ending.stored(claim, record) if record and record.state in ENDED else None

    def _give_up(self, claims: Sequence[Claim]) -> None:
        with suppress(RedisError):
            self._leases.give_up(*(claim.lease for claim in claims))
        self._tell(Released([claim.lease.token for claim in claims]))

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
