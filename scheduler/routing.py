"""Which queue a job waits in, and which queue a worker reads first."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, get_args

from kombu import Exchange, Queue
from kombu.utils.scheduling import round_robin_cycle

from speechfleet.contract.names import fold
from speechfleet.contract.requests import REQUESTS, Priority

PRIORITIES: tuple[Priority, ...] = get_args(Priority)
_PREFIX = "unit."


def queue_name(unit: str, priority: Priority = "normal") -> str:
    return f"{_PREFIX}{unit}" if priority == "normal" else f"{_PREFIX}{unit}.{priority}"


def queue_names(unit: str) -> list[str]:
    """Every queue of a unit. A bare producer may spell the name with `-` or `_`."""
    spellings = dict.fromkeys([unit, fold(unit), fold(unit).replace("-", "_")])
    return [queue_name(spelling, priority) for spelling in spellings for priority in PRIORITIES]


def read_queue_name(queue: str) -> tuple[str, Priority] | None:
    """The unit and priority, or None for a queue that is no unit's."""
    if not queue.startswith(_PREFIX):
        return None
    unit, _, suffix = queue.removeprefix(_PREFIX).partition(".")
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


class PriorityOrder(round_robin_cycle):  # type: ignore[misc]
    """kombu's order of queues: the fleet's own first, then by priority, and in turn within a priority."""

    #: Whether the worker takes a unit's jobs just now. kombu makes the instances, so the worker sets it here.
    admits: ClassVar[Callable[[str], bool]] = staticmethod(lambda unit: True)

    def consume(self, n: int) -> list[str]:
        ranked = sorted(self.items[:n], key=_rank)
        return [
            queue
            for queue in ranked
            if not (found := read_queue_name(queue)) or PriorityOrder.admits(found[0])
        ]


def _rank(queue: str) -> int:
    found = read_queue_name(queue)
    return PRIORITIES.index(found[1]) if found else -1
