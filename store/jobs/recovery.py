"""Resending parts whose lease expired or whose message was lost. Every worker's parent does it, without beat."""

from speechfleet.store.redis.client import Redis, run_script

#: If no worker has run recovery for this long, Redis was down, and live workers could not renew their leases.
OUTAGE_SECONDS = 4
#: The whole fleet searches for lost messages at most this often.
_SEARCH_INTERVAL_MS = 1500
#: The time that a worker gets between fetching a message and leasing its part. After that the message counts as lost.
_FETCH_SECONDS = 3


def reap(redis: Redis, grace_seconds: float = 0) -> float:
    """Resend the parts whose leases have expired. Returns the seconds until the next one is due.

    After an outage of Redis, holders get `grace_seconds` to renew first.
    """
    return float(run_script(redis, "reap_leases", [], OUTAGE_SECONDS, grace_seconds))


def find_lost_messages(redis: Redis) -> None:
    run_script(redis, "find_lost_messages", [], _SEARCH_INTERVAL_MS, _FETCH_SECONDS)
