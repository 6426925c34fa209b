"""A part's life: open, prepare, submit, collect, checkpoint, finalize, commit. `_run` has these in order.

Each part runs on a thread of its own, and blocks wherever it waits.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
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
from speechfleet.worker.jobs.errors import PartError, log_fields, refusal_error
from speechfleet.worker.jobs.messages import HasMoreParts, Prepared, ToDevice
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

#: A processor's item, with the number of its submitted piece, or None if the item needs no model.
_NumberedItem = tuple[Any, int | None]


@dataclass(frozen=True)
class RunnerServices:
    """The connections and caches that all of a runner's parts share."""

    settings: Settings
    redis: Redis
    leases: Leases
    open_jobs: OpenJobs
    processors: Processors
    outcomes: Outcomes


def run_part(part: Part, services: RunnerServices) -> PutBack | None:
    """Run a claimed part to its end. Returns a `PutBack` if the part is to return to a queue."""
    claim = part.claim
    if claim.record.state in ENDED:
        services.outcomes.publish_stored(part)
        return None
    if unit := _unit_to_forward_to(part, services):
        return PutBack(claim.lease, unit=unit)
    try:
        _run(part, services)
    except RedisError:
        raise  # A Redis error is not the job's fault, so the job must not fail for it.
    except Exception as error:
        cause = PartError.of(error)
        if retry := postponement(cause, claim):
            if retry.backoff:
                message = "Job %s is %s, in %g s"
                logger.warning(
                    message, claim.lease.job_id, retry.activity, retry.seconds, extra=log_fields(claim)
                )
            return PutBack(
                claim.lease, retry.seconds, retry.activity, retry.refund, retry.backoff, part.costs
            )
        assert isinstance(cause, PartError)
        services.open_jobs.abandon(claim)
        part.close()
        services.outcomes.fail(part, cause)
    return None


def _run(part: Part, services: RunnerServices) -> None:
    claim = part.claim

    # Open the job. A bad request or bad audio fails here, before a model is loaded for it.
    part.enter_stage("prepare")
    job = part.resources.enter_context(services.open_jobs.using(claim, part.unit))
    read_input = job.open(part)
    plan = job.plan
    if plan.skipped_result:
        _hand_over(part, job, plan.skipped_result, [], services)
        return

    # Wait until the unit is loaded, and read this part's audio or text. A function's call has no such input.
    unit = services.processors.wait_for(part)
    values = unit.processor.load(job.decrypt(claim.values))  # The outputs that earlier tries have saved.
    part_input = read_input(unit.processor)
    position = part_input.place if part_input else "last"
    is_only_part = claim.lease.part == 0 and position == "last"

    # Cut the input into pieces, and submit them to the device process.
    prepared = unit.processor.prepare(plan.request, part_input, tuple(values))
    items = _submit(part, job, prepared, has_next_part=position == "middle")

    # Collect the model's answers, and checkpoint them whenever the part has to wait for more.
    streamed_at_commit: list[BaseModel] = []
    for outputs, is_last in _collect(part, unit.processor, items):
        ends_job = is_last and is_only_part and not plan.next_unit
        if ends_job and not values and not job.has_listener:
            # All of the job's outputs came at once, so skip the checkpoint and let the commit write them.
            streamed_at_commit = _streamed(job, outputs)
        else:
            _checkpoint(part, job, unit, outputs, services, already_saved=len(values), ends_job=ends_job)
        values += [output.value for output in outputs]

    # Finalize. In a long job, the part that finishes last builds the result from the values of all parts.
    part.enter_stage("finalize")
    job.release_input(part)
    if is_only_part:
        result = _build_result(part, job, unit, part_input, values, services, is_only_part=True)
    else:
        part_count = _mark_finished(part, position, len(values), services)
        if not part_count:
            return

        def join_parts() -> Result:
            all_values = _values_of_all_parts(part, job, unit, part_count, services)
            return _build_result(part, job, unit, part_input, all_values, services, is_only_part=False)

        result = part.run_slow(join_parts, long_limit(services.settings.units[part.unit], part_count))

    _hand_over(part, job, job.with_files(part, result), streamed_at_commit, services)


def _hand_over(
    part: Part, job: OpenJob, result: Result, streamed: Sequence[BaseModel], services: RunnerServices
) -> None:
    """Commit and publish the result, or pass it to the job's next unit."""
    plan = job.plan
    services.open_jobs.abandon(part.claim)
    part.close()
    if not plan.earlier_results:
        result.metadata = plan.step_request.metadata
    if plan.next_unit:
        services.outcomes.pass_to_next_unit(part, job, result)
    else:
        services.outcomes.succeed(part, plan, result, streamed)


def _unit_to_forward_to(part: Part, services: RunnerServices) -> str | None:
    """The unit that the job names, if the job was sent to another unit's queue and the fleet knows the name."""
    named = part.claim.record.unit if part.claim.lease.part == 0 else part.unit
    if find_unit(named, [part.unit]):
        return None
    return find_unit(named, read_config(services.redis, services.settings).units)


def _submit(
    part: Part, job: OpenJob, prepared: Iterator[tuple[Any, Piece | None]], *, has_next_part: bool
) -> list[_NumberedItem]:
    """Send the pieces to the device process together. A piece that a listener waits for is sent at once."""
    items: list[_NumberedItem] = []
    unsent: list[ToDevice] = []
    for item, piece in prepared:
        if piece is None:
            items.append((item, None))
            continue
        message = part.new_submission(piece)
        unsent.append(message)
        items.append((item, message.number))
        if piece.is_awaited:
            part.send_to_device(*unsent)
            unsent = []
    unsent.append(Prepared(part.token, part.gate.reason))
    if has_next_part:
        unsent.append(HasMoreParts(part.token, job.expected_parts, job.is_shareable))
    part.send_to_device(*unsent)
    return items


def _collect(
    part: Part, processor: AnyProcessor, items: Sequence[_NumberedItem]
) -> Iterator[tuple[list[Output[Any]], bool]]:
    """Yield the outputs in order, in groups that end wherever the part has to wait. The flag marks the last group."""
    outputs: list[Output[Any]] = []
    for item, number in items:
        while True:
            if outputs and number is not None and not part.has_answer(number):
                yield outputs, False
                outputs = []
            answer: Any = None if number is None else part.wait_for_answer(number)
            # A chat model answers one piece many times, with an `Interim` for all but the last.
            is_interim = isinstance(answer, Interim)
            if not outputs:
                part.enter_stage("report")
            outputs.append(processor.complete(item, answer.answer if is_interim else answer))
            if not is_interim:
                break
    if outputs:
        yield outputs, True


def _streamed(job: OpenJob, outputs: Sequence[Output[Any]]) -> list[BaseModel]:
    """What these outputs add to the job's output log, which streaming clients read."""
    if not job.plan.is_streamed:
        return []
    return list(chain.from_iterable(output.streamed for output in outputs))


def _checkpoint(
    part: Part,
    job: OpenJob,
    unit: LoadedUnit,
    outputs: Sequence[Output[Any]],
    services: RunnerServices,
    *,
    already_saved: int,
    ends_job: bool,
) -> None:
    """Save outputs in Redis, so that a later try resumes after them. Raises if the job ended or the lease is lost."""
    dumped = job.encrypt(unit.processor.dump([output.value for output in outputs]))
    progress = job.plan.progress_share * outputs[-1].progress
    used = defaultdict[str, float](float)
    for output in outputs:
        for name, amount in output.used.items():
            used[name] += amount
    streamed = _streamed(job, outputs)
    refusal = services.leases.report(
        part.claim.lease, progress, already_saved, dumped, streamed, unit.label, used=used, last=ends_job
    )
    if refusal:
        raise refusal_error(refusal)


def _mark_finished(part: Part, position: str, value_count: int, services: RunnerServices) -> int:
    """Record that one part of a long job is done. Returns the job's part count if all are, and otherwise zero."""
    lease = part.claim.lease
    # A long job's timings are summed over its parts, which queue together and share batches. To count no time twice,
    # each part reports only its share of each batch, and only the first part reports its time in the queue.
    part.timings.decode = part.device_seconds
    if lease.part:
        part.timings.queue = 0
    reply = Parts(services.redis).finish(lease, position, value_count, part.costs)
    if isinstance(reply, str):
        raise refusal_error(reply)
    return reply


def _values_of_all_parts(
    part: Part, job: OpenJob, unit: LoadedUnit, part_count: int, services: RunnerServices
) -> list[Any]:
    values = []
    for saved in Parts(services.redis).values(part.claim.lease.job_id, part_count):
        if saved is None:
            raise FleetError("unit_failed", "Redis has lost a finished part. Send the job again.")
        values += unit.processor.load(job.decrypt(saved))
    return values


def _build_result(
    part: Part,
    job: OpenJob,
    unit: LoadedUnit,
    part_input: Any,
    values: Sequence[Any],
    services: RunnerServices,
    *,
    is_only_part: bool,
) -> Result:
    claim = part.claim
    result = unit.processor.finalize(job.plan.request, part_input, values)
    if not job.plan.ends_step:
        return result
    has_moved = claim.record.has_advanced or claim.record.is_transcribed
    ran_only_here = is_only_part and not claim.values and not has_moved
    other_models = [] if ran_only_here else Records(services.redis).models(claim.lease.job_id)
    return postprocess(result, ResultContext(job.plan.request, [(part.unit, unit.label), *other_models]))
