"""Noticing that workers with different models have worked on one job, as happens while a unit's model is changed."""

from speechfleet.contract.names import fold
from speechfleet.contract.results import JobWarning
from speechfleet.contract.units import ModelSettings, UnitSettings
from speechfleet.store.jobs.records import Records
from speechfleet.worker.models.runtime.hub import cached_commit


def model_label(unit: UnitSettings) -> str:
    """With the commit where it is known, since a branch may be at another one on each worker."""
    if isinstance(unit, ModelSettings) and (revision := cached_commit(unit.model, unit.revision)):
        return f"{unit.title}@{revision}"
    return unit.title


def mixed_models(records: Records, job_id: str, unit: str, own: str) -> list[JobWarning]:
    """A warning for each of the job's units that had several models. `own` builds the result on `unit`."""
    used = {fold(unit): {own}}
    for each, model in records.models(job_id):
        used.setdefault(each, set()).add(model)
    return [
        JobWarning(
            code="mixed_models",
            message=f"The job's workers had different models for {each}: {', '.join(sorted(models))}.",
        )
        for each, models in used.items()
        if len(models) > 1
    ]
