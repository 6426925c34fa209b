"""The client for a server that stands in front of the fleet, such as the gateway. It is not part of the public API."""

from collections.abc import Mapping, Sequence
from typing import Any

from speechfleet.client.asynchronous import AsyncFleet, AsyncJob
from speechfleet.client.audio import Audio
from speechfleet.client.fleet import Fleet
from speechfleet.client.submitting import Options
from speechfleet.client.uploads import Staging
from speechfleet.contract.requests import Request
from speechfleet.contract.settings import Settings
from speechfleet.contract.status import ResidencyEvent
from speechfleet.store import keys
from speechfleet.store.fleet.config import FleetConfig, read_config, read_input_roots
from speechfleet.store.fleet.metrics import read_events, read_queues, read_totals
from speechfleet.store.jobs.webhooks import Webhooks


class ServiceFleet(Fleet):
    @property
    def settings(self) -> Settings:
        return self._settings

    @property
    def webhooks(self) -> Webhooks:
        """Its methods raise Redis's own errors."""
        return Webhooks(self._redis)

    def abandon(self, digest: str, job_id: str, seconds: float) -> None:
        """Note that nobody waits for the job of the request with this digest."""
        with self._redis_errors():
            key = keys.abandoned(digest)
            self._redis.pipeline().rpush(key, job_id).expire(key, round(seconds) + 600).execute()

    def take_abandoned(self, digest: str, job_id: str | None = None) -> str | None:
        """Take this job, or any, out of those that `abandon` has noted. None if there is none, or another has it."""
        with self._redis_errors():
            key = keys.abandoned(digest)
            return (job_id if self._redis.lrem(key, 1, job_id) else None) if job_id else self._redis.lpop(key)

    def stage(self, name: str) -> Staging:
        """Begin an upload, which a job can then take as its audio."""
        with self._redis_errors():
            return Staging(self._redis, self.fleet_config(), name)

    def fleet_config(self) -> FleetConfig:
        with self._redis_errors():
            return read_config(self._redis, self._settings)

    def input_roots(self) -> Sequence[str]:
        """Where the workers read from. The last is the fleet's own storage."""
        with self._redis_errors():
            return read_input_roots(self._redis, self._settings)

    def events(self) -> Sequence[ResidencyEvent]:
        with self._redis_errors():
            return read_events(self._redis)

    def totals(self) -> Mapping[str, Mapping[Any, float]]:
        """Each counter's values, by their labels."""
        with self._redis_errors():
            return read_totals(self._redis)

    def queues(self, units: Sequence[str]) -> list[tuple[str, str, int, float]]:
        """The unit, priority, length and age of each queue."""
        with self._redis_errors():
            return list(read_queues(self._redis, units))


class AsyncServiceFleet(AsyncFleet):
    def __init__(self) -> None:
        super().__init__()
        self._open = ServiceFleet

    @property
    def blocking(self) -> ServiceFleet:
        """Once it has been entered."""
        assert isinstance(self._fleet, ServiceFleet)
        return self._fleet

    async def submit(
        self, kind: type[Request], fields: Mapping[str, Any], options: Options, audio: Audio | Staging | None
    ) -> AsyncJob[Any]:
        """Send a job of any task."""
        return await self._submit(kind, fields, options, audio)
