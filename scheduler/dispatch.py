"""Sending the messages that wake workers, and counting those that wait."""

from collections.abc import Iterable
from typing import Any

from kombu.transport.redis import PRIORITY_STEPS, Channel

from speechfleet.contract.requests import Priority
from speechfleet.scheduler.app import ORDER_TASK, SWEEP_TASK, FleetApp
from speechfleet.scheduler.routing import own_queue, queue_name, queue_names
from speechfleet.store import keys
from speechfleet.store.connection import Redis
from speechfleet.store.leases import Leases
from speechfleet.store.records import Order, Records
from speechfleet.store.warmth import WorkerOrder

#: The header that names the part. A message without it is a bare producer's, and has no record yet.
PART_HEADER = "speechfleet_part"
_ORDERS_SECONDS = 600
_TICK_SECONDS = 60


def wake(app: FleetApp, job_id: str, order: Order, part: int = 0, priority: Priority | None = None) -> None:
    """The message holds no request, since the record has it."""
    queue = queue_name(order.unit, priority or order.priority)
    # A job sent from inside a task of the user's must not be listed among that task's results.
    app.send_task(order.task, task_id=job_id, queue=queue, headers={PART_HEADER: part}, add_to_parent=False)


def send_order(app: FleetApp, redis: Redis, order: WorkerOrder) -> None:
    queue = keys.orders(order.worker_id)
    _send_own(app, ORDER_TASK, queue, kwargs={"order": order.model_dump_json()})
    # The worker's heartbeat renews this, so only a dead worker's orders lapse.
    redis.expire(queue, _ORDERS_SECONDS)


def send_sweep(app: FleetApp, redis: Redis) -> Any:
    """One tick is as good as many, so only the newest waits, and not for long."""
    sent = _send_own(app, SWEEP_TASK, keys.SWEEPS)
    redis.pipeline().ltrim(keys.SWEEPS, 0, 0).expire(keys.SWEEPS, _TICK_SECONDS).execute()
    return sent


def _send_own(app: FleetApp, task: str, queue: str, **options: Any) -> Any:
    return app.send_task(task, queue=own_queue(queue), ignore_result=True, add_to_parent=False, **options)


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
