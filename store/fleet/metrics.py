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
    # A reason may go on to name the unit that it made room for.
    total = f"{event.action}s {fold(event.unit)} {event.reason.partition(',')[0]}"
    run_script(redis, "add_total", [], total, event.model_dump_json(exclude={"time"}), _MAX_EVENTS)


def read_events(redis: Redis) -> list[ResidencyEvent]:
    """The newest first."""
    return [
        ResidencyEvent(time=int(place.partition("-")[0]) / 1000, **json.loads(entry["event"]))
        for place, entry in redis.xrevrange(keys.EVENTS)
    ]


def read_totals(redis: Redis) -> defaultdict[str, dict[tuple[str, ...], float]]:
    """By what is counted, and then by the unit and any second label."""
    totals = defaultdict[str, dict[tuple[str, ...], float]](dict)
    for field, value in sorted(redis.hgetall(keys.TOTALS).items()):
        name, *labels = field.split(" ", 2)
        totals[name][tuple(labels)] = float(value)
    return totals


def read_queues(redis: Redis, units: Sequence[str]) -> Iterator[tuple[str, str, int, float]]:
    """Each unit and priority, with its messages and the seconds that the next of them has waited."""
    demand, (seconds, microseconds) = redis.pipeline().hgetall(keys.DEMAND).time().execute()
    for unit, priority in itertools.product(units, get_args(Priority)):
        total, age = 0, 0.0
        for name in spellings(unit):
            count, queued_at = run_script(redis, "read_queue", [keys.queue_name(name, priority)])
            # A bare producer's message has no time, so it goes by how long its queue has had any.
            since = count and (queued_at or demand.get(f"{priority}:{fold(unit)}"))
            total, age = total + count, max(age, seconds + microseconds / 1e6 - float(since) if since else 0)
        yield unit, priority, total, age


def count_open(redis: Redis, units: Sequence[str]) -> list[int]:
    """Each unit's jobs that have a record and have not ended."""
    batch = redis.pipeline(transaction=False)
    for unit in map(fold, units):
        batch.zlexcount(keys.index("open"), f"[{unit} ", f"({unit}!")
    return list(batch.execute())
