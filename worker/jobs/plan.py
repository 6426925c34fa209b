"""Where a job stands among its units: its own task, and then each step of `then`.

A transcript with speakers takes two units, the diarizer first.
"""

from dataclasses import dataclass
from typing import Any

from speechfleet.contract.chains import parse_chained
from speechfleet.contract.errors import FleetError
from speechfleet.contract.requests import REQUESTS, AudioRequest, DiarizeRequest, Request, TranscribeRequest
from speechfleet.contract.settings import Settings
from speechfleet.contract.steps import planned_steps, step_request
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
class Plan:
    """What one unit is to do for a job."""

    spec: JobSpec
    #: The step's own request, and what this unit is asked, which may be only the diarization for it.
    step: Request
    request: Request
    #: The results of the job's own task and of its steps, as far as they are done.
    earlier: list[dict[str, Any]]
    #: The unit that the job goes to next, if this one's result is not its outcome.
    next_unit: str | None
    #: The next step's task, if this unit ends a step that is not the last.
    next_task: str
    #: This unit's share of the job's progress, and the job's progress once it is done.
    share: float
    reached: float
    #: Whether the job redacts, so that nothing which this unit hears may be saved in the clear.
    is_encrypted: bool

    @property
    def ends_step(self) -> bool:
        """False while the diarizer works for a recogniser."""
        return self.request is self.step

    @property
    def is_streamed(self) -> bool:
        """Whether its outputs go to the job's log."""
        return not (self.earlier or self.is_encrypted)


def _first_request(record: Record) -> Request:
    spec = record.spec
    if spec.garbled:
        raise FleetError("invalid_request", spec.fault or "The message's arguments are not plain JSON.")
    steps = [(spec.task, spec.fields), *((step["task"], step) for step in spec.checked_steps)]
    if spec.checked and any(
        task not in REQUESTS or fields.keys() - REQUESTS[task].model_fields.keys() - {"task"}
        for task, fields in steps
    ):
        raise Postponed(1, TOO_NEW)
    return parse_chained(REQUESTS[spec.task], spec.fields, spec.previous)


def plan_of(redis: Redis, settings: Settings, record: Record) -> Plan:
    """The units that are to follow are checked first, so that no work is wasted."""
    first, number = _first_request(record), record.step
    if (earlier := Parts(redis).results(record.job_id, number)) is None:
        raise Postponed  # The job has ended since, or Redis has lost its last writes.
    step, planned = step_request(first, earlier), planned_steps(first)
    share = 1 / (1 + len(planned))
    speakers = _diarization(step)
    if speakers and not record.has_advanced:
        recogniser = read_config(redis, settings).unit_for(step, None if number else record.spec.unit)
        own, reached = share * _DIARIZER_SHARE, (number + _DIARIZER_SHARE) * share
        return Plan(record.spec, step, speakers, earlier, recogniser, "", own, reached, is_encrypted=False)
    next_unit, next_task = None, ""
    if following := planned[number:]:
        fleet = read_config(redis, settings)
        units = [fleet.unit_for(each) for each in following]
        diarization = _diarization(following[0])
        next_unit, next_task = fleet.unit_for(diarization) if diarization else units[0], following[0].task
    own = share * (1 - _DIARIZER_SHARE) if speakers else share
    redacts = any(isinstance(each, TranscribeRequest) and each.redact for each in (first, *planned))
    is_encrypted = redacts and isinstance(step, AudioRequest)
    return Plan(
        record.spec, step, step, earlier, next_unit, next_task, own, (number + 1) * share, is_encrypted
    )


def _diarization(request: Request) -> DiarizeRequest | None:
    return request.diarization if isinstance(request, TranscribeRequest) else None
