"""A job's way in: check its request, store its audio, and pass admission."""

import hashlib
import json
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

from redis import RedisError

from speechfleet.client.audio import open_audio
from speechfleet.client.patience import check_wanted
from speechfleet.client.storing import Staging, copying, storage_of
from speechfleet.contract.errors import FleetBusy, FleetError
from speechfleet.contract.limits import MAX_KEY_CHARACTERS
from speechfleet.contract.names import fold
from speechfleet.contract.requests import Priority, Request
from speechfleet.contract.settings import Settings
from speechfleet.scheduler.admission import admit, refuse_if_blocked
from speechfleet.scheduler.routing import PRIORITIES
from speechfleet.store.admission import Line
from speechfleet.store.connection import Redis
from speechfleet.store.directory import Directory, read_directory
from speechfleet.store.orders import Order
from speechfleet.store.records import Records
from speechfleet.store.storage import Uploads
from speechfleet.store.totals import count_refusal
from speechfleet.store.transfer import copy_audio

#: A Celery signature, or a list of them.
Callbacks = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None

#: In place of the audio's URL, since a request is checked before its audio is copied.
NOT_YET = "not copied yet"
#: A key decides its job's id, so it lasts exactly as long as the record does.
_KEYED_IDS = uuid.UUID("6f1d0c0e-5a53-4c7b-9a55-0d5b3e7c41a2")


@dataclass(frozen=True)
class Options:
    """What every job method takes, beside its request."""

    priority: Priority
    idempotency_key: str | None
    admission_timeout: float | None
    link: Callbacks
    link_error: Callbacks
    #: For a producer that has written the id down. Sending that job again does nothing.
    job_id: str | None = None
    #: The audio is a location that the workers read, so it isn't copied.
    in_place: bool = False
    webhook: str | None = None


def submit(
    redis: Redis,
    settings: Settings,
    request: Request,
    options: Options,
    audio: Any,
) -> str:
    """Gives the job's id."""
    check_priority(options.priority)
    directory = read_directory(redis, settings)
    unit = directory.unit_for(request)
    order = Order(
        task=request.task,
        unit=unit,
        priority=options.priority,
        fields=request.model_dump(exclude_defaults=True),
        envelope={"callbacks": _signatures(options.link), "errbacks": _signatures(options.link_error)},
        checked=True,
        webhook=options.webhook,
    )
    timeout = _admission_timeout(options.admission_timeout, settings, directory)
    keyed, has_audio = options.idempotency_key is not None, "audio" in type(request).model_fields
    job_id = _keyed_id(options.idempotency_key) if keyed else options.job_id or str(uuid.uuid4())
    digest = hashlib.sha256(_essence(order) if keyed else b"")
    if options.in_place or isinstance(audio, Staging):
        has_audio, order.fields["audio"] = False, audio if options.in_place else audio.url
        order.upload = None if options.in_place else audio.url
        if keyed:
            _hear(audio.encode() if options.in_place else audio.url, digest.update)
    if keyed and (first := Records(redis).get(job_id)):
        if has_audio:
            _hear(audio, digest.update)
        return _same_job(job_id, first.order, digest.hexdigest())
    with ExitStack() as stack:
        # A batch asks again and again, and loses nothing by a refusal.
        stack.enter_context(nullcontext() if options.job_id else _counting_refusals(redis, unit))
        if has_audio:
            if not timeout:
                refuse_if_blocked(Line(redis), directory.admission)
            sinks = [digest.update] if keyed else []
            order.upload = order.fields["audio"] = _upload(redis, stack, audio, directory, sinks)
        order.digest = digest.hexdigest() if keyed else None
        _accept(redis, job_id, order, directory, timeout, is_known=keyed or bool(options.job_id))
    # Another producer may have used the key meanwhile.
    if order.digest and (first := Records(redis).get(job_id)):
        if order.upload and order.upload != first.order.upload:
            Uploads(redis).delete(order.upload)
        return _same_job(job_id, first.order, order.digest)
    return job_id


def check_priority(priority: str) -> Priority:
    if priority not in PRIORITIES:
        raise FleetError("invalid_request", f"priority must be high, normal or low, not {priority!r}.")
    return priority


def _hear(audio: Any, sink: Callable[[bytes], None]) -> None:
    with open_audio(audio) as (file, name):
        copy_audio(file, name, sink)


@contextmanager
def _counting_refusals(redis: Redis, unit: str) -> Iterator[None]:
    try:
        yield
    except FleetBusy:
        with suppress(RedisError):
            count_refusal(redis, unit)
        raise


def _keyed_id(key: object) -> str:
    if not (isinstance(key, str) and key.strip() and len(key) <= MAX_KEY_CHARACTERS):
        raise FleetError(
            "invalid_request", f"idempotency_key must be text of 1 to {MAX_KEY_CHARACTERS:,} characters."
        )
    return str(uuid.uuid5(_KEYED_IDS, json.dumps(key)))


def _essence(order: Order) -> bytes:
    """What makes two requests the same, beside their audio's bytes."""
    fields = {name: value for name, value in order.fields.items() if name not in ("audio", "unit")}
    # Twice, since keys of several types can be sorted only once they are text.
    return json.dumps(json.loads(json.dumps([order.task, fold(order.unit), fields])), sort_keys=True).encode()


def _same_job(job_id: str, first: Order, digest: str) -> str:
    if first.digest != digest:
        raise FleetError(
            "idempotency_conflict",
            f"This idempotency_key belongs to job {job_id}, whose request or audio differs. Use a new key.",
        )
    return job_id


def _admission_timeout(given: float | None, settings: Settings, directory: Directory) -> float:
    """Limits are the workers' to set, but how long to wait is the producer's, if it says."""
    own = settings.admission
    if given is None:
        return (own if "timeout_seconds" in own.model_fields_set else directory.admission).timeout_seconds
    if not (isinstance(given, int | float) and given >= 0):
        raise FleetError("invalid_request", f"admission_timeout must be 0 or more seconds, not {given!r}.")
    return given


def _upload(
    redis: Redis, stack: ExitStack, audio: Any, directory: Directory, sinks: Sequence[Callable[[bytes], None]]
) -> str:
    storage = storage_of(directory)
    with open_audio(audio) as (file, name):
        url = Uploads(redis).place(storage, name)
        stack.enter_context(copying(redis, url, file, name, sinks))
    return url


def _accept(
    redis: Redis, job_id: str, order: Order, directory: Directory, timeout: float, *, is_known: bool
) -> None:
    line = Line(redis)
    try:
        admit(line, job_id, order, directory.admission, timeout, check_wanted)
    except BaseException:
        with suppress(RedisError):
            if not line.leave(job_id):
                if order.upload:
                    Uploads(redis).delete(order.upload)
            elif not is_known:
                Records(redis).cancel(job_id)  # Its producer will never learn its id.
        raise


def _signatures(callbacks: Callbacks) -> list[dict[str, Any]]:
    listed = [callbacks] if isinstance(callbacks, Mapping) else callbacks or []
    if not isinstance(listed, Sequence) or not all(
        isinstance(each, Mapping) and "task" in each for each in listed
    ):
        raise FleetError("invalid_request", "link and link_error take a Celery signature, or a list of them.")
    return [{"args": [], "kwargs": {}, "options": {}, **each} for each in listed]
