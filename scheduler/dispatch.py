"""Sending the fleet's own messages, and counting the jobs that wait. A job's message is sent by its scripts."""

from collections.abc import Iterable
from typing import Any

from speechfleet.scheduler.app import ORDER_TASK, SWEEP_TASK, FleetApp
from speechfleet.scheduler.routing import own_queue, queue_names
from speechfleet.store import keys
from speechfleet.store.board import NUMERIC_LISTS
from speechfleet.store.connection import Redis
from speechfleet.store.warmth import WorkerOrder

_ORDERS_SECONDS = 600
_TICK_SECONDS = 60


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


def count_waiting(redis: Redis, units: Iterable[str]) -> dict[str, int]:
    suffixes = ["", *NUMERIC_LISTS]
    lists = {unit: [queue + suffix for queue in queue_names(unit) for suffix in suffixes] for unit in units}
    batch = redis.pipeline(transaction=False)
    for name in (name for names in lists.values() for name in names):
        batch.llen(name)
    lengths = iter(batch.execute())
    return {unit: sum(next(lengths) for _ in names) for unit, names in lists.items()}
