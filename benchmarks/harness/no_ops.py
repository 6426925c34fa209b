"""How fast a worker drains a backlog of jobs that do nothing, which shows its overhead for each job."""

from harness.testbed import open_testbed

#: The prefetch multipliers that plain Celery is tried with: its default, and one that saves most round trips.
PREFETCHES = (4, 64)
_BACKLOG_JOBS = 3000


def no_op_rate(*, plain: bool, prefetch: int = 4, client: bool = False) -> float:
    """Jobs a second. With `client`, speechfleet's client sends the backlog, and otherwise a bare producer does."""
    with open_testbed() as testbed:
        if client:
            ids = [testbed.fleet.call("a", 0).id for _ in range(_BACKLOG_JOBS)]
        else:
            ids = [testbed.send("a", awaited=False).id for _ in range(_BACKLOG_JOBS)]
        testbed.worker(plain=plain, prefetch=prefetch)
        last = testbed.started(ids[-1])
        return (len(ids) - 1) / (last - testbed.started(ids[0]))
