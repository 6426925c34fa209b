"""The client: it checks a request, stores its audio, writes its record and wakes a worker."""

import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from speechfleet.client.audio import Audio, open_audio
from speechfleet.client.embedded import Attachment, Role, attach
from speechfleet.client.job import Job
from speechfleet.client.residency import Hold, hand_over
from speechfleet.contract.config import load_settings
from speechfleet.contract.errors import FleetError, FleetUnreachable, JobRefused
from speechfleet.contract.limits import MAX_HOLD_SECONDS
from speechfleet.contract.names import find_unit, suggest
from speechfleet.contract.requests import CallRequest, Priority, Request, TranscribeRequest
from speechfleet.contract.results import CallResult, Transcript
from speechfleet.contract.status import FleetStatus
from speechfleet.scheduler.admission import admission_status, admit, refuse_if_blocked
from speechfleet.scheduler.app import FleetApp
from speechfleet.scheduler.dispatch import count_waiting, send_sweep
from speechfleet.scheduler.routing import PRIORITIES
from speechfleet.store.admission import Line
from speechfleet.store.connection import connect, reaching, without_secrets
from speechfleet.store.directory import Directory, read_directory
from speechfleet.store.orders import Order
from speechfleet.store.presence import Presence
from speechfleet.store.records import Records
from speechfleet.store.storage import Uploads
from speechfleet.store.warmth import Warmth

#: A Celery signature, or a list of them.
Callbacks = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None


class Fleet:
    """A connection to a fleet, safe to share between threads.

    With no `redis_url` here or in the settings, it joins the embedded fleet, and starts it if need be.
    """

    _role: Role = "jobs"

    def __init__(self, redis_url: str | None = None, *, config: str | os.PathLike[str] | None = None) -> None:
        settings = load_settings(config, **({"redis_url": redis_url} if redis_url else {}))
        self._attachment: Attachment | None = None
        if settings.redis_url:
            self._url = settings.redis_url
        else:
            self._attachment = attach(settings, config, self._role)
            self._url = self._attachment.redis_url
        self._settings = settings.model_copy(update={"redis_url": self._url})
        self._redis = connect(self._url, retries=4)
        self._app = FleetApp(lambda: self._settings, results=False)
        self._holds: set[Hold] = set()
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Jobs that were accepted stay accepted. An embedded fleet stops when its last user has closed."""
        for hold in list(self._holds):
            hold.release()
        self._closed = True
        self._redis.close()
        self._app.close()
        if self._attachment:
            self._attachment.close()

    def transcribe(
        self,
        audio: Audio,
        *,
        language: str | None = None,
        prompt: str | None = None,
        keywords: Sequence[str] | None = None,
        translate: bool = False,
        unit: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        priority: Priority = "normal",
        admission_timeout: float | None = None,
        link: Callbacks = None,
        link_error: Callbacks = None,
        **unknown: Any,
    ) -> Job[Transcript]:
        """Transcribe a path, a URL, bytes or a binary file. The audio is copied, so it may go once this returns."""
        fields = unknown | {"audio": "not copied yet", "unit": unit, "metadata": metadata}
        fields |= {"language": language, "prompt": prompt, "keywords": keywords, "translate": translate}
        return self._submit(TranscribeRequest, fields, priority, admission_timeout, link, link_error, audio)

    def call(
        self,
        unit: str,
        payload: Any = None,
        *,
        metadata: Mapping[str, Any] | None = None,
        priority: Priority = "normal",
        admission_timeout: float | None = None,
        link: Callbacks = None,
        link_error: Callbacks = None,
        **unknown: Any,
    ) -> Job[CallResult]:
        """Call a `function` unit with a JSON payload."""
        fields = {"payload": payload, "unit": unit, "metadata": metadata, **unknown}
        return self._submit(CallRequest, fields, priority, admission_timeout, link, link_error)

    def job(self, id: str) -> Job[Any]:
        """The job with this id. Raises UnknownJob if there is none."""
        job: Job[Any] = Job(id.encode(errors="backslashreplace").decode(), self._records)
        job.state  # noqa: B018
        return job

    def status(self) -> FleetStatus:
        with self._reaching():
            directory = read_directory(self._redis, self._settings)
            units = sorted(directory.units)
            warmth = Warmth(self._redis)
            return FleetStatus(
                queues=count_waiting(self._redis, units),
                workers=[worker.status() for worker in Presence(self._redis).workers()],
                beat=warmth.beat_is_alive(),
                holds=sorted(find_unit(unit, units) or unit for unit in warmth.held_units()),
                admission=admission_status(Line(self._redis), directory.admission),
            )

    def hold(self, unit: str) -> Hold:
        """Keep a copy of a unit warm, loading one if there is none, until the hold is released."""
        with self._reaching():
            name = _known_unit(unit, read_directory(self._redis, self._settings))
            hold = Hold(Warmth(self._redis), name, self._holds.discard)
            self._holds.add(hold)
            send_sweep(self._app, self._redis)
        return hold

    def evict(
        self,
        unit: str | None = None,
        *,
        worker: str | None = None,
        hold: float = 0,
        timeout: float | None = None,
    ) -> list[str]:
        """Unload a unit, or all, and give the names that went once their memory is free.

        It waits for running jobs. The workers then load nothing for `hold` seconds.
        """
        return sorted({name for _, units in self._evict(unit, worker, hold, timeout) for name in units})

    def _evict(
        self, unit: str | None, worker: str | None, hold: float, timeout: float | None
    ) -> list[tuple[str, list[str]]]:
        if not 0 <= hold <= MAX_HOLD_SECONDS:
            raise FleetError("invalid_request", f"hold must be from 0 to {MAX_HOLD_SECONDS:,} seconds.")
        with self._reaching():
            workers = Presence(self._redis).workers()
            if worker is not None:
                names = [each.identity.name for each in workers]
                workers = [each for each in workers if worker in (each.identity.name, each.identity.hostname)]
                if not workers:
                    raise FleetError(
                        "unknown_worker", f"No worker {worker!r} is running{suggest(worker, names)}"
                    )
            if unit is not None:
                unit = _known_unit(unit, read_directory(self._redis, self._settings))
                workers = [each for each in workers if find_unit(unit, each.identity.units)]
            return hand_over(self._app, self._redis, workers, unit, hold, timeout)

    def _submit(
        self,
        kind: type[Request],
        fields: Mapping[str, Any],
        priority: Priority,
        admission_timeout: float | None,
        link: Callbacks,
        link_error: Callbacks,
        audio: Audio | None = None,
    ) -> Job[Any]:
        job_id = str(uuid.uuid4())
        with _refusing(), self._reaching():
            request = kind.parse(fields)
            if priority not in PRIORITIES:
                raise FleetError(
                    "invalid_request", f"priority must be high, normal or low, not {priority!r}."
                )
            directory = read_directory(self._redis, self._settings)
            unit = _known_unit(request.unit or request.default_unit or "", directory)
            request.check_kind(unit, directory.units[unit])
            order = Order(
                task=kind.task,
                unit=unit,
                priority=priority,
                fields=request.model_dump(exclude_defaults=True),
                envelope={"callbacks": _signatures(link), "errbacks": _signatures(link_error)},
            )
            timeout = self._admission_timeout(admission_timeout, directory)
            with ExitStack() as stack:
                if "audio" in kind.model_fields:
                    if not timeout:
                        refuse_if_blocked(Line(self._redis), directory.admission)
                    order.upload = order.fields["audio"] = self._upload(stack, job_id, audio, directory)
                self._accept(job_id, order, directory, timeout)
        return Job(job_id, self._records)

    def _admission_timeout(self, given: float | None, directory: Directory) -> float:
        """Limits are the workers' to set, but how long to wait is the producer's, if it says."""
        own = self._settings.admission
        if given is None:
            return (own if "timeout_seconds" in own.model_fields_set else directory.admission).timeout_seconds
        if not (isinstance(given, int | float) and given >= 0):
            raise FleetError(
                "invalid_request", f"admission_timeout must be 0 or more seconds, not {given!r}."
            )
        return given

    def _upload(self, stack: ExitStack, job_id: str, audio: Any, directory: Directory) -> str:
        storage = directory.storage_url
        if directory.published and storage.startswith("/") and not Path(storage).is_dir():
            raise FleetUnreachable(
                "storage_failed",
                f"The workers keep audio in {storage}, which this machine doesn't have. "
                "Mount it at that path, or give the workers a storage_url that both can reach.",
            )
        uploads = Uploads(self._redis)
        with open_audio(audio) as (file, name):
            url = uploads.place(storage, job_id, name)
            stack.enter_context(uploads.keeping(url))
            try:
                uploads.put(url, file, name)
            except BaseException as error:
                with suppress(FleetUnreachable), self._reaching():
                    uploads.delete(url)
                if isinstance(error, OSError):
                    message = f"Can't copy {name} to {without_secrets(storage)}: {error.strerror or error}."
                    raise FleetUnreachable("storage_failed", message) from error
                raise
        return url

    def _accept(self, job_id: str, order: Order, directory: Directory, timeout: float) -> None:
        line = Line(self._redis)
        try:
            admit(line, job_id, order, directory.admission, timeout)
        except BaseException:
            with suppress(FleetUnreachable), self._reaching():
                if line.leave(job_id):
                    Records(self._redis).cancel(job_id)  # Its producer will never learn its id.
                elif order.upload:
                    Uploads(self._redis).delete(order.upload)
            raise

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        if self._closed:
            raise FleetUnreachable(
                "unreachable", "This Fleet is closed. Read results before leaving its block."
            )
        try:
            with reaching(self._url):
                yield
        except FleetUnreachable as error:
            if self._attachment and (failure := self._attachment.failure()):
                raise failure from error
            raise

    @contextmanager
    def _records(self) -> Iterator[Records]:
        with self._reaching():
            yield Records(self._redis)


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except (FleetUnreachable, JobRefused):
        raise
    except FleetError as error:
        raise JobRefused(error.code, error.message) from None


def _known_unit(wanted: str, directory: Directory) -> str:
    unit = find_unit(wanted, directory.units)
    if unit is None:
        hint = (
            suggest(wanted, directory.units, 0.6) or f"; the fleet has {', '.join(sorted(directory.units))}."
        )
        raise FleetError("unknown_unit", f"There is no unit {wanted!r}{hint}")
    return unit


def _signatures(callbacks: Callbacks) -> list[dict[str, Any]]:
    listed = [callbacks] if isinstance(callbacks, Mapping) else callbacks or []
    if not isinstance(listed, Sequence) or not all(
        isinstance(each, Mapping) and "task" in each for each in listed
    ):
        raise FleetError("invalid_request", "link and link_error take a Celery signature, or a list of them.")
    return [dict(each) for each in listed]
