"""The client for a server that stands in front of the fleet, such as the gateway. It is not part of the public API."""

import copy
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

from speechfleet.client.asynchronous import AsyncFleet, AsyncJob, AsyncVoices
from speechfleet.client.audio import Audio
from speechfleet.client.event_loop import OperationDriver
from speechfleet.client.fleet import Fleet
from speechfleet.client.options import SubmitOptions
from speechfleet.client.transports.direct import DirectTransport
from speechfleet.client.transports.uploads import StreamedUpload
from speechfleet.client.voices import Voices
from speechfleet.contract.errors import FleetError
from speechfleet.contract.keys import Caller
from speechfleet.contract.requests import Priority, Request
from speechfleet.contract.settings import Settings
from speechfleet.contract.status import JobInfo, ResidencyEvent
from speechfleet.host.settings_loader import load_settings
from speechfleet.store import keys
from speechfleet.store.files.storage import open_stored, storage_errors
from speechfleet.store.fleet.metrics import count_open, read_events, read_queues, read_totals
from speechfleet.store.jobs import usage
from speechfleet.store.jobs.output_log import LogReader
from speechfleet.store.jobs.webhooks import Webhooks
from speechfleet.store.redis.waits import Operation

T = TypeVar("T")

_MAX_BLOCK_SECONDS = 2


class ServiceFleet(Fleet):
    """A `Fleet` that always connects straight to Redis, since a gateway must not follow its own `gateway_url`."""

    _transport: DirectTransport

    def __init__(self) -> None:
        self._use_transport(DirectTransport(load_settings(), None, "jobs"))

    def acting_for(self, caller: Caller) -> Self:
        other = copy.copy(self)
        other._transport = self._transport.acting_for(caller)
        other.voices = Voices(other._transport)
        return other

    @property
    def transport(self) -> DirectTransport:
        return self._transport

    @property
    def settings(self) -> Settings:
        return self._transport.settings

    @property
    def caller(self) -> Caller:
        return self._transport.caller

    @property
    def webhooks(self) -> Webhooks:
        """The webhook outbox, whose methods raise `RedisError` and not `FleetError`."""
        return Webhooks(self._transport.redis)

    def info_within(self, id_prefix: str, seconds: float) -> Operation[JobInfo]:
        """Long-poll a job: return its record once it has ended, or after `seconds`."""
        job_id = self._transport.find(id_prefix)
        log = LogReader()
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            found = yield from self._transport.await_end(job_id, log, min(left, _MAX_BLOCK_SECONDS))
            if isinstance(found, JobInfo):
                return found
        return self._transport.info(job_id)

    def read_sentence(self, job_id: str, name: str) -> bytes:
        with self._transport.errors():
            folder = self._transport.redis.hget(keys.record(job_id), "outputs")
        if not (folder and re.fullmatch(r"[0-9a-f]{32}", name)):
            raise FleetError("invalid_request", f"Job {job_id} has no such sentence.")
        url = f"{folder}sentences/{name}"
        with storage_errors("read", url):
            try:
                with open_stored(url) as file:
                    return file.read()
            except FileNotFoundError:
                raise FleetError(
                    "input_missing", f"That sentence of job {job_id} is not in storage."
                ) from None

    def count_request(self) -> None:
        with self._transport.errors():
            usage.count_request(self._transport.redis, self.caller)

    def check_live_quotas(self, priority: Priority) -> None:
        """Raise now if the caller's quotas would refuse a live session's jobs, before their audio is recorded."""
        usage.check_priority_quota(self.caller, priority)
        with self._transport.errors():
            usage.check_quotas(self._transport.redis, self.caller, is_live=True)

    def open_session(self, token: str) -> None:
        with self._transport.errors():
            usage.check_quotas(self._transport.redis, self.caller)
            usage.open_session(self._transport.redis, self.caller, token)

    def renew_session(self, token: str) -> None:
        with self._transport.errors():
            usage.renew_session(self._transport.redis, self.caller, token)

    def close_session(self, token: str) -> None:
        with self._transport.errors():
            usage.close_session(self._transport.redis, self.caller, token)

    def count_utterance(self, unit: str, seconds: float) -> None:
        with self._transport.errors():
            usage.count_utterance(self._transport.redis, self.caller, unit, seconds)

    def abandon(self, digest: str, job_id: str, seconds: float) -> None:
        """Record that a job's HTTP caller has gone, so that a retry of the request with this digest can adopt it."""
        with self._transport.errors():
            key = keys.abandoned(digest)
            self._transport.redis.pipeline().rpush(key, job_id).expire(key, round(seconds) + 600).execute()

    def take_abandoned(self, digest: str, job_id: str | None = None) -> str | None:
        """Atomically take `job_id`, or the oldest job, from those that `abandon` recorded. None if it is not there."""
        key = keys.abandoned(digest)
        with self._transport.errors():
            if not job_id:
                oldest: str | None = self._transport.redis.lpop(key)
                return oldest
            return job_id if self._transport.redis.lrem(key, 1, job_id) else None

    def begin_upload(self, name: str) -> StreamedUpload:
        """Begin an upload, which a job can then take as its audio."""
        with self._transport.errors():
            return StreamedUpload(self._transport.redis, self._transport.fleet_config(), name)

    def events(self) -> Sequence[ResidencyEvent]:
        with self._transport.errors():
            return read_events(self._transport.redis)

    def totals(self) -> Mapping[str, Mapping[Any, float]]:
        """The fleet's metric counters: for each counter's name, its values by their labels."""
        with self._transport.errors():
            return read_totals(self._transport.redis)

    def queues(self, units: Sequence[str]) -> list[tuple[str, str, int, float]]:
        """The unit, priority, length and age of each queue."""
        with self._transport.errors():
            return list(read_queues(self._transport.redis, units))

    def open_jobs(self, units: Sequence[str]) -> Iterator[tuple[str, int]]:
        with self._transport.errors():
            return zip(units, count_open(self._transport.redis, units), strict=True)


class AsyncServiceFleet(AsyncFleet):
    def __init__(self) -> None:
        super().__init__()
        self._open = ServiceFleet

    def acting_for(self, caller: Caller) -> Self:
        """A copy that shares the connections and has this caller's rights. Valid only inside `async with`."""
        other = copy.copy(self)
        other._fleet = self.blocking.acting_for(caller)
        other._driver = OperationDriver(other._fleet.transport)
        other.voices = AsyncVoices(other)
        return other

    @property
    def blocking(self) -> ServiceFleet:
        """The blocking client that this one wraps. Valid only inside `async with`."""
        assert isinstance(self._fleet, ServiceFleet)
        return self._fleet

    async def run(self, operation: Operation[T]) -> T:
        return await self._driver.finish(operation)

    async def submit(
        self,
        request_type: type[Request],
        fields: Mapping[str, Any],
        options: SubmitOptions,
        audio: Audio | StreamedUpload | None,
    ) -> AsyncJob[Any]:
        """Send a job of any task."""
        return await self._submit(request_type, fields, options, audio)
