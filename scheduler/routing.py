"""Which queue a job waits in, and which queue a worker reads first."""

import itertools
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, ClassVar, get_args

from kombu import Exchange, Queue
from kombu.utils.scheduling import round_robin_cycle

from speechfleet.contract.names import spellings
from speechfleet.contract.requests import REQUESTS, Priority
from speechfleet.store.fleet.demand import PRIORITY_LIST_SUFFIXES
from speechfleet.store.keys import QUEUE
from speechfleet.store.keys import queue_name as queue_name

PRIORITIES: tuple[Priority, ...] = get_args(Priority)
#: The key in a Celery request under which the worker's parent notes how long the job's queue had waited.
QUEUE_WAIT_KEY = "speechfleet_waited"


@cache
def queues_of(unit: str, priority: Priority) -> tuple[str, ...]:
    """A unit's queues for one priority: one for each way in which a bare producer may spell the unit's name."""
    return tuple(queue_name(spelling, priority) for spelling in spellings(unit))


def lists_of(unit: str, priority: Priority) -> list[str]:
    """Every Redis list that may hold a unit's messages of one priority, including kombu's for numeric priorities."""
    suffixes = ("", *PRIORITY_LIST_SUFFIXES)
    return [queue + suffix for queue, suffix in itertools.product(queues_of(unit, priority), suffixes)]


def queue_names(unit: str) -> list[str]:
    return [queue for priority in PRIORITIES for queue in queues_of(unit, priority)]


def read_queue_name(queue: str) -> tuple[str, Priority] | None:
    """A queue's unit and priority, or None if it is not a unit's queue."""
    if not queue.startswith(QUEUE):
        return None
    unit, _, suffix = queue.removeprefix(QUEUE).partition(".")
    return unit, next((priority for priority in PRIORITIES if priority == suffix), "normal")


def own_queue(name: str) -> Queue:
    """A queue for commands or sweep ticks. It is not declared, or each worker's start would leave a stale binding."""
    return Queue(name, Exchange(name), routing_key=name, no_declare=True)


def route(
    name: str, args: Any, kwargs: Mapping[str, Any] | None, *_: Any, **__: Any
) -> dict[str, str] | None:
    """Celery's router, which sends a task in a user's chain to its unit's queue if it names no queue."""
    request = REQUESTS.get(name)
    if request is None:
        return None
    unit = (kwargs or {}).get("unit") or request.default_unit
    return {"queue": queue_name(unit)} if isinstance(unit, str) else None


class QueueRanking(round_robin_cycle):  # type: ignore[misc]
    """kombu's order of queues: the fleet's own first, then those that the queue arbiter picks."""

    #: Gives the arbiter's queues, best first. The worker sets it on the class, because kombu creates the instances.
    picks: ClassVar[Callable[[], list[str]] | None] = None

    def consume(self, n: int) -> list[str]:
        queues: list[str] = self.items[:n]
        # kombu also uses this class for control channels. Those read no unit's queue, so their order is left alone.
        own = [queue for queue in queues if not queue.startswith(QUEUE)]
        if QueueRanking.picks is None or len(own) == len(queues):
            return queues
        consumed = set(queues)
        return own + [queue for queue in QueueRanking.picks() if queue in consumed]
