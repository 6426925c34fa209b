"""Celery's results, in the fleet's Redis or the one at `result_url`. Only a job's newest attempt can store one."""

import json
from collections.abc import Sequence

from speechfleet.store import keys
from speechfleet.store.jobs.records import Record
from speechfleet.store.redis.client import Redis, connect, run_script

_RETRY_SECONDS = 60


def store_results(results: Redis, outcomes: Sequence[tuple[Record, str]], seconds: int) -> list[bool]:
    """Store Celery results, each given as the claimed record and the result's JSON, or "" to store none.

    Returns whether each was accepted. The answer is by position, since one call may have two attempts of the same job,
    of which the older is refused.
    """
    args = []
    for record, text in outcomes:
        attempt = record.fields.get("attempt")
        args += [record.job_id, attempt or record.fields["created"], int(bool(attempt)), text]
    return list(map(bool, run_script(results, "store_results", [], seconds, *args))) if args else []


def with_result(results: Redis, job_id: str, result: str) -> str:
    """What Celery has stored for a job, with this JSON as its result. Empty if Celery has nothing there."""
    stored = results.get(keys.result(job_id))
    return json.dumps(json.loads(stored) | {"result": json.loads(result)}) if stored else ""


def forget_results(redis: Redis, results: Redis, job_ids: Sequence[str]) -> None:
    """Delete the results of deleted jobs, and of retried jobs' earlier attempts. Replace those of edited jobs."""
    for job_id in job_ids:
        ended, attempt, edited, result = redis.hmget(
            keys.record(job_id), "ended", "attempt", "edited", "result"
        )
        if edited:
            if corrected := with_result(results, job_id, result):
                run_script(results, "replace_result", [], job_id, edited, corrected)
        elif attempt:
            run_script(results, "forget_result", [], job_id, attempt)
        elif not ended:
            results.delete(keys.result(job_id), keys.attempt(job_id))


def forget_stale_results(redis: Redis, result_url: str) -> None:
    """`forget_results` for the jobs that a client has changed. Workers do it, as a client may lack `result_url`."""
    if job_ids := run_script(redis, "take_due", [keys.STALE_RESULTS], _RETRY_SECONDS):
        with connect(result_url, retries=1) as results:
            forget_results(redis, results, job_ids)
            redis.zrem(keys.STALE_RESULTS, *job_ids)
            # A change that came in the meantime has just lost its entry, so the jobs are read once more.
            forget_results(redis, results, job_ids)
