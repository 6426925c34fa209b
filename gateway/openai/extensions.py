"""The fields that the fleet adds to OpenAI's JSON responses."""

from collections.abc import Sequence
from typing import Any

from speechfleet.contract.results import JobWarning, Result
from speechfleet.gateway.storage_urls import hide_in_result


def steps_and_warnings(
    result: Result, job_id: str, more_warnings: Sequence[JobWarning] = ()
) -> dict[str, Any]:
    """`then`, with the results of the job's steps, and `warnings`. A field that would be empty is left out."""
    fields = result.model_dump(mode="json", include={"then"})
    hide_in_result(fields, job_id)
    if warnings := [*result.warnings, *more_warnings]:
        fields["warnings"] = [warning.model_dump() for warning in warnings]
    return fields
