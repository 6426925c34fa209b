"""Sending commands and sweep ticks, and counting waiting jobs. Jobs' messages are sent by Lua scripts."""

from collections.abc import Iterable
from typing import Any

from speechfleet.scheduler.app import COMMAND_TASK, RESUME_TASK, SWEEP_TASK, FleetApp
from speechfleet.scheduler.routing import PRIORITIES, lists_of, own_queue, queue_names
from speechfleet.store import keys
from speechfleet.store.fleet.commands import WorkerCommand
from speechfleet.store.redis.client import Redis, run_script

_KEEP_COMMANDS_SECONDS = 600
_KEEP_TICK_SECONDS = 60


def send_command(app: FleetApp, redis: Redis, command: WorkerCommand) -> None:
    _send_to_worker(
        app, redis, command.worker_id, COMMAND_TASK, kwargs={"command": command.model_dump_json()}
    )


def send_resume(app: FleetApp, redis: Redis, worker_id: str) -> None:
    _send_to_worker(app, redis, worker_id, RESUME_TASK)


def send_sweep(app: FleetApp, redis: Redis) -> Any:
    """Queue a sweep tick. Only the newest is kept, and it expires."""
    sent = _send_own(app, SWEEP_TASK, keys.SWEEPS)
    redis.pipeline().ltrim(keys.SWEEPS, 0, 0).expire(keys.SWEEPS, _KEEP_TICK_SECONDS).execute()
    return sent


def _send_to_worker(app: FleetApp, redis: Redis, worker_id: str, task: str, **options: Any) -> None:
    queue = keys.commands(worker_id)
    _send_own(app, task, queue, **options)
    # The worker's heartbeat renews this expiry, so only a dead worker's commands expire.
    redis.expire(queue, _KEEP_COMMANDS_SECONDS)


def _send_own(app: FleetApp, task: str, queue: str, **options: Any) -> Any:
    return app.send_task(task, queue=own_queue(queue), ignore_result=True, add_to_parent=False, **options)


def count_waiting(redis: Redis, units: Iterable[str]) -> dict[str, int]:
    """The number of messages in each unit's queues."""
    lists: dict[str, list[str]] = {unit: [] for unit in units}
    batch = redis.pipeline(transaction=False)
    for unit, names in lists.items():
        for priority in PRIORITIES:
            names += lists_of(unit, priority)
        for name in names:
            batch.llen(name)
    lengths = iter(batch.execute())
    return {unit: sum(next(lengths) for _ in names) for unit, names in lists.items()}


def count_waiting_jobs(redis: Redis, units: Iterable[str]) -> dict[str, int]:
    """The number of each unit's waiting jobs, which leaves out the messages for further parts of running jobs."""
    counts = count_waiting(redis, units)
    for unit, count in counts.items():
        if count:
            running = run_script(redis, "count_running", queue_names(unit))
            counts[unit] = max(0, count - running)
    return counts
