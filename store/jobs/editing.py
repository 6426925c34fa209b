"""Correcting the transcript in a job's record. Of two edits at once, the loser is made again on the winner's result."""

import time

from speechfleet.contract.edits import Edit, apply_edit
from speechfleet.contract.errors import FleetError
from speechfleet.contract.requests import REQUESTS
from speechfleet.contract.results import Transcript
from speechfleet.store import keys
from speechfleet.store.jobs.records import Record, Records
from speechfleet.store.jobs.results import with_result
from speechfleet.store.redis.client import Redis, run_script

#: How many of a job's last edits are recognised if they are sent again.
_KEPT_NONCES = 256
_MAX_PUBLISHING_SECONDS = 10
_POLL_SECONDS = 0.02


def edit_job(redis: Redis, job_id: str, edit: Edit, nonce: str) -> list[str] | None:
    """Returns the edit's old phrases and names that weren't found, or None if there is no such job."""
    while record := _published_record(redis, job_id):
        old_nonces = record.fields.get("edit_nonces", "")
        if nonce in old_nonces.split():
            return []
        edited = apply_edit(Transcript.model_validate_json(record.fields["result"]), edit)
        result = edited.transcript.model_dump_json()
        new_nonces = " ".join([*old_nonces.split(), nonce][-_KEPT_NONCES:])
        args = (
            job_id,
            record.fields["ended"],
            old_nonces,
            new_nonces,
            result,
            with_result(redis, job_id, result),
        )
        if run_script(redis, "edit_job", [], *args, despite_full_memory=False):
            return edited.counts.unmatched(edit)
    return None


def is_edited(redis: Redis, job_id: str) -> bool:
    return bool(redis.hexists(keys.record(job_id), "edited"))


def _published_record(redis: Redis, job_id: str) -> Record | None:
    """A worker publishes a result to Celery just after the job ends, which would overwrite an edit made before then."""
    deadline = time.monotonic() + _MAX_PUBLISHING_SECONDS
    while record := Records(redis).get(job_id):
        _check_editable(record)
        if "published" in record.fields:
            return record
        if time.monotonic() > deadline:
            raise FleetError("wait_timeout", f"No worker has published job {job_id}'s result yet. Try again.")
        time.sleep(_POLL_SECONDS)
    return None


def _check_editable(record: Record) -> None:
    task = record.fields["task"]
    if task not in REQUESTS or REQUESTS[task].result is not Transcript:
        message = f"Job {record.job_id} is {task}. Only a transcript or an alignment can be edited."
        raise FleetError("invalid_request", message)
    if record.state != "succeeded":
        message = f"Job {record.job_id} is {record.state}. Only one that has succeeded can be edited."
        raise FleetError("invalid_request", message)
