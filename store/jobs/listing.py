"""Listing jobs and finding one by a prefix of its id, at a cost that doesn't grow with the number of jobs."""

import heapq
import itertools
import json
import re
from collections.abc import Iterator

from speechfleet.contract.names import fold
from speechfleet.contract.status import ENDED, JobInfo, State
from speechfleet.store import keys
from speechfleet.store.jobs.records import Record
from speechfleet.store.redis.client import Redis, run_script

_PAGE_JOBS = 100
#: Only UUIDs are found by a prefix, because a bare producer's `order-1` must never match `order-12`.
_ID_PREFIX = re.compile(r"[0-9a-f][0-9a-f-]{3,34}")


def cursor_of(job: JobInfo) -> str:
    """A job's cursor for paging, which sorts as the indexes do. It stays valid after the job is deleted."""
    return f"{job.created or 0:017.6f} {job.id}"


def list_jobs(
    redis: Redis, state: State | None, unit: str | None, limit: int, owner: str | None = None, after: str = ""
) -> list[JobInfo]:
    """Jobs without their results, the newest first. `after` is the cursor of the previous page's last job."""
    leased = {name.rpartition("/")[0] for name in redis.zrange(keys.LEASES, 0, -1)}
    if state == "running":
        running = [
            job
            for job in _read(redis, iter(leased))
            if (unit is None or fold(job.unit) == fold(unit))
            and owner in (None, job.owner)
            and (not after or cursor_of(job) < after)
        ]
        jobs = iter(sorted(running, key=cursor_of, reverse=True))
    else:
        indexes = ["open", *ENDED]
        if state is not None:
            indexes = [state if state in ENDED else "open"]
        # Extra entries make up for those filtered out below: running jobs, and entries whose records have expired.
        max_entries = limit + len(leased) + _PAGE_JOBS
        entries = []
        for index in indexes:
            found = run_script(
                redis, "list_jobs", [keys.index(index, owner)], fold(unit or ""), max_entries, after
            )
            entries += [entry.split(" ", 2)[1:] for entry in found]
        newest = dict.fromkeys(job_id for _, job_id in heapq.nlargest(max_entries, entries))
        jobs = _read(redis, iter(newest))
    return list(itertools.islice((job for job in jobs if state in (None, job.state)), limit))


def ids_starting_with(redis: Redis, start: str, owner: str | None) -> list[str]:
    """Up to five job ids that have this prefix."""
    start = start.lower()
    if not _ID_PREFIX.fullmatch(start):
        return []
    found = redis.zrangebylex(keys.index("ids", owner), f"[{start}", f"({start}~", 0, 5)
    return [job_id for job_id in found if redis.exists(keys.record(job_id))]


def _read(redis: Redis, job_ids: Iterator[str]) -> Iterator[JobInfo]:
    while page := list(itertools.islice(job_ids, _PAGE_JOBS)):
        for job_id, text in zip(page, run_script(redis, "read_summaries", [], *page), strict=True):
            if fields := json.loads(text):
                yield Record(job_id, fields).info
