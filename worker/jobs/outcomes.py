"""Ending jobs: committing and publishing their outcomes. Jobs that end together share one call to Redis."""

import json
import logging
from collections.abc import Sequence
from concurrent.futures import Executor
from contextlib import suppress

from pydantic import BaseModel
from redis import RedisError

from speechfleet.contract.requests import RedactRequest, Request, SpeakRequest
from speechfleet.contract.results import Generation, Result, Speech
from speechfleet.contract.status import ENDED, JobError, State
from speechfleet.scheduler.app import FleetApp
from speechfleet.store.files.storage import Uploads
from speechfleet.store.jobs.leases import Claim, Leases, Outcome
from speechfleet.store.jobs.records import Records
from speechfleet.store.redis.client import Redis
from speechfleet.worker.jobs.coalescer import Coalescer
from speechfleet.worker.jobs.errors import PartError, job_error, log_fields, refusal_error
from speechfleet.worker.jobs.messages import LeasesReleased, SendToDevice
from speechfleet.worker.jobs.open_job import OpenJob
from speechfleet.worker.jobs.part import Part
from speechfleet.worker.jobs.plan import JobPlan
from speechfleet.worker.jobs.publisher import EndedJob, Publisher

logger = logging.getLogger(__name__)

#: Commits that come within this time of each other share one call to Redis.
_COMMIT_SECONDS = 0.02
#: Outcomes that come within this time of each other are published to Celery together.
_PUBLISH_SECONDS = 0.05


class Outcomes:
    """Takes over an ended part's lease, and holds it until the outcome is published.

    If this worker dies first, the lease expires and another worker publishes the outcome.
    """

    def __init__(
        self,
        app: FleetApp,
        hostname: str,
        redis: Redis,
        leases: Leases,
        threads: Executor,
        send_to_device: SendToDevice,
    ) -> None:
        self._publisher = Publisher(app, hostname, redis, leases)
        self._redis, self._leases, self._threads, self._send_to_device = (
            redis,
            leases,
            threads,
            send_to_device,
        )
        self.commits = Coalescer(self._commit_all, _COMMIT_SECONDS)
        self._publications = Coalescer(self._publish_all, _PUBLISH_SECONDS)

    def note_rider(self, rider: Claim) -> None:
        """Send the Celery events for a job's start. Celery can't, since it never sees a rider's message."""
        self._publications.add(rider)

    def pass_to_next_unit(self, part: Part, job: OpenJob, result: Result) -> None:
        """Save this unit's result, and queue the job for its next unit. Raises if the job has ended meanwhile."""
        plan = job.plan
        assert plan.next_unit
        used = None if plan.precedes_recogniser else _usage(plan.request, result)
        fields = result.model_dump(mode="json")
        # A transcript on its way to the `pii` unit is not yet redacted.
        (saved,) = [fields] if plan.ends_step else job.encrypt([fields])
        is_queued = self._leases.advance(
            part.claim.lease,
            plan.next_unit,
            json.dumps(saved),
            plan.progress_when_done,
            part.costs,
            plan.next_task,
            used,
        )
        if not is_queued:
            raise refusal_error("ended")

    def succeed(self, part: Part, plan: JobPlan, result: Result, streamed: Sequence[BaseModel]) -> None:
        """Commit the job's result. `streamed` is added to the job's output log in the same call."""
        own, *steps = [*plan.earlier_results, result.model_dump(mode="json")]
        text = json.dumps(own | {"then": steps} if steps else own)
        outcome = Outcome(part.claim.lease, text, part.costs, _usage(plan.request, result), streamed)
        self._end(part, outcome)

    def fail(self, part: Part, error: PartError) -> None:
        self._end(part, Outcome(part.claim.lease, job_error(part.claim, error), part.costs))

    def publish_stored(self, part: Part) -> None:
        """Publish the outcome in the record, for a job that was cancelled or whose worker died after committing."""
        part.is_publishing = True
        self._clean_up_and_publish(part.claim, None)

    def flush(self) -> None:
        self.commits.flush()
        self._publications.flush()

    def _end(self, part: Part, outcome: Outcome) -> None:
        state: State = "failed" if isinstance(outcome.ending, JobError) else "succeeded"
        timings = part.timings
        runtime = timings.load + timings.prepare + timings.decode + timings.finalize
        part.is_publishing = True
        self.commits.add((outcome, EndedJob(part.claim, state, outcome.ending, runtime)))

    def _commit_all(self, waiting: list[tuple[Outcome, EndedJob]]) -> None:
        try:
            replies = self._leases.commit(*(outcome for outcome, _ in waiting))
        except Exception as error:
            logger.error("Committing failed, and is left to recovery: %s", type(error).__name__)
            self._give_up([ended.claim for _, ended in waiting])
            return
        for (_, ended), reply in zip(waiting, replies, strict=True):
            claim = ended.claim
            if reply == "committed" and claim.record.spec.upload:
                # Deleting the upload may be slow, and must not delay other jobs' commits.
                self._threads.submit(self._clean_up_and_publish, claim, ended)
            elif reply == "committed":
                self._clean_up_and_publish(claim, ended)
            elif reply == "had ended":
                self._clean_up_and_publish(claim, None)
            else:
                if reply == "lost":
                    message = "Job %s was deleted or taken over, so this outcome is dropped"
                    logger.warning(message, claim.lease.job_id, extra=log_fields(claim))
                self._give_up([claim])

    def _clean_up_and_publish(self, claim: Claim, ended: EndedJob | None) -> None:
        """Delete a successful job's uploaded audio, and publish the outcome: `ended`, or else the one in the record."""
        try:
            ended = ended or self._read_ended(claim)
            if ended and ended.state == "succeeded" and claim.record.spec.upload:
                Uploads(self._redis).delete(claim.record.spec.upload)
                ended = ended._replace(is_upload_deleted=True)
        except Exception as error:
            logger.error("Publishing failed, and is left to recovery: %s", type(error).__name__)
            ended = None
        if ended:
            self._publications.add(ended)
        else:
            self._give_up([claim])

    def _read_ended(self, claim: Claim) -> EndedJob | None:
        """The outcome in the job's record, or None if the job has since been deleted or retried."""
        record = Records(self._redis).get(claim.lease.job_id)
        return EndedJob.from_record(claim, record) if record and record.state in ENDED else None

    def _give_up(self, claims: Sequence[Claim]) -> None:
        with suppress(RedisError):
            self._leases.give_up(*(claim.lease for claim in claims))
        self._send_to_device(LeasesReleased([claim.lease.token for claim in claims]))

    def _publish_all(self, waiting: list[Claim | EndedJob]) -> None:
        riders = [each for each in waiting if isinstance(each, Claim)]
        ended_jobs = [each for each in waiting if isinstance(each, EndedJob)]
        try:
            self._publisher.publish(riders, ended_jobs)
        except Exception as error:
            # The leases stay in Redis. Housekeeping gives them up, and a worker's parent then publishes the outcomes.
            logger.error("Publishing failed, and is left to recovery: %s", type(error).__name__)
        if ended_jobs:
            self._send_to_device(LeasesReleased([ended.claim.lease.token for ended in ended_jobs]))


def _usage(request: Request, result: Result) -> dict[str, float]:
    # The `pii` unit reads only text, and its recogniser has counted the audio.
    used = {"audio_seconds": 0 if isinstance(request, RedactRequest) else getattr(result, "duration", 0)}
    if isinstance(request, SpeakRequest) and isinstance(result, Speech):
        used["characters"] = len(request.text)
    if isinstance(result, Generation):
        used["tokens"] = result.input_tokens + result.new_tokens
    return used
