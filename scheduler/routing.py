"""Which queue a job waits in, and which queue a worker reads first."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, ClassVar, get_args

from kombu import Exchange, Queue
from kombu.utils.scheduling import round_robin_cycle

from speechfleet.contract.names import spellings
from speechfleet.contract.requests import REQUESTS, Priority
from speechfleet.store.keys import QUEUE
from speechfleet.store.keys import queue_name as queue_name

PRIORITIES: tuple[Priority, ...] = get_args(Priority)


@cache
def queues_of(unit: str, priority: Priority) -> tuple[str, ...]:
    return tuple(queue_name(spelling, priority) for spelling in spellings(unit))


#: The key of Celery's request under which the parent notes how long the job's queue had waited.
WAITED = "speechfleet_waited"


def queue_names(unit: str) -> list[str]:
    return [queue for priority in PRIORITIES for queue in queues_of(unit, priority)]


def read_queue_name(queue: str) -> tuple[str, Priority] | None:
    """The unit and priority, or None for a queue that is no unit's."""
    if not queue.startswith(QUEUE):
        return None
    unit, _, suffix = queue.removeprefix(QUEUE).partition(".")
    return unit, next((priority for priority in PRIORITIES if priority == suffix), "normal")


def own_queue(name: str) -> Queue:
    """A queue for the fleet's own messages. Declaring it would leave a binding in Redis for every worker's start."""
    return Queue(name, Exchange(name), routing_key=name, no_declare=True)


def route(
    name: str, args: Any, kwargs: Mapping[str, Any] | None, *_: Any, **__: Any
) -> dict[str, str] | None:
    """Celery's router: a step of a user's chain that names no queue goes to its unit's."""
    request = REQUESTS.get(name)
    unit = request and ((kwargs or {}).get("unit") or request.default_unit)
    return {"queue": queue_name(unit)} if isinstance(unit, str) else None


class QueueRanking(round_robin_cycle):  # type: ignore[misc]
    """kombu's order of queues: the fleet's own first, then those that the queue arbiter picks."""

    #: kombu makes the instances, so the worker sets this here.
    picks: ClassVar[Callable[[], list[str]] | None] = None

    def consume(self, n: int) -> list[str]:
        queues: list[str] = self.items[:n]
        # Control channels use this class too.
        own = [queue for queue in queues if not queue.startswith(QUEUE)]
        if QueueRanking.picks is None or len(own) == len(queues):
            return queues
        consumed = set(queues)
        return own + [queue for queue in QueueRanking.picks() if queue in consumed]
