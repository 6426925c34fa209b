"""How often a worker asks Redis. In a larger fleet each worker asks less often, since others ask meanwhile."""

#: The duties that any worker can do for the whole fleet are done as often as this many workers would do them.
_WORKERS_ON_DUTY = 10


def idle_poll_seconds(workers: int) -> float:
    """How long an idle worker blocks on one set of queues. A job in one of them wakes it at once."""
    return min(2.0, max(0.2, workers / 100))


def busy_poll_seconds(workers: int) -> float:
    """How long a run reuses its poll of the demand, so that short jobs and batches don't each cost a call."""
    return min(1.0, max(0.03, workers / 1000))


def report_seconds(workers: int) -> float:
    """The time between two reports of a worker's memory, in which it also reads the holds."""
    return min(5.0, max(1.0, workers / 100))


def duty_share(workers: int) -> float:
    """The chance that a worker does a fleet-wide duty, such as recovery, when the duty's time has come."""
    return min(1.0, _WORKERS_ON_DUTY / max(1, workers))
