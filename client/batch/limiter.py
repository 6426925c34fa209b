"""The policy for how many of a batch's rows may be in flight. It reads neither the fleet nor a clock."""

from collections import deque

from speechfleet.contract.limits import MAX_IN_FLIGHT

#: The number of rows that may be in flight however slow the fleet is.
MIN_IN_FLIGHT = 128
#: How many seconds of work the fleet's queues should hold, which must outlast one round of collecting and sending.
_BACKLOG_SECONDS = 2
#: The limit on the total size of the rows in flight is this multiple of what recent jobs suggest. So that limit takes
#: effect only when rows become much larger.
_SIZE_SLACK = 2


class InFlightLimiter:
    """Limits the rows in flight to a fixed number, or else to the running jobs plus a backlog of queued ones.

    The backlog is the number of jobs that ended in the last `_BACKLOG_SECONDS`, which keeps a fast fleet busy. It is at
    least the number running, which lets the batch grow onto more workers. The rows' total size is bounded in the same
    way, so that long recordings that follow short clips don't fill the storage.
    """

    def __init__(self, fixed_rows: int | None) -> None:
        self._fixed_rows = fixed_rows
        self._max_rows = 0
        self._max_size = 0
        #: The size of each row in flight, by its position in the plan.
        self._sizes: dict[int, int] = {}
        self._running: set[int] = set()
        self._total_size = 0
        #: The end time and the size of each job that ended in the last `_BACKLOG_SECONDS`.
        self._ended: deque[tuple[float, int]] = deque()

    @property
    def has_room(self) -> bool:
        rows = len(self._sizes)
        if self._fixed_rows:
            return rows < self._fixed_rows
        return rows < MIN_IN_FLIGHT or (rows < self._max_rows and self._total_size < self._max_size)

    def add(self, position: int, size: int) -> None:
        self._sizes[position] = size
        self._total_size += size

    def set_running(self, position: int, *, is_running: bool) -> None:
        if is_running:
            self._running.add(position)
        else:
            self._running.discard(position)

    def record_end(self, position: int, now: float) -> None:
        """Count a job's end. Its row stays in flight until `remove`, since the row may be sent again."""
        self._running.discard(position)
        self._ended.append((now, self._sizes[position]))

    def remove(self, position: int) -> None:
        self._total_size -= self._sizes.pop(position)

    def resize(self, now: float) -> None:
        while self._ended and self._ended[0][0] < now - _BACKLOG_SECONDS:
            self._ended.popleft()
        running_size = sum(self._sizes[position] for position in self._running)
        self._max_rows = min(MAX_IN_FLIGHT, _with_backlog(len(self._running), len(self._ended)))
        self._max_size = _SIZE_SLACK * _with_backlog(running_size, sum(size for _, size in self._ended))


def _with_backlog(running: int, ended: int) -> int:
    return running + max(running, ended)
