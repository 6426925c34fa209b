"""What a processor's result goes through before it is committed: warnings, and then redaction."""

from collections.abc import Sequence
from dataclasses import dataclass

from speechfleet.contract.names import fold
from speechfleet.contract.requests import Request, TranscribeRequest
from speechfleet.contract.results import JobWarning, Result, Transcript
from speechfleet.worker.jobs.errors import naming_missing_extra


@dataclass(frozen=True)
class ResultContext:
    request: Request
    #: A unit's name and its model's label, for each model that has worked on the job.
    models: Sequence[tuple[str, str]]


def postprocess(result: Result, context: ResultContext) -> Result:
    for apply in (_warn_of_mixed_models, _redact):
        result = apply(result, context)
    return result


def _warn_of_mixed_models(result: Result, context: ResultContext) -> Result:
    """Warn if a long job's parts ran on different models, as happens while a unit's model is being changed."""
    by_unit: dict[str, set[str]] = {}
    for unit, model in context.models:
        by_unit.setdefault(fold(unit), set()).add(model)
    for unit, models in by_unit.items():
        if len(models) > 1:
            message = f"The job's workers had different models for {unit}: {', '.join(sorted(models))}."
            warning = JobWarning(code="mixed_models", message=message)
            result = result.model_copy(update={"warnings": [*result.warnings, warning]})
    return result


def _redact(result: Result, context: ResultContext) -> Result:
    request = context.request
    if not (isinstance(request, TranscribeRequest) and request.redact):
        return result
    with naming_missing_extra():
        from speechfleet.worker.text.redaction.transcripts import redact
    assert isinstance(result, Transcript)
    return redact(result, request.redact, request.preceding_text)
