"""Cancelling every job that waits or runs."""

import itertools
from collections.abc import Iterable

from speechfleet.contract.names import fold
from speechfleet.contract.requests import Priority
from speechfleet.scheduler.routing import PRIORITIES, lists_of
from speechfleet.store import keys
from speechfleet.store.jobs.messages import read_message
from speechfleet.store.jobs.records import CANCELLED, new_record
from speechfleet.store.jobs.spec import JobSpec
from speechfleet.store.redis.client import Redis, run_script

_PAGE_MESSAGES = 200


def cancel_all(redis: Redis, unit: str | None, known: Iterable[str], owner: str | None = None) -> int:
    """Cancel the jobs of one unit or key, or all, and return their number. `known` are the fleet's units."""
    seconds, microseconds = redis.time()
    args = (fold(unit or ""), seconds + microseconds / 1e6, CANCELLED, owner or "")
    count = 0
    while cancelled := run_script(redis, "cancel_oldest", [], *args):
        count += cancelled
    if owner:  # A bare producer's jobs have no owner.
        return count
    units = [unit] if unit else known
    for each, priority in itertools.product(units, PRIORITIES):
        count += sum(_cancel_messages(redis, name, each, priority) for name in lists_of(each, priority))
    return count


def _cancel_messages(redis: Redis, name: str, unit: str, priority: Priority) -> int:
    """Cancel the bare producers' jobs in the list `name`. Such a job has no record until a worker sees its message."""
    count = skipped = 0
    for _ in range(0, redis.llen(name), _PAGE_MESSAGES):
        page = redis.execute_command(
            "LRANGE", name, -skipped - _PAGE_MESSAGES, -skipped - 1, NEVER_DECODE=True
        )
        for entry in reversed(page):
            message = read_message(entry)
            if message.job_id is None or keys.PART_HEADER in message.headers:
                skipped += 1
                continue
            record = new_record(JobSpec.from_message(message, (unit, priority)), unit)
            count += run_script(redis, "cancel_message", [name], entry, CANCELLED, message.job_id, *record)
    return count
