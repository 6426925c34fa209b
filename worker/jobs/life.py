"""A part's life, from its claim to its end. It runs on a thread of its own, and blocks wherever it waits."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel
from redis import RedisError

from speechfleet.contract.errors import FleetError
from speechfleet.contract.names import find_unit
from speechfleet.contract.results import Result
from speechfleet.contract.settings import Settings
from speechfleet.contract.status import ENDED
from speechfleet.store.fleet.config import read_config
from speechfleet.store.jobs.leases import Leases, PutBack
from speechfleet.store.jobs.parts import Parts
from speechfleet.store.jobs.records import Records
from speechfleet.store.redis.client import Redis
from speechfleet.worker.jobs.errors import Fault, about, error_for
from speechfleet.worker.jobs.messages import HasMore, Prepared
from speechfleet.worker.jobs.open_job import OpenJob
from speechfleet.worker.jobs.open_jobs import OpenJobs
from speechfleet.worker.jobs.outcomes import Outcomes
from speechfleet.worker.jobs.part import Part
from speechfleet.worker.jobs.postprocessing import ResultContext, postprocess
from speechfleet.worker.jobs.processors import LoadedUnit, Processors
from speechfleet.worker.jobs.retry_policy import postponement
from speechfleet.worker.jobs.time_limits import long_limit
from speechfleet.worker.models.base import AnyProcessor, Output
from speechfleet.worker.models.pieces import Interim, Piece

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Services:
    """What a runner's parts share."""

    settings: Settings
    redis: Redis
    leases: Leases
    jobs: OpenJobs
    processors: Processors
    outcomes: Outcomes


def live(part: Part, services: Services) -> PutBack | None:
    """Run a part to its end. Returns how it is to be put back, if it is."""
    claim = part.claim
    if claim.record.state in ENDED:
        services.outcomes.publish_stored(part)
        return None
    if unit := _other_unit(part, services):
        return PutBack(claim.lease, unit=unit)
    try:
        _run(part, services)
    except RedisError:
        raise  # It is no fault of the job's.
    except Exception as error:
        cause = Fault.of(error)
        if wait := postponement(cause, claim):
            if wait.backoff:
                message = "Job %s is %s, in %g s"
                logger.warning(message, claim.lease.job_id, wait.activity, wait.seconds, extra=about(claim))
            return PutBack(claim.lease, wait.seconds, wait.activity, wait.refund, wait.backoff, part.costs)
        assert isinstance(cause, Fault)
        services.jobs.abandon(claim)
        part.close()
        services.outcomes.fail(part, cause)
    return None


def _run(part: Part, services: Services) -> None:
    claim = part.claim

    # Open. A bad request or bad audio fails here, before a model is loaded for it.
    part.enter("prepare")
    job = part.files.enter_context(services.jobs.using(claim, part.unit))
    opened = job.open(part)
    plan = job.plan

    # Prepare, and submit.
    unit = services.processors.wait_for(part)
    processor = unit.processor
    values = processor.load(job.decrypt(claim.values))
    share = job.read(part, opened, processor)
    place = share.place if share else "last"
    items = _submit(part, job, processor.prepare(plan.request, share, tuple(values)), place)

    # Collect, and checkpoint. A short job that is answered at once is only saved by its commit.
    is_whole_job = claim.lease.part == 0 and place == "last"
    ends_here = is_whole_job and not plan.next_unit
    unlogged: list[BaseModel] = []
    for outputs, is_last in _collect(part, processor, items):
        streamed = [each for output in outputs for each in output.streamed if plan.is_streamed]
        if is_last and ends_here and not values and not job.has_listener:
            unlogged = streamed
        else:
            saved = job.encrypt(processor.dump([output.value for output in outputs]))
            progress = plan.share * outputs[-1].progress
            args = (claim.lease, progress, len(values), saved, streamed, unit.label)
            if refusal := services.leases.report(*args, last=is_last and ends_here):
                raise error_for(refusal)
        values += [output.value for output in outputs]

    # Finalize, unless other parts are unfinished.
    part.enter("finalize")
    job.finish(part)
    if is_whole_job:
        result = _result(part, job, unit, share, values, services)
    elif count := _close_part(part, place, len(values), services):
        result = part.slow_work(
            lambda: _result(part, job, unit, share, _all_values(part, job, unit, count, services), services),
            long_limit(services.settings.units[part.unit], count),
        )
    else:
        return

    # Commit, and publish.
    services.jobs.abandon(claim)
    part.close()
    if plan.next_unit:
        services.outcomes.pass_on(part, plan, result)
    else:
        services.outcomes.succeed(part, plan, result, unlogged)


def _other_unit(part: Part, services: Services) -> str | None:
    """The unit that the job names, if it was sent to another's queue and the fleet knows it."""
    named = part.claim.record.unit if part.claim.lease.part == 0 else part.unit
    if find_unit(named, [part.unit]):
        return None
    return find_unit(named, read_config(services.redis, services.settings).units)


def _submit(
    part: Part, job: OpenJob, prepared: Iterator[tuple[Any, Piece | None]], place: str
) -> list[tuple[Any, int | None]]:
    """Send the pieces to the device. Returns each item with its piece's number."""
    items: list[tuple[Any, int | None]] = []
    unsent = []
    for item, piece in prepared:
        if piece is None:
            items.append((item, None))
            continue
        unsent.append(message := part.submission(piece))
        items.append((item, message.number))
        if piece.is_awaited:
            part.tell(*unsent)
            unsent = []
    more = [HasMore(part.token, job.expected_parts, job.is_shareable)] if place == "middle" else []
    part.tell(*unsent, Prepared(part.token, part.gate.reason), *more)
    return items


def _collect(
    part: Part, processor: AnyProcessor, items: Sequence[tuple[Any, int | None]]
) -> Iterator[tuple[list[Output[Any]], bool]]:
    """Runs of outputs, in order, each with whether it is the last. A run ends wherever the part has to wait."""
    outputs: list[Output[Any]] = []
    for item, number in items:
        has_more = True
        while has_more:
            if outputs and number is not None and not part.has_answer(number):
                yield outputs, False
                outputs = []
            answer = None if number is None else part.collect(number)
            if has_more := isinstance(answer, Interim):
                answer = answer.answer
            if not outputs:
                part.enter("report")
            outputs.append(processor.complete(item, answer))
    if outputs:
        yield outputs, True


def _close_part(part: Part, place: str, pieces: int, services: Services) -> int:
    """Returns the number of the job's parts if this was the last to finish, and otherwise zero."""
    lease = part.claim.lease
    # A job's parts wait for each other and share batches, and its timings must not count that twice.
    part.spent.decode = part.device_seconds
    part.spent.queue = 0 if lease.part else part.spent.queue
    count = Parts(services.redis).finish(lease, place, pieces, part.costs)
    if isinstance(count, str):
        raise error_for(count)
    return count


def _all_values(part: Part, job: OpenJob, unit: LoadedUnit, count: int, services: Services) -> list[Any]:
    values = []
    for saved in Parts(services.redis).values(part.claim.lease.job_id, count):
        if saved is None:
            raise FleetError("unit_failed", "Redis has lost a finished part. Send the job again.")
        values += unit.processor.load(job.decrypt(saved))
    return values


def _result(
    part: Part, job: OpenJob, unit: LoadedUnit, share: Any, values: Sequence[Any], services: Services
) -> Result:
    claim = part.claim
    result = unit.processor.finalize(job.plan.request, share, values)
    if not job.plan.ends_step:
        return result
    is_whole_job = claim.lease.part == 0 and (share is None or share.place == "last")
    is_one_workers = is_whole_job and not claim.values and not claim.record.has_advanced
    other_models = [] if is_one_workers else Records(services.redis).models(claim.lease.job_id)
    return postprocess(result, ResultContext(job.plan.request, [(part.unit, unit.label), *other_models]))
