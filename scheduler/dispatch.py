"""Sending commands and sweep ticks, and counting waiting jobs. Jobs' messages are sent by Lua scripts."""

from collections.abc import Iterable
from typing import Any

from speechfleet.scheduler.app import COMMAND_TASK, RESUME_TASK, SWEEP_TASK, FleetApp
from speechfleet.scheduler.routing import own_queue, queue_names
from speechfleet.store import keys
from speechfleet.store.fleet.commands import WorkerCommand
from speechfleet.store.fleet.demand import NUMERIC_LISTS
from speechfleet.store.redis.client import Redis, run_script

_QUEUE_SECONDS = 600
_TICK_SECONDS = 60


def send_command(app: FleetApp, redis: Redis, command: WorkerCommand) -> None:
    _send_to_worker(
        app, redis, command.worker_id, COMMAND_TASK, kwargs={"command": command.model_dump_json()}
    )


def send_resume(app: FleetApp, redis: Redis, worker_id: str) -> None:
    _send_to_worker(app, redis, worker_id, RESUME_TASK)


def send_sweep(app: FleetApp, redis: Redis) -> Any:
    """Queue a sweep tick. Only the newest is kept, and it expires."""
    sent = _send_own(app, SWEEP_TASK, keys.SWEEPS)
    redis.pipeline().ltrim(keys.SWEEPS, 0, 0).expire(keys.SWEEPS, _TICK_SECONDS).execute()
    return sent


def _send_to_worker(app: FleetApp, redis: Redis, worker_id: str, task: str, **options: Any) -> None:
    queue = keys.commands(worker_id)
    _send_own(app, task, queue, **options)
    # The worker's heartbeat renews this, so only a dead worker's commands expire.
    redis.expire(queue, _QUEUE_SECONDS)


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


def count_waiting_jobs(redis: Redis, units: Iterable[str]) -> dict[str, int]:
    """Without the messages for the further parts of a job that is running. Those are put at a queue's head."""
    counts = count_waiting(redis, units)
    for unit in (unit for unit, count in counts.items() if count):
        counts[unit] = max(0, counts[unit] - run_script(redis, "count_running", list(queue_names(unit))))
    return counts
