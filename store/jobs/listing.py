"""Listing jobs, at a cost that follows the length of the list and not the number of jobs."""

import heapq
import itertools
import json
from collections.abc import Iterator

from speechfleet.contract.names import fold
from speechfleet.contract.status import ENDED, JobInfo, State
from speechfleet.store import keys
from speechfleet.store.jobs.records import Record
from speechfleet.store.redis.client import Redis, run_script

_PAGE = 100


def list_jobs(redis: Redis, state: State | None, unit: str | None, limit: int) -> list[JobInfo]:
    """The newest first, without their results."""
    leased = {name.rpartition("/")[0] for name in redis.zrange(keys.LEASES, 0, -1)}
    if state == "running":
        running = [job for job in _read(redis, iter(leased)) if unit is None or fold(job.unit) == fold(unit)]
        jobs = iter(sorted(running, key=lambda job: -(job.created or 0)))
    else:
        indexes = ["open", *ENDED] if state is None else [state if state in ENDED else "open"]
        # Some open jobs are running, and some entries outlive their records by a moment.
        args = (fold(unit or ""), limit + len(leased) + _PAGE)
        entries = (
            entry.split(" ", 2)[1:]
            for index in indexes
            for entry in run_script(redis, "list_jobs", [], index, *args)
        )
        jobs = _read(redis, iter(dict.fromkeys(job_id for _, job_id in heapq.nlargest(args[1], entries))))
    return list(itertools.islice((job for job in jobs if state in (None, job.state)), limit))


def _read(redis: Redis, job_ids: Iterator[str]) -> Iterator[JobInfo]:
    while page := list(itertools.islice(job_ids, _PAGE)):
        for job_id, text in zip(page, run_script(redis, "read_summaries", [], *page), strict=True):
            if fields := json.loads(text):
                yield Record(job_id, fields).info
