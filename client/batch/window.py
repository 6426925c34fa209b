"""How many of a batch's rows may be in flight. It touches neither the fleet nor a clock."""

from collections import deque

from speechfleet.contract.limits import MAX_IN_FLIGHT

#: However slow the fleet is, this many rows may be in flight.
MIN_IN_FLIGHT = 128
#: The fleet's queues should hold work for this long, which outlasts a round of collecting and sending.
_BACKLOG_SECONDS = 2
#: Rows differ in size, so only much larger ones should shrink the backlog.
_SIZE_SLACK = 2


class Window:
    """With no fixed limit, it allows the jobs that run and a backlog behind them.

    The backlog is as large as what has ended lately, which keeps a fast fleet busy, or as what runs, which finds more
    workers. The rows' size is bounded as their number is, so that long recordings after short clips don't
    fill the storage.
    """

    def __init__(self, fixed: int | None) -> None:
        self._fixed, self._max_rows, self._max_size = fixed, 0, 0
        #: By each row's place in the plan.
        self._sizes: dict[int, int] = {}
        self._running: set[int] = set()
        self._size = 0
        #: When each of the latest jobs ended, and its size.
        self._ended: deque[tuple[float, int]] = deque()

    @property
    def has_room(self) -> bool:
        rows = len(self._sizes)
        if self._fixed:
            return rows < self._fixed
        return rows < MIN_IN_FLIGHT or (rows < self._max_rows and self._size < self._max_size)

    def add(self, place: int, size: int) -> None:
        self._sizes[place] = size
        self._size += size

    def note_state(self, place: int, *, is_running: bool) -> None:
        (self._running.add if is_running else self._running.discard)(place)

    def note_end(self, place: int, now: float) -> None:
        """The row stays in the window, since it may be sent again."""
        self._running.discard(place)
        self._ended.append((now, self._sizes[place]))

    def remove(self, place: int) -> None:
        self._size -= self._sizes.pop(place)

    def resize(self, now: float) -> None:
        while self._ended and self._ended[0][0] < now - _BACKLOG_SECONDS:
            self._ended.popleft()
        running_size = sum(self._sizes[place] for place in self._running)
        self._max_rows = min(MAX_IN_FLIGHT, _with_backlog(len(self._running), len(self._ended)))
        self._max_size = _SIZE_SLACK * _with_backlog(running_size, sum(size for _, size in self._ended))


def _with_backlog(running: int, ended: int) -> int:
    return running + max(running, ended)
