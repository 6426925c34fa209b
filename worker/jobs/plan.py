"""Working out what a unit is to do for a job, and which unit the job goes to next.

A job runs its own task, and then each step of `then`. A transcription may take up to three units: the diarizer, the
recogniser, and the `pii` unit.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

from speechfleet.contract.chains import parse_chained
from speechfleet.contract.errors import FleetError
from speechfleet.contract.requests import (
    REQUESTS,
    AudioRequest,
    DiarizeRequest,
    RedactRequest,
    Request,
    TranscribeRequest,
)
from speechfleet.contract.results import Result
from speechfleet.contract.settings import Settings
from speechfleet.contract.steps import planned_steps, skipped_result, step_request
from speechfleet.store.fleet.config import read_config
from speechfleet.store.jobs.leases import TOO_NEW
from speechfleet.store.jobs.parts import Parts
from speechfleet.store.jobs.records import Record
from speechfleet.store.jobs.spec import JobSpec
from speechfleet.store.redis.client import Redis
from speechfleet.worker.jobs.postponed import Postponed

#: How a transcription's progress is shared between its units.
_PROGRESS_WEIGHTS: dict[type[Request], int] = {TranscribeRequest: 6, DiarizeRequest: 2, RedactRequest: 1}


@dataclass(frozen=True)
class JobPlan:
    """What one unit is to do for a job."""

    spec: JobSpec
    #: The request of the job's present step, or of its own task before any step.
    step_request: Request
    #: What this unit is asked: `step_request` itself, the diarization before it, or the redaction after it.
    request: Request
    #: Whether this unit produces the step's result, and no other unit is to work on it.
    ends_step: bool
    #: The results so far: that of the job's own task, and then those of its finished steps.
    earlier_results: list[dict[str, Any]]
    #: The unit that the job goes to next, or None if this unit's result ends the job.
    next_unit: str | None
    #: The next step's task. It is empty after the last step, and until the present step ends.
    next_task: str
    #: The fraction of the job's progress that this unit's work makes up.
    progress_share: float
    progress_when_done: float
    #: Whether the job redacts, so that this unit's outputs must be encrypted before they are saved.
    is_encrypted: bool
    #: The result of a step that has nothing to work on. Such a step opens no input and loads no model.
    skipped_result: Result | None = None

    @property
    def precedes_recogniser(self) -> bool:
        """Whether this unit is the diarizer of a transcription."""
        return not self.ends_step and isinstance(self.request, DiarizeRequest)

    @property
    def is_streamed(self) -> bool:
        """Whether this unit's outputs go to the job's output log."""
        return not (self.earlier_results or self.is_encrypted)


def _first_request(record: Record) -> Request:
    spec = record.spec
    if spec.garbled:
        raise FleetError("invalid_request", spec.fault or "The message's arguments are not plain JSON.")
    if spec.checked:
        # The client accepted this job, so a task or a field that is unknown here is from a newer release.
        requests = [(spec.task, spec.fields), *((step["task"], step) for step in spec.checked_steps)]
        if not all(_is_known(task, fields) for task, fields in requests):
            raise Postponed(1, TOO_NEW)
    return parse_chained(REQUESTS[spec.task], spec.fields, spec.previous)


def _is_known(task: str, fields: Mapping[str, Any]) -> bool:
    return task in REQUESTS and fields.keys() <= {"task", *REQUESTS[task].model_fields}


def plan_job(redis: Redis, settings: Settings, record: Record) -> JobPlan:
    """Plan the job's present unit. Raises if no unit serves a later step, so that no work is wasted."""
    first, number = _first_request(record), record.step
    earlier_results = Parts(redis).results(record.job_id, number)
    if earlier_results is None:
        raise Postponed  # The earlier steps' results are gone: the job has ended, or Redis has lost writes.
    steps = planned_steps(first)
    skipped = skipped_result(first, earlier_results)
    request = steps[number - 1] if skipped else step_request(first, earlier_results)
    later_steps = steps[number:]

    own_requests = [request] if skipped else _unit_requests(request)
    done = len(own_requests) - 1 if record.is_transcribed else int(record.has_advanced)
    unit_request, *later_requests = own_requests[done:]
    ends_step = not later_requests
    later_requests += chain.from_iterable(map(_unit_requests, later_steps))

    next_unit = None
    if later_requests:
        fleet = read_config(redis, settings)
        # A bare producer may have named the job's own unit only by its queue. This raises if any request has no unit.
        next_unit, *_ = (
            fleet.unit_for(each, record.spec.unit if each is first else None) for each in later_requests
        )

    weights = [_PROGRESS_WEIGHTS.get(type(each), 1) for each in own_requests]
    step_share = 1 / (1 + len(steps))
    redacts = any(isinstance(each, TranscribeRequest) and each.redact for each in (first, *steps))
    has_words = ends_step or not isinstance(unit_request, DiarizeRequest)
    return JobPlan(
        spec=record.spec,
        step_request=request,
        request=unit_request,
        ends_step=ends_step,
        earlier_results=earlier_results,
        next_unit=next_unit,
        next_task=later_steps[0].task if later_steps and ends_step else "",
        progress_share=step_share * weights[done] / sum(weights),
        progress_when_done=step_share * (number + sum(weights[: done + 1]) / sum(weights)),
        is_encrypted=redacts and has_words and isinstance(request, AudioRequest),
        skipped_result=skipped,
    )


def _unit_requests(request: Request) -> list[Request]:
    """What each of the units that a step takes is asked, in order."""
    if not isinstance(request, TranscribeRequest):
        return [request]
    return [each for each in (request.diarization, request, request.redaction) if each]
