"""The webhooks that are owed. A job's webhook is due when the job ends, and any gateway may deliver it.

Each event is delivered from a copy of the record, so it outlasts a retry or a delete of its job.
"""

import json
from collections.abc import Mapping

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

    def take_due(self, in_progress: Mapping[str, int], max_in_progress: int) -> dict[str, str]:
        """The events to deliver now, each with its receiver: a key's name and a host.

        `in_progress` counts the caller's unfinished deliveries by receiver. No receiver gets more than the maximum.
        """
        args = json.dumps(in_progress), max_in_progress, _LEASE_SECONDS
        return dict(run_script(self._redis, "take_webhooks", [], *args))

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
