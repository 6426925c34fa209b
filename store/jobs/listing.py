"""Listing jobs and finding one by the start of its id, at a cost that doesn't follow the number of jobs."""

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

_PAGE = 100
#: Only ids that are UUIDs are found by their start. A bare producer's `order-1` must never mean `order-12`.
_ID_START = re.compile(r"[0-9a-f][0-9a-f-]{3,34}")


def place_of(job: JobInfo) -> str:
    """Where a job stands in every list, as the indexes write it. It stays valid when the job has gone."""
    return f"{job.created or 0:017.6f} {job.id}"


def list_jobs(
    redis: Redis, state: State | None, unit: str | None, limit: int, owner: str | None = None, after: str = ""
) -> list[JobInfo]:
    """The newest first, without their results. `after` is the place of the last job of the page before."""
    leased = {name.rpartition("/")[0] for name in redis.zrange(keys.LEASES, 0, -1)}
    if state == "running":
        running = [
            job
            for job in _read(redis, iter(leased))
            if (unit is None or fold(job.unit) == fold(unit))
            and owner in (None, job.owner)
            and (not after or place_of(job) < after)
        ]
        jobs = iter(sorted(running, key=place_of, reverse=True))
    else:
        indexes = ["open", *ENDED] if state is None else [state if state in ENDED else "open"]
        # Some open jobs are running, and some entries outlive their records by a moment.
        args = (fold(unit or ""), limit + len(leased) + _PAGE, after)
        entries = (
            entry.split(" ", 2)[1:]
            for index in indexes
            for entry in run_script(redis, "list_jobs", [keys.index(index, owner)], *args)
        )
        jobs = _read(redis, iter(dict.fromkeys(job_id for _, job_id in heapq.nlargest(args[1], entries))))
    return list(itertools.islice((job for job in jobs if state in (None, job.state)), limit))


def ids_starting_with(redis: Redis, start: str, owner: str | None) -> list[str]:
    """A few of them."""
    if not _ID_START.fullmatch(start := start.lower()):
        return []
    found = redis.zrangebylex(keys.index("ids", owner), f"[{start}", f"({start}~", 0, 5)
    return [job_id for job_id in found if redis.exists(keys.record(job_id))]


def _read(redis: Redis, job_ids: Iterator[str]) -> Iterator[JobInfo]:
    while page := list(itertools.islice(job_ids, _PAGE)):
        for job_id, text in zip(page, run_script(redis, "read_summaries", [], *page), strict=True):
            if fields := json.loads(text):
                yield Record(job_id, fields).info
