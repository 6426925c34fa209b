"""What the whole fleet has done, for its operators: counters, the latest loads and evictions, and the queues' ages."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import get_args

from speechfleet.contract.names import fold, spellings
from speechfleet.contract.requests import Priority
from speechfleet.contract.status import ResidencyEvent
from speechfleet.store import keys
from speechfleet.store.redis.client import Redis, run_script

_MAX_EVENTS = 200


def count_refusal(redis: Redis, unit: str) -> None:
    run_script(redis, "add_total", [], f"refusals {fold(unit)}")


def note_event(redis: Redis, event: ResidencyEvent) -> None:
    # A reason's text after a comma may name the unit that needed the room, so only the text before it labels a counter.
    total = f"{event.action}s {fold(event.unit)} {event.reason.partition(',')[0]}"
    run_script(redis, "add_total", [], total, event.model_dump_json(exclude={"time"}), _MAX_EVENTS)


def read_events(redis: Redis) -> list[ResidencyEvent]:
    """The latest loads and evictions, the newest first."""
    return [
        ResidencyEvent(time=int(stream_id.partition("-")[0]) / 1000, **json.loads(entry["event"]))
        for stream_id, entry in redis.xrevrange(keys.EVENTS)
    ]


def read_totals(redis: Redis) -> defaultdict[str, dict[tuple[str, ...], float]]:
    """The fleet's counters: by what is counted, and then by the unit and any second label."""
    totals = defaultdict[str, dict[tuple[str, ...], float]](dict)
    for field, value in sorted(redis.hgetall(keys.TOTALS).items()):
        name, *labels = field.split(" ", 2)
        totals[name][tuple(labels)] = float(value)
    return totals


def read_queues(redis: Redis, units: Sequence[str]) -> Iterator[tuple[str, str, int, float]]:
    """Each unit and priority, with its number of messages and the seconds that the next one has waited."""
    demand, (seconds, microseconds) = redis.pipeline().hgetall(keys.DEMAND).time().execute()
    now = seconds + microseconds / 1e6
    for unit, priority in itertools.product(units, get_args(Priority)):
        total, age = 0, 0.0
        for name in spellings(unit):
            count, queued_at = run_script(redis, "read_queue", [keys.queue_name(name, priority)])
            total += count
            # A bare producer's message has no timestamp, so its age is how long the queue has been non-empty.
            since = queued_at or demand.get(f"{priority}:{fold(unit)}")
            if count and since:
                age = max(age, now - float(since))
        yield unit, priority, total, age


def count_open(redis: Redis, units: Sequence[str]) -> list[int]:
    """The number of each unit's jobs that have a record and have not ended."""
    batch = redis.pipeline(transaction=False)
    for unit in map(fold, units):
        batch.zlexcount(keys.index("open"), f"[{unit} ", f"({unit}!")
    return list(batch.execute())
