"""What the whole fleet has done, for its operators: counters, the latest loads and evictions, and the queues' ages."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import get_args

from speechfleet.contract.names import fold, spellings
from speechfleet.contract.requests import Priority
from speechfleet.contract.status import ResidencyEvent
from speechfleet.store import keys
from speechfleet.store.redis.client import Redis, run_script

_MOST_EVENTS = 200


def count_refusal(redis: Redis, unit: str) -> None:
    run_script(redis, "add_total", [], f"refusals {fold(unit)}")


def note_event(redis: Redis, event: ResidencyEvent) -> None:
    # A reason may go on to name the unit that it made room for.
    total = f"{event.action}s {fold(event.unit)} {event.reason.partition(',')[0]}"
    run_script(redis, "add_total", [], total, event.model_dump_json(exclude={"time"}), _MOST_EVENTS)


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
    queues = [
        (unit, priority, name)
        for unit in units
        for priority in get_args(Priority)
        for name in spellings(unit)
    ]
    batch = redis.pipeline(transaction=False)
    for _, priority, name in queues:
        queue = keys.queue_name(name, priority)
        batch.llen(queue).lindex(queue, -1)
    *replies, demand, (seconds, microseconds) = batch.hgetall(keys.DEMAND).time().execute()
    found = defaultdict[tuple[str, str], tuple[int, float]](lambda: (0, 0))
    for (unit, priority, _), count, message in zip(queues, replies[::2], replies[1::2], strict=True):
        # A bare producer's message has no time, so it goes by how long its queue has had any.
        since = message and (_queued_at(redis, message) or demand.get(f"{priority}:{fold(unit)}"))
        age = seconds + microseconds / 1e6 - float(since) if since else 0
        found[unit, priority] = found[unit, priority][0] + count, max(found[unit, priority][1], age)
    return ((*queue, *figures) for queue, figures in found.items())


def _queued_at(redis: Redis, message: str) -> str | None:
    with suppress(ValueError, LookupError, TypeError):
        since: str | None = redis.hget(keys.record(json.loads(message)["headers"]["id"]), "queued_at")
        return since
    return None
