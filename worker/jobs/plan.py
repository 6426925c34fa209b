"""Working out what a unit is to do for a job, and which unit the job goes to next.

A job runs its own task, and then each step of `then`. A transcript with speakers takes two units, the diarizer first.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from speechfleet.contract.chains import parse_chained
from speechfleet.contract.errors import FleetError
from speechfleet.contract.requests import REQUESTS, AudioRequest, DiarizeRequest, Request, TranscribeRequest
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

#: The share of a transcript's progress that goes to the diarizer.
_DIARIZER_SHARE = 0.25


@dataclass(frozen=True)
class JobPlan:
    """What one unit is to do for a job."""

    spec: JobSpec
    #: The request of the job's present step, or of its own task before any step.
    step_request: Request
    #: What this unit is asked: `step_request` itself, or the diarization that must come before it.
    request: Request
    #: The results so far: that of the job's own task, and then those of its finished steps.
    earlier_results: list[dict[str, Any]]
    #: The unit that the job goes to next, or None if this unit's result ends the job.
    next_unit: str | None
    #: The next step's task. It is empty after the last step, and while a transcription's diarizer runs.
    next_task: str
    #: The fraction of the job's progress that this unit's work makes up.
    progress_share: float
    progress_when_done: float
    #: Whether the job redacts, so that this unit's outputs must be encrypted before they are saved.
    is_encrypted: bool
    #: The result of a step that has nothing to work on. Such a step opens no input and loads no model.
    skipped_result: Result | None = None

    @property
    def ends_step(self) -> bool:
        """Whether this unit produces the step's result. A diarizer that runs ahead of a transcription does not."""
        return self.request is self.step_request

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
    step_share = 1 / (1 + len(steps))

    diarization = _diarization(request)
    if diarization and not (record.has_advanced or skipped):
        return JobPlan(
            spec=record.spec,
            step_request=request,
            request=diarization,
            earlier_results=earlier_results,
            next_unit=read_config(redis, settings).unit_for(request, None if number else record.spec.unit),
            next_task="",
            progress_share=step_share * _DIARIZER_SHARE,
            progress_when_done=(number + _DIARIZER_SHARE) * step_share,
            is_encrypted=False,
        )

    later_steps = steps[number:]
    redacts = any(isinstance(each, TranscribeRequest) and each.redact for each in (first, *steps))
    return JobPlan(
        spec=record.spec,
        step_request=request,
        request=request,
        earlier_results=earlier_results,
        next_unit=_next_unit(redis, settings, later_steps) if later_steps else None,
        next_task=later_steps[0].task if later_steps else "",
        progress_share=step_share * (1 - _DIARIZER_SHARE) if diarization else step_share,
        progress_when_done=(number + 1) * step_share,
        is_encrypted=redacts and isinstance(request, AudioRequest),
        skipped_result=skipped,
    )


def _next_unit(redis: Redis, settings: Settings, later_steps: Sequence[Request]) -> str:
    fleet = read_config(redis, settings)
    units = [fleet.unit_for(step) for step in later_steps]  # Raises if any step has no unit.
    diarization = _diarization(later_steps[0])
    return fleet.unit_for(diarization) if diarization else units[0]


def _diarization(request: Request) -> DiarizeRequest | None:
    return request.diarization if isinstance(request, TranscribeRequest) else None
