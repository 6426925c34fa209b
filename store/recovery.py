"""Sending again what was cut off or lost. Every worker's parent does it, so it needs no beat and no free child."""

from speechfleet.store import keys
from speechfleet.store.connection import Redis, connect, run_script

#: With no recovery for this long, Redis was away, and live workers had no way to renew their leases.
OUTAGE_SECONDS = 4
_ROUND_MILLISECONDS = 1500
#: How long a message may be out of its queue before its part is leased.
_FETCH_SECONDS = 3


def reap(redis: Redis, grace_seconds: float = 0) -> float:
    """Gives the seconds until more is due. After an outage, it spares leases for `grace_seconds`."""
    return float(run_script(redis, "reap_leases", [], OUTAGE_SECONDS, grace_seconds))


def find_losses(redis: Redis) -> None:
    run_script(redis, "find_losses", [], _ROUND_MILLISECONDS, _FETCH_SECONDS)


def delete_forgotten(redis: Redis, result_url: str) -> None:
    """A producer that deletes a job need not know where Celery's results are."""
    if job_ids := run_script(redis, "take_due", [keys.FORGOTTEN], 60):
        with connect(result_url, retries=1) as results:
            results.delete(*map(keys.result, job_ids))
        redis.zrem(keys.FORGOTTEN, *job_ids)
