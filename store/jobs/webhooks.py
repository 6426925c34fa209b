"""The webhooks that are owed. A job's end makes its own due, and any gateway may deliver it."""

from speechfleet.store import keys
from speechfleet.store.redis.client import Redis, run_script

#: About a day in all.
_WAITS = (1, 2, 5, 15, 60, 300, 900, 3600, 4 * 3600, 18 * 3600)
#: If its gateway dies, a delivery comes due again after this.
_LEASE_SECONDS = 30


class Webhooks:
    def __init__(self, redis: Redis) -> None:
        self._redis = redis

    def take_due(self) -> list[str]:
        """Jobs' ids."""
        return list(run_script(self._redis, "take_due", [keys.WEBHOOKS], _LEASE_SECONDS))

    def settle(self, job_id: str) -> None:
        self._redis.zrem(keys.WEBHOOKS, job_id)

    def postpone(self, job_id: str) -> bool:
        """False if that was the last try."""
        return bool(run_script(self._redis, "postpone_webhook", [], job_id, *_WAITS))
