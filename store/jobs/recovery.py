"""Resending parts whose lease expired or whose message was lost. Every worker's parent does it, without beat."""

from speechfleet.store.redis.client import Redis, run_script

#: If no worker has run recovery for this long, Redis was down, and live workers could not renew their leases.
OUTAGE_SECONDS = 4
_ROUND_MILLISECONDS = 1500
#: How long a message may be out of its queue before its part is leased.
_FETCH_SECONDS = 3


def reap(redis: Redis, grace_seconds: float = 0) -> float:
    """Resend parts with expired leases, sparing them for `grace_seconds` after an outage. Returns the next wait."""
    return float(run_script(redis, "reap_leases", [], OUTAGE_SECONDS, grace_seconds))


def find_lost_messages(redis: Redis) -> None:
    run_script(redis, "find_lost_messages", [], _ROUND_MILLISECONDS, _FETCH_SECONDS)
