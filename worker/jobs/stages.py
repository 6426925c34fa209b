"""Where a job stands among its units: its own task, and then each step of `then`.

A transcript with speakers takes two units, the diarizer first.
"""

from dataclasses import dataclass
from typing import Any

from speechfleet.contract.errors import FleetError
from speechfleet.contract.requests import REQUESTS, DiarizeRequest, Request, TranscribeRequest
from speechfleet.contract.settings import Settings
from speechfleet.contract.steps import planned_steps, step_request
from speechfleet.store.fleet.config import read_config
from speechfleet.store.jobs.parts import Parts
from speechfleet.store.jobs.records import Record
from speechfleet.store.redis.client import Redis
from speechfleet.worker.runner.work import Postponed, TooNew, Work

#: The share of a transcript's progress that goes to the diarizer.
_DIARIZER_SHARE = 0.25


@dataclass(frozen=True)
class Stage:
    #: The step's own request, of which the work's may be only the diarization.
    request: Request
    #: It has no part yet.
    work: Work
    #: Whether the job redacts, so that nothing which is heard may be saved in the clear.
    is_private: bool


def earlier_results(redis: Redis, record: Record) -> list[dict[str, Any]]:
    """The results of the job's own task and of its steps, as far as they are done."""
    if (results := Parts(redis).results(record.job_id, record.step)) is None:
        raise Postponed  # The job has ended since, or Redis has lost its last writes.
    return results


def first_request(record: Record) -> Request:
    spec = record.spec
    if spec.garbled:
        raise FleetError("invalid_request", spec.fault or "The message's arguments are not plain JSON.")
    steps = [(spec.task, spec.fields), *((step["task"], step) for step in spec.checked_steps)]
    if spec.checked and any(
        task not in REQUESTS or fields.keys() - REQUESTS[task].model_fields.keys() - {"task"}
        for task, fields in steps
    ):
        raise TooNew
    return REQUESTS[spec.task].parse(spec.fields, spec.previous)


def current_stage(redis: Redis, settings: Settings, record: Record) -> Stage:
    """The units that are to follow are checked first, so that no work is wasted."""
    first, number = first_request(record), record.step
    request, planned = step_request(first, earlier_results(redis, record)), planned_steps(first)
    speakers = _diarization(request)
    share = 1 / (1 + len(planned))
    work = Work(request, None, share=share, reached=(number + 1) * share, is_streamed=not number)
    if speakers and not record.has_advanced:
        work.next_unit = read_config(redis, settings).unit_for(request, None if number else record.spec.unit)
        work.request, work.ends_step = speakers, False
        work.share, work.reached = share * _DIARIZER_SHARE, (number + _DIARIZER_SHARE) * share
    else:
        work.share *= 1 - _DIARIZER_SHARE if speakers else 1
        if following := planned[number:]:
            fleet = read_config(redis, settings)
            units = [fleet.unit_for(each) for each in following]
            work.next_unit = (
                fleet.unit_for(speakers) if (speakers := _diarization(following[0])) else units[0]
            )
    is_private = any(isinstance(each, TranscribeRequest) and each.redact for each in (first, *planned))
    return Stage(request, work, is_private)


def _diarization(request: Request) -> DiarizeRequest | None:
    return request.diarization if isinstance(request, TranscribeRequest) else None
