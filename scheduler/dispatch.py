"""Sending the messages that wake workers, and counting those that wait."""

from collections.abc import Iterable

from kombu.transport.redis import PRIORITY_STEPS, Channel

from speechfleet.contract.requests import Priority
from speechfleet.scheduler.app import FleetApp
from speechfleet.scheduler.routing import queue_name, queue_names
from speechfleet.store.connection import Redis
from speechfleet.store.leases import Leases
from speechfleet.store.records import Order, Records

#: The header that names the part. A message without it is a bare producer's, and has no record yet.
PART_HEADER = "speechfleet_part"


def wake(app: FleetApp, job_id: str, order: Order, part: int = 0, priority: Priority | None = None) -> None:
    """The message holds no request, since the record has it."""
    queue = queue_name(order.unit, priority or order.priority)
    # A job sent from inside a task of the user's must not be listed among that task's results.
    app.send_task(order.task, task_id=job_id, queue=queue, headers={PART_HEADER: part}, add_to_parent=False)


def recover(app: FleetApp, redis: Redis) -> None:
    """Send again, ahead of the backlog, each part whose worker stopped renewing its lease."""
    leases = Leases(redis)
    for job_id, part in leases.reap():
        if record := Records(redis).get(job_id):
            wake(app, job_id, record.order, part, "high")
        else:
            leases.forget(job_id, part)


def count_waiting(redis: Redis, units: Iterable[str]) -> dict[str, int]:
    # kombu keeps a list for each step of a message's numeric priority.
    suffixes = [f"{Channel.sep}{step}" if step else "" for step in PRIORITY_STEPS]
    lists = {unit: [queue + suffix for queue in queue_names(unit) for suffix in suffixes] for unit in units}
    batch = redis.pipeline(transaction=False)
    for name in (name for names in lists.values() for name in names):
        batch.llen(name)
    lengths = iter(batch.execute())
    return {unit: sum(next(lengths) for _ in names) for unit, names in lists.items()}
