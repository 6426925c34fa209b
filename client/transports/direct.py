"""The transport that talks straight to the fleet's Redis and storage. A gateway uses it on behalf of its callers."""

import asyncio
import copy
import io
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import date
from functools import partial
from pathlib import Path
from typing import IO, Any, Self

from redis import RedisError

from speechfleet.client.embedded.membership import Role, attach
from speechfleet.client.options import SubmitOptions
from speechfleet.client.transports.base import (
    UNSERVED_PREFIX,
    Submission,
    SubmitReply,
    Transport,
    unknown_job,
)
from speechfleet.client.transports.evicting import choose_workers, evict_units
from speechfleet.client.transports.submitting import Submitter
from speechfleet.client.transports.uploads import not_mounted
from speechfleet.client.transports.voice_registry import VoiceRegistry
from speechfleet.contract.edits import Edit
from speechfleet.contract.errors import FleetError, FleetUnreachable
from speechfleet.contract.keys import UNNAMED, Caller
from speechfleet.contract.names import UNIT_NAME, find_unit
from speechfleet.contract.requests import Request
from speechfleet.contract.results import StoredAudio
from speechfleet.contract.settings import Settings
from speechfleet.contract.speech import Sentence
from speechfleet.contract.status import ENDED, FleetStatus, JobInfo, State, Usage
from speechfleet.contract.voices import VoiceInfo
from speechfleet.scheduler.admission import admission_status
from speechfleet.scheduler.app import FleetApp
from speechfleet.scheduler.cancelling import cancel_all
from speechfleet.scheduler.dispatch import count_waiting_jobs, send_sweep
from speechfleet.store.files.outputs import damaged_file_error, read_sentence
from speechfleet.store.files.storage import Uploads, open_stored, storage_errors
from speechfleet.store.fleet.config import FleetConfig, read_config, read_input_roots
from speechfleet.store.fleet.holds import end_hold, held_units, renew_hold
from speechfleet.store.fleet.presence import Presence
from speechfleet.store.jobs.admission import AdmissionQueue
from speechfleet.store.jobs.editing import edit_job, is_edited
from speechfleet.store.jobs.listing import ids_starting_with, list_jobs
from speechfleet.store.jobs.output_log import LogPage, LogReader, entries_of, read_log, wait_for_log
from speechfleet.store.jobs.records import JobOutcome, Record, Records
from speechfleet.store.jobs.results import forget_results
from speechfleet.store.jobs.usage import QUOTA_REPLIES, job_quotas, quota_error, read_usage
from speechfleet.store.redis.client import Redis, connect, redis_errors
from speechfleet.store.redis.pools import current_server, make_async_client
from speechfleet.store.redis.waits import RETRY_SECONDS, Operation, Wait

#: Under asyncio each blocking read takes a Redis connection. A caller's further waits queue for a free one.
_MAX_WAIT_CONNECTIONS = 512
_CHUNK_BYTES = 2**20
#: How long the finding that a worker serves a unit is cached.
_SERVED_CACHE_SECONDS = 2
#: How long a job waits in a fleet with no workers, which may be starting, before it is reported as unserved.
_WORKER_START_SECONDS = 10


class DirectTransport(Transport):
    """With no `redis_url` in the settings, the transport joins the embedded fleet, and starts it if need be."""

    peer = "Redis"

    def __init__(self, settings: Settings, config: str | os.PathLike[str] | None, role: Role) -> None:
        super().__init__()
        self.attachment = None if settings.redis_url else attach(settings, config, role)
        self.url = self.attachment.redis_url if self.attachment else settings.redis_url or ""
        self.settings = settings.model_copy(update={"redis_url": self.url})
        self.redis = connect(self.url, retries=4)
        self.app = FleetApp(lambda: self.settings, results=False)
        self.caller = UNNAMED
        self._records = Records(self.redis)
        #: The asyncio clients, by event loop, server and caller. So waits follow a Sentinel failover to the new master,
        #: and one key's waits never queue behind another's.
        self._async_clients: dict[object, Redis] = {}
        self._served_at: dict[str, float] = {}

    def acting_for(self, caller: Caller) -> Self:
        """A copy that shares the connections and has this caller's rights.

        Only `find`, `read_states` and the listings check a job's owner, so resolve a caller's id with `find` first.
        """
        other = copy.copy(self)
        other.caller = caller
        return other

    def close(self) -> None:
        super().close()
        self.redis.close()
        self.app.close()
        if self.attachment:
            self.attachment.close()

    @contextmanager
    def errors(self) -> Iterator[None]:
        """Raise Redis's errors as `FleetError`, or as the embedded supervisor's failure if it has stopped."""
        self.check_open()
        try:
            with redis_errors(self.url):
                yield
        except FleetUnreachable as error:
            if self.attachment and (failure := self.attachment.failure()):
                raise failure from error
            raise

    def is_gone(self) -> bool:
        return super().is_gone() or bool(self.attachment and self.attachment.failure())

    def block(self, wait: Wait) -> None:
        if wait.read:
            with suppress(RedisError):
                wait.reply = wait.read(self.redis)
                return
        time.sleep(min(wait.seconds, RETRY_SECONDS))

    async def wait(self, wait: Wait) -> None:
        if wait.read:
            key = asyncio.get_running_loop(), current_server(self.url), self.caller.name
            if key not in self._async_clients:
                self._async_clients[key] = make_async_client(self.url, _MAX_WAIT_CONNECTIONS)
            with suppress(RedisError):
                wait.reply = await wait.read(self._async_clients[key])
                return
        await asyncio.sleep(min(wait.seconds, RETRY_SECONDS))

    async def close_waits(self) -> None:
        while self._async_clients:
            # Closing fails if the client's event loop has closed or Redis is down. The client is then simply dropped.
            with suppress(RuntimeError, RedisError):
                await self._async_clients.popitem()[1].aclose()

    def owner(self) -> str | None:
        return self.caller.name

    def fleet_config(self) -> FleetConfig:
        with self.errors():
            return read_config(self.redis, self.settings)

    def input_roots(self) -> Sequence[str]:
        """The workers' `input_roots`, followed by the fleet's own storage."""
        with self.errors():
            return read_input_roots(self.redis, self.settings)

    def check(self, request: Request) -> None:
        with self.errors():
            self._voices.resolve_units(request, read_config(self.redis, self.settings))

    def submit(self, request: Request, options: SubmitOptions, audio: Any) -> Operation[str]:
        (reply,) = yield from self.submit_many([Submission(request, options, audio)])
        if isinstance(reply, FleetError):
            raise reply
        return reply

    def submit_many(self, group: Sequence[Submission]) -> Operation[list[SubmitReply]]:
        with self.errors():
            submitter = Submitter(self.redis, self.settings, self.caller, self._voices)
            return (yield from submitter.submit(group))

    def find(self, id_prefix: str) -> str:
        with self.errors():
            if self._records.is_visible(id_prefix, self.caller.scope):
                return id_prefix
            found = ids_starting_with(self.redis, id_prefix, self.caller.scope)
        if len(found) > 1:
            raise FleetError(
                "invalid_request", f"Several jobs' ids begin with {id_prefix}: {', '.join(found)}."
            )
        if not found:
            raise unknown_job(id_prefix)
        return found[0]

    def info(self, job_id: str) -> JobInfo:
        info = self._record(job_id).info
        if info.state == "queued" and not info.activity:
            with self.errors():
                info.activity = self._why_waiting(info)
        return info

    def task(self, job_id: str) -> str:
        with self.errors():
            if (task := self._records.task(job_id)) is None:
                raise unknown_job(job_id)
            return task

    def read_states(self, job_ids: Sequence[str]) -> Sequence[tuple[State | None, float]]:
        with self.errors():
            return self._records.read_states(job_ids, self.caller.scope)

    def outcomes(self, job_ids: Sequence[str]) -> Sequence[JobOutcome | None]:
        with self.errors():
            return self._records.outcomes(job_ids)

    def await_end(self, job_id: str, log: LogReader, seconds: float) -> Operation[JobInfo | State]:
        found = self._end_or_state(job_id)
        if isinstance(found, JobInfo) or not seconds:
            return found
        # A job's end adds an entry to its output log, so a blocking read of the log serves as the wake-up.
        wait = wait_for_log(job_id, log.place, seconds)
        yield wait
        for place, _ in entries_of(wait.reply):
            log.place = place
        return self._end_or_state(job_id)

    def read_log(self, job_id: str, after: str, seconds: float) -> Operation[LogPage]:
        state = self._state(job_id)
        with self.errors():
            # The log has the text from before an edit. A new reader gets none of it, and so turns to the result.
            is_outdated = state == "succeeded" and after == "0" and is_edited(self.redis, job_id)
            entries = [] if is_outdated else read_log(self.redis, job_id, after)
        if seconds and not entries and state not in ENDED:
            wait = wait_for_log(job_id, after, seconds)
            yield wait
            entries = entries_of(wait.reply)
        return LogPage.model_construct(state=state, entries=entries)

    def read_sentence(self, job_id: str, sentence: Sentence) -> bytes:
        _check_mounted(sentence.url)
        return read_sentence(sentence)

    def read_audio(self, job_id: str, audio: StoredAudio, start: int = 0) -> Iterator[bytes]:
        url = audio.url
        _check_mounted(url)
        with storage_errors("read", url), open_stored(url) as file:
            if file.seek(0, io.SEEK_END) != audio.bytes:
                raise damaged_file_error(url)
            file.seek(start)
            yield from iter(partial(file.read, _CHUNK_BYTES), b"")

    def cancel(self, job_id: str) -> bool:
        if self._state(job_id) in ENDED:
            return False
        with self.errors():
            return self._records.cancel(job_id)

    def retry(self, job_id: str, nonce: str) -> None:
        record = self._record(job_id)
        quotas = job_quotas(self.caller, has_audio=record.spec.has_audio)
        with self.errors():
            reply = self._records.retry(record, nonce, self.caller.name or "", quotas)
        if reply is None:
            raise unknown_job(job_id)
        if reply in QUOTA_REPLIES:
            raise quota_error(self.caller, reply)
        if reply != "retried":
            message = f"Job {job_id} is {reply}. Only one that failed or was cancelled can be retried."
            raise FleetError("invalid_request", message)
        self._forget_result(job_id)

    def edit(self, job_id: str, edit: Edit, nonce: str) -> tuple[JobInfo, list[str]]:
        with self.errors():
            unmatched = edit_job(self.redis, job_id, edit, nonce)
        if unmatched is None:
            raise unknown_job(job_id)
        self._forget_result(job_id)
        return self.info(job_id), unmatched

    def delete(self, job_id: str) -> None:
        record = self._record(job_id)
        with self.errors():
            self._records.delete(record)
            for url in filter(None, (record.spec.upload, record.fields.get("outputs"))):
                Uploads(self.redis).delete_if_reachable(url)
        self._forget_result(job_id)

    def cancel_all(self, unit: str | None) -> int:
        fleet_config = self.fleet_config()
        scope = self.caller.scope
        with self.errors():
            if unit is None:
                return cancel_all(self.redis, None, fleet_config.units, scope)
            # A unit that was removed from the settings may still have jobs, so an unknown name is tried as given.
            name = find_unit(unit, fleet_config.units) or unit
            count = cancel_all(self.redis, name, (), scope) if re.fullmatch(UNIT_NAME, unit) else 0
        if not count:
            fleet_config.find(unit)  # Raises if the unit's name is misspelt.
        return count

    def list_jobs(self, state: State | None, unit: str | None, limit: int, after: str = "") -> list[JobInfo]:
        with self.errors():
            found = list_jobs(self.redis, state, unit, limit, self.caller.scope, after)
        if unit is not None and not found:
            self.fleet_config().find(unit)  # Raises if the unit's name is misspelt.
        return found

    def status(self) -> FleetStatus:
        fleet_config = self.fleet_config()
        units = sorted(fleet_config.units)
        with self.errors():
            return FleetStatus(
                queues=count_waiting_jobs(self.redis, units),
                workers=[worker.status() for worker in Presence(self.redis).workers()],
                beat=Presence(self.redis).beat_is_alive(),
                holds=sorted(find_unit(unit, units) or unit for unit in held_units(self.redis)),
                admission=admission_status(AdmissionQueue(self.redis), fleet_config.admission),
            )

    def usage(self, since: date | None, until: date | None) -> list[Usage]:
        with self.errors():
            return read_usage(self.redis, self.caller.scope, since, until)

    def renew_hold(self, unit: str, token: str, *, is_new: bool) -> str:
        name = self.fleet_config().find(unit)
        with self.errors():
            renew_hold(self.redis, name, f"{self.caller.name or ''} {token}")
            if is_new:
                send_sweep(self.app, self.redis)
        return name

    def end_hold(self, unit: str, token: str) -> None:
        with self.errors():
            end_hold(self.redis, unit, f"{self.caller.name or ''} {token}")

    def evict(
        self, unit: str | None, worker: str | None, hold: float, timeout: float | None
    ) -> list[tuple[str, list[str]]]:
        unit = None if unit is None else self.fleet_config().find(unit)
        with self.errors():
            workers = choose_workers(Presence(self.redis).workers(), unit, worker)
            return evict_units(self.app, self.redis, workers, unit, hold, timeout)

    def list_voices(self) -> list[VoiceInfo]:
        with self.errors():
            return self._voices.describe_all()

    def add_voice(self, name: str, file: IO[bytes], file_name: str, nonce: str) -> VoiceInfo:
        with self.errors():
            return self._voices.add(name, file, file_name, nonce)

    def remove_voice(self, name: str) -> None:
        with self.errors():
            self._voices.remove(name)

    def export_voice(self, name: str) -> bytes:
        with self.errors():
            return self._voices.export(name)

    @property
    def _voices(self) -> VoiceRegistry:
        return VoiceRegistry(self.app, self.redis, self.caller)

    def _state(self, job_id: str) -> State:
        with self.errors():
            if (state := self._records.state(job_id)) is None:
                raise unknown_job(job_id)
            return state

    def _record(self, job_id: str) -> Record:
        with self.errors():
            if (record := self._records.get(job_id)) is None:
                raise unknown_job(job_id)
            return record

    def _end_or_state(self, job_id: str) -> JobInfo | State:
        if (state := self._state(job_id)) not in ENDED:
            return state
        record = self._record(job_id)
        return record.info if record.state in ENDED else record.state

    def _forget_result(self, job_id: str) -> None:
        """Delete or correct the Celery result at a separate `result_url`, which the Lua scripts can't reach."""
        if url := self.settings.result_url:
            with redis_errors(url), connect(url, retries=4) as results:
                forget_results(self.redis, results, [job_id])

    def _why_waiting(self, info: JobInfo) -> str | None:
        """The reason why a queued job waits, if no worker serves its unit or all that do are loading a model."""
        if (
            info.unit in self._served_at
            and time.monotonic() < self._served_at[info.unit] + _SERVED_CACHE_SECONDS
        ):
            return None
        workers = Presence(self.redis).workers()
        serving = [each for each in workers if find_unit(info.unit, each.identity.units)]
        if not serving:
            may_be_starting = not workers and time.time() <= (info.created or 0) + _WORKER_START_SECONDS
            if may_be_starting:
                return None
            return f"{UNSERVED_PREFIX} {info.unit}. Start one: speechfleet worker --units {info.unit}"
        loading = [each.report and each.report.loading for each in serving]
        if all(loading):
            return f"waiting for a worker that is loading {loading[0]}"
        self._served_at[info.unit] = time.monotonic()
        return None


def _check_mounted(url: str) -> None:
    storage = url.rpartition("/outputs/")[0]
    if storage.startswith("/") and not Path(storage).is_dir():
        raise not_mounted(storage)
