"""Cancelling every job that waits or runs."""

from collections.abc import Iterable

from speechfleet.contract.names import fold
from speechfleet.scheduler.routing import PRIORITIES, queues_of
from speechfleet.store import keys
from speechfleet.store.fleet.demand import NUMERIC_LISTS
from speechfleet.store.jobs.messages import read_message
from speechfleet.store.jobs.records import CANCELLED, new_record
from speechfleet.store.jobs.spec import JobSpec
from speechfleet.store.redis.client import Redis, run_script

_PAGE = 200


def cancel_all(redis: Redis, unit: str | None, known: Iterable[str], owner: str | None = None) -> int:
    """Cancel the jobs of one unit or key, or all, and return their number. `known` are the fleet's units."""
    seconds, microseconds = redis.time()
    args, count = (fold(unit or ""), seconds + microseconds / 1e6, CANCELLED, owner or ""), 0
    while cancelled := run_script(redis, "cancel_oldest", [], *args):
        count += cancelled
    units = () if owner else [unit] if unit else known
    return count + sum(_cancel_messages(redis, each) for each in units)


def _cancel_messages(redis: Redis, unit: str) -> int:
    """A bare producer's jobs have no records until a worker sees their messages."""
    count = 0
    lists = [
        (queue + suffix, priority)
        for priority in PRIORITIES
        for queue in queues_of(unit, priority)
        for suffix in ("", *NUMERIC_LISTS)
    ]
    for name, priority in lists:
        skipped = 0
        for _ in range(0, redis.llen(name), _PAGE):
            page = redis.execute_command("LRANGE", name, -skipped - _PAGE, -skipped - 1, NEVER_DECODE=True)
            for entry in reversed(page):
                message = read_message(entry)
                if message.job_id is None or keys.PART_HEADER in message.headers:
                    skipped += 1
                    continue
                record = new_record(JobSpec.from_message(message, (unit, priority)), unit)
                count += run_script(
                    redis, "cancel_message", [name], entry, CANCELLED, message.job_id, *record
                )
    return count
