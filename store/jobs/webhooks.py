"""The webhooks that are owed. A job's webhook is due when the job ends, and any gateway may deliver it.

Each event is delivered from a copy of the record, so it outlasts a retry or a delete of its job.
"""

from speechfleet.store import keys
from speechfleet.store.jobs.records import Record
from speechfleet.store.redis.client import Redis, run_script

#: The backoff after each failed delivery, about a day in all.
_BACKOFF_SECONDS = (1, 2, 5, 15, 60, 300, 900, 3600, 4 * 3600, 18 * 3600)
#: A delivery comes due again after this long, in case its gateway has died.
_LEASE_SECONDS = 30


class Webhooks:
    def __init__(self, redis: Redis) -> None:
        self._redis = redis

    def take_due(self) -> list[str]:
        """The events to deliver now."""
        run_script(self._redis, "fill_outbox", [])
        return list(run_script(self._redis, "take_due", [keys.OUTBOX], _LEASE_SECONDS))

    def record(self, event: str) -> Record | None:
        """The job's record as it was when this event happened."""
        fields = self._redis.hgetall(keys.webhook_event(event))
        return Record(event.partition(" ")[2], fields) if fields else None

    def settle(self, event: str) -> None:
        """Drop an event that needs no further delivery."""
        self._redis.pipeline().zrem(keys.OUTBOX, event).delete(keys.webhook_event(event)).execute()

    def postpone(self, event: str) -> bool:
        """Schedule another delivery after a failure. Returns False if that was the last try."""
        return bool(run_script(self._redis, "postpone_webhook", [], event, *_BACKOFF_SECONDS))
